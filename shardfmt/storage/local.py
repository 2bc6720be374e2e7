"""A folder on a local or network disk."""

import os
import secrets
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardfmt.errors import DeniedError, NotFoundError, StorageError
from shardfmt.storage import retry
from shardfmt.storage.store import Draft, Entry, Store
from shardfmt.storage.upload import in_background

_Result = TypeVar("_Result")

DRAFT_PATTERN = r"\.shardfmt-[0-9a-f]{16}\.tmp"

_SYNC_IN_BACKGROUND = 2**24
_MOST_ATTEMPTS = 100
_MOST_KEPT_OPEN = 64  # In a process. Beyond that, each reader keeps only as many as it has, or one.
_READ_UNSEEN = 2**24  # Memory for more is taken only once the file is seen to be that long.

_kept_open: set[int] = set()


class LocalStore(Store):
    """A folder on a local or network disk.

    A file is written under a temporary name, and takes its own only once it is whole. `create` uses
    a hard link for that, or renames on a mount that has no links.
    """

    def __init__(self, path: str) -> None:
        self.location = path
        # Absolute, so that a later change of working directory does not move the dataset.
        self._root = Path(os.path.expanduser(path)).absolute()

    def child(self, name: str) -> "LocalStore":
        child = LocalStore(str(self._root / name))
        child.location = self.locate(name)
        return child

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        # Without a file object, which takes twice the system calls, each giving up the GIL.
        with _explained("read", self.locate(name)):
            file = os.open(self._root / name, os.O_RDONLY)
            try:
                left = max(0, os.fstat(file).st_size - start)
                left, parts = left if size is None else min(size, left), []
                while left and (part := os.pread(file, min(left, 2**30), start)):
                    parts.append(part)
                    start, left = start + len(part), left - len(part)
                return b"".join(parts)
            finally:
                os.close(file)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Generator[bytes, None, None]:
        # Opening a file costs more than a small read, and on a network disk a round trip.
        root, files = str(self._root), dict[str, int]()
        try:
            for name, start, size in ranges:
                try:
                    if (file := files.get(name)) is None:
                        if files and len(_kept_open) >= _MOST_KEPT_OPEN:
                            _close_kept(files.popitem()[1])
                        file = files[name] = os.open(f"{root}/{name}", os.O_RDONLY)
                        _kept_open.add(file)
                    data = os.pread(file, size, start) if size <= _READ_UNSEEN else b""
                except OSError as error:
                    raise _fault("read", self.locate(name), error) from error
                yield data if len(data) == size else self.read(name, start, size)
        finally:
            for file in files.values():
                _close_kept(file)

    def open(self, name: str) -> BinaryIO:
        with _explained("read", self.locate(name)):
            return (self._root / name).open("rb")

    def size(self, name: str) -> int:
        with _explained("read", self.locate(name)):
            return (self._root / name).stat().st_size

    def modified(self, name: str) -> float:
        with _explained("read", self.locate(name)):
            status = (self._root / name).stat()
        return max(status.st_mtime, status.st_ctime)  # A copy or a move may keep the first.

    def entries(self) -> Iterator[Entry]:
        if os.path.isfile(self._root):
            raise StorageError(
                f"{self.location} is a file, but a dataset is a folder, such as the one that "
                "`shardfmt convert FILE --out DIR` makes."
            )

        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise _fault("list", error.filename, error)

        for folder, subfolders, names in os.walk(self._root, onerror=refuse, followlinks=True):
            path = Path(folder)
            if path != self._root and path.resolve() in map(Path.resolve, path.parents):
                subfolders.clear()  # A link back to a folder above.
                continue
            for file in map(path.joinpath, names):
                try:
                    status = file.lstat()
                except OSError as error:
                    refuse(error)
                    continue
                yield Entry(
                    file.relative_to(self._root).as_posix(), status.st_size, status.st_mtime
                )

    def put(self, name: str, data: bytes) -> None:
        with self._drafted(data) as draft:
            draft.replace(name)

    def create(self, name: str, data: bytes) -> bool:
        for attempt in range(_MOST_ATTEMPTS):
            with self._drafted(data) as draft:
                if (is_new := draft.publish_if_new(name)) is not None:
                    return is_new
            time.sleep(retry.jittered(min(1, 0.002 * 2**attempt)))
        raise StorageError(f"Cannot write {self.locate(name)}: other writers keep trying too.")

    def draft(self, folder: str = "") -> "_LocalDraft":
        return _LocalDraft(self._root, self.location, folder)

    def delete(self, name: str) -> None:
        with _explained("delete", self.locate(name)):
            (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):  # As on S3, a folder goes with its last file.
            for folder in Path(name).parents[:-1]:
                (self._root / folder).rmdir()

    @contextmanager
    def _drafted(self, data: bytes) -> Iterator["_LocalDraft"]:
        draft = self.draft()
        try:
            draft.write(data)
            yield draft
        finally:
            draft.discard()


