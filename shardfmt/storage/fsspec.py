"""Any store that fsspec knows, such as gs://, az:// and hf://."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

from shardfmt.errors import DeniedError, NotFoundError, StorageError, UsageError
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.remote import RemoteStore, Reply
from shardfmt.storage.retry import Transient
from shardfmt.storage.store import Entry

_Result = TypeVar("_Result")

_SYSTEMS: PerProcess[dict[str, Any]] = PerProcess(dict)


class FsspecStore(RemoteStore):
    def __init__(self, url: str) -> None:
        self._url = url
        self.location = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url)  # Without a password.
        super().__init__(self.location, self._system()._strip_protocol(url))

    def entries(self) -> Iterator[Entry]:
        def find() -> Any:
            return self._call("list", "", lambda fs: fs.find(self._path, detail=True))

        prefix = self._path + "/"
        with suppress(NotFoundError):
            for path, facts in self._retried("list", "", find).items():
                if path.startswith(prefix):
                    yield Entry(path.removeprefix(prefix), facts["size"], _modified(facts))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        # Unlike `get`, it need not ask for the file's size as well.
        return self._retried("read", name, lambda: self._range(name, start, size))

    def _get(self, name: str, start: int, size: int | None) -> Reply:
        facts = self._call("read", name, lambda fs: fs.info(self._key(name)))
        if facts["type"] == "directory":
            raise NotFoundError(f"{self.locate(name)} is a folder, not a file.")
        data = self._range(name, start, size) if start < facts["size"] else b""
        return Reply(data, facts["size"], _version(facts))

    def _range(self, name: str, start: int, size: int | None) -> bytes:
        key, end = self._key(name), None if size is None else start + size
        return self._call("read", name, lambda fs: bytes(fs.cat_file(key, start=start, end=end)))

    def _put(self, name: str, body: BinaryIO, only_new: bool) -> bool:
        def put(fs: Any) -> bool:
            fs.makedirs(self._key(name).rpartition("/")[0], exist_ok=True)
            try:
                fs.pipe_file(
                    self._key(name), body.read(), mode="create" if only_new else "overwrite"
                )
            except FileExistsError:
                return False
            return True

        return self._call("write", name, put)

    def _delete(self, name: str) -> None:
        key = self._key(name)
        self._call("delete", name, lambda fs: fs.exists(key) and fs.rm_file(key))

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

    def _call(self, action: str, name: str, request: Callable[[Any], _Result]) -> _Result:
        failure, system = f"Cannot {action} {self.locate(name)}", self._system()
        try:
            return request(system)
        except (FileNotFoundError, NotADirectoryError):
            self._has_answered = True
            raise NotFoundError(f"{failure}: there is no such file.") from None
        except PermissionError:
            raise DeniedError(f"{failure}: access is denied. Check the credentials.") from None
        except (NotImplementedError, TypeError, ValueError) as error:
            raise StorageError(f"{failure}: its store raised {type(error).__name__}.") from None
        except Exception as error:  # Each store has its own errors, whose text may quote secrets.
            raise Transient(f"its store raised {type(error).__name__}") from None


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
