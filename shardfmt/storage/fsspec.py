"""Any store that fsspec knows, such as gs://, az:// and hf://."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

from shardfmt.errors import NotFoundError, UsageError
from shardfmt.storage import retry
from shardfmt.storage.activity import Cancelled
from shardfmt.storage.deadline import within
from shardfmt.storage.faults import Transient
from shardfmt.storage.fsspec_faults import fault_of, status_of
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.remote import RemoteStore, Reply
from shardfmt.storage.store import Entry

_Result = TypeVar("_Result")

_SYSTEMS: PerProcess[dict[str, Any]] = PerProcess(dict)


class FsspecStore(RemoteStore):
    """A folder in any store that fsspec knows.

    Such a store has its own retries, and perhaps no time-out, so each call gets a deadline here.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self.location = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url)  # Without a password.
        super().__init__(self.location, self._system()._strip_protocol(url))
        self._system().invalidate_cache()  # hf:// keeps listings even when it is told not to.

    def entries(self) -> Iterator[Entry]:
        def find(system: Any) -> list[dict[str, Any]]:
            system.invalidate_cache()
            return list(_files_under(system, self._path))

        prefix = self._path + "/"
        with suppress(NotFoundError):
            for facts in self._retried("list", "", lambda: self._call("list", "", find)):
                if (path := facts["name"]).startswith(prefix):
                    yield Entry(path.removeprefix(prefix), facts["size"], _modified(facts))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        # Unlike `get`, it need not ask for the file's size as well.
        return self._retried("read", name, lambda: self._range(name, start, size))

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        facts = self._call("read", name, lambda system: system.info(self._key(name)))
        if facts["type"] == "directory":
            raise NotFoundError(f"{self.locate(name)} is a folder, not a file.")
        data = self._range(name, start, size) if start < facts["size"] else b""
        return Reply(data, facts["size"], _version(facts))

    def _range(self, name: str, start: int, size: int | None) -> bytes:
        def read(system: Any) -> bytes:
            # fsspec's own `cat_file` opens a file, which by default reads 5 MiB ahead.
            options = {"cache_type": "none"} if _is_inherited(system.cat_file) else {}
            end = None if size is None else start + size
            try:
                return bytes(system.cat_file(self._key(name), start=start, end=end, **options))
            except Exception as error:
                if status_of(error) != 416:  # The range lies beyond the file's end.
                    raise
                return b""

        return self._call("read", name, read, size or 0)

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> bool:
        key, data = self._key(name), body.read()

        def put(system: Any) -> bool:
            system.makedirs(key.rpartition("/")[0], exist_ok=True)
            try:
                system.pipe_file(key, data, mode="create" if only_new else "overwrite")
            except FileExistsError:
                return False
            return True

        return self._call("write", name, put, len(data))

    def _delete(self, name: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", name, lambda system: system.rm_file(self._key(name)))

    def _system(self) -> Any:
        systems = _SYSTEMS.get()
        if self._url not in systems:
            try:
                import fsspec

                # Without a cache of listings, which would hide a new manifest.
                systems[self._url] = fsspec.url_to_fs(self._url, use_listings_cache=False)[0]
            except (ImportError, ValueError) as error:
                raise UsageError(
                    f"Cannot open {self.location}: {error}.\nIt needs fsspec and that store's "
                    "own package, such as gcsfs, adlfs or huggingface_hub."
                ) from None
        return systems[self._url]

    def _call(
        self, action: str, name: str, request: Callable[[Any], _Result], size: int = 0
    ) -> _Result:
        """One attempt, which moves about `size` bytes."""
        system = self._system()

        def call() -> _Result:
            try:
                return request(system)
            except FileNotFoundError:
                if not system.dircache:
                    raise
            system.invalidate_cache()  # The file may be newer than a listing that was kept.
            return request(system)

        try:
            # Not every store has time-outs, and those that do retry for a while themselves.
            return within(retry.patience() + retry.transfer_seconds(size), call)
        except (Cancelled, Transient, UsageError):
            raise
        except Exception as error:
            self._contact.has_answered |= isinstance(error, FileNotFoundError)
            self._contact.has_answered |= status_of(error) is not None
            raise fault_of(error, action, self.locate(name)) from None


def _files_under(system: Any, folder: str) -> Iterator[dict[str, Any]]:
    """The facts of every file. fsspec's own `find` would pass over a folder that it cannot read."""
    if not _is_inherited(system._find if system.async_impl else system.find):
        yield from system.find(folder, detail=True).values()
        return
    for facts in system.ls(folder, detail=True):
        if facts["type"] != "directory":
            yield facts
        elif facts["name"].rstrip("/") != folder.rstrip("/"):
            with suppress(FileNotFoundError):
                yield from _files_under(system, facts["name"])


def _is_inherited(method: Any) -> bool:
    """Whether a store has this method from one of fsspec's base classes."""
    is_bound = hasattr(method, "__func__")
    return is_bound and method.__module__ in ("fsspec.spec", "fsspec.asyn")


def _version(facts: dict[str, Any]) -> str | None:
    tags = [*map(facts.get, ("etag", "ETag", "blob_id")), _modified(facts)]
    return next((str(tag) for tag in tags if tag and tag != math.inf), None)


def _modified(facts: dict[str, Any]) -> float:
    """Stores name it differently. A file of unknown age never counts as old."""
    for value in map(facts.get, ("mtime", "last_modified", "LastModified", "created")):
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return math.inf