class _LocalDraft(Draft):
    def __init__(self, root: Path, location: str, folder: str) -> None:
        self._root, self._location = root, location
        self._is_in_background = False
        self._path = root / folder / f".shardfmt-{secrets.token_hex(8)}.tmp"
        with _explained("write to", location):
            # Unbuffered, so that a forked child has nothing to flush into the file when it exits.
            self._file = _in_folder(self._path, lambda path: path.open("xb", buffering=0))

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        with _explained("write to", self._location):
            while view:
                view = view[self._file.write(view) :]

    def publish(self, name: str) -> Future[object] | None:
        if self._file.tell() < _SYNC_IN_BACKGROUND:
            self.replace(name)
            return None
        self._is_in_background = True
        return in_background(lambda: self.replace(name), self._remove)

    def replace(self, name: str) -> None:
        with self._publishing(name) as target:
            _in_folder(target, self._path.replace)

    def publish_if_new(self, name: str) -> bool | None:
        """Whether the name was free. None if a rival has removed this draft: make another."""
        with self._publishing(name) as target:
            try:
                return _in_folder(target, self._link)
            except FileNotFoundError:
                raise
            except OSError:  # There are no hard links here, as on FAT, blobfuse and gcsfuse.
                return self._rename_if_new(name, target)

    def _link(self, target: Path) -> bool:
        try:
            os.link(self._path, target)
        except FileExistsError:
            return False
        return True

    def _rename_if_new(self, name: str, target: Path) -> bool | None:
        """A rename that replaces nothing, made of renames that would.

        Each writer marks its draft as meant for `name`, removes its rivals' marked drafts, and
        only then looks whether the name is free. So of two writers, the later one either takes
        away the other's draft or sees its file. There is no lock that a kill could leave behind.
        """
        mark = f".shardfmt-{zlib.crc32(os.fsencode(name)):08x}"
        self._path = self._path.replace(self._root / f"{mark}{secrets.token_hex(4)}.tmp")
        for rival in os.listdir(self._root):
            if rival.startswith(mark) and rival != self._path.name:
                (self._root / rival).unlink(missing_ok=True)
        try:
            if target.name in os.listdir(target.parent):  # A mount may cache "no such file".
                return False
            self._path.replace(target)
        except FileNotFoundError:
            return None
        return True

    def discard(self) -> None:
        if not self._is_in_background:
            self._remove()

    def _remove(self) -> None:
        with suppress(OSError):
            self._file.close()
            self._path.unlink()

    @contextmanager
    def _publishing(self, name: str) -> Iterator[Path]:
        target = self._root / name
        with _explained("write to", self._location):
            os.fsync(self._file.fileno())
            self._file.close()
            yield target
        _sync_folder(target.parent)


def _in_folder(path: Path, make: Callable[[Path], _Result]) -> _Result:
    """Make a file and its folder, which another process may remove while it is empty."""
    for _ in range(10):
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return make(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return make(path)


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Not every system can open or sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _close_kept(file: int) -> None:
    _kept_open.discard(file)
    os.close(file)


@contextmanager
def _explained(action: str, place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _fault(action, place, error) from error


def _fault(action: str, place: str, error: OSError) -> StorageError:
    message = f"Cannot {action} {place}: {error.strerror or error}."
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(message)
    return DeniedError(message) if isinstance(error, PermissionError) else StorageError(message)
