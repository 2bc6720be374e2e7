"""A folder on a local or network disk."""

import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardfmt.errors import NotFoundError, StorageError
from shardfmt.storage.store import Draft, Entry, Store
from shardfmt.storage.upload import in_background

_Result = TypeVar("_Result")

DRAFT_PATTERN = r"\.shardfmt-[0-9a-f]{16}\.tmp"

_SYNC_IN_BACKGROUND = 2**24


class LocalStore(Store):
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

    def open(self, name: str) -> BinaryIO:
        with _explained("read", self.locate(name)):
            return (self._root / name).open("rb")

    def size(self, name: str) -> int:
        with _explained("read", self.locate(name)):
            return (self._root / name).stat().st_size

    def modified(self, name: str) -> float:
        with _explained("read", self.locate(name)):
            facts = (self._root / name).stat()
        return max(facts.st_mtime, facts.st_ctime)  # A copy or a move may keep the first.

    def entries(self) -> Iterator[Entry]:
        if self._root.is_file():
            raise StorageError(
                f"{self.location} is a file, but a dataset is a folder, such as the one that "
                "`shardfmt convert FILE --out DIR` makes."
            )

        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise StorageError(f"Cannot list {error.filename}: {error.strerror}.")

        for folder, subfolders, names in os.walk(self._root, onerror=refuse, followlinks=True):
            path = Path(folder)
            if path != self._root and path.resolve() in map(Path.resolve, path.parents):
                subfolders.clear()  # A link back to a folder above.
                continue
            for file in map(path.joinpath, names):
                with suppress(FileNotFoundError):
                    facts = file.lstat()
                    yield Entry(
                        file.relative_to(self._root).as_posix(), facts.st_size, facts.st_mtime
                    )

    def put(self, name: str, data: bytes) -> None:
        with self._drafted(data) as draft:
            draft.replace(name)

    def create(self, name: str, data: bytes) -> bool:
        with self._drafted(data) as draft:
            return draft.publish_if_new(name)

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

    def publish_if_new(self, name: str) -> bool:
        with self._publishing(name) as target:
            target.parent.mkdir(exist_ok=True)
            try:
                try:
                    os.link(self._path, target)
                except (FileExistsError, FileNotFoundError):
                    raise
                except OSError:
                    # No hard links here (FAT, some FUSE mounts): claim the name, then fill it.
                    target.touch(exist_ok=False)
                    self._path.replace(target)
            except FileExistsError:
                return False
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


@contextmanager
def _explained(action: str, place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        kind = NotFoundError if missing else StorageError
        raise kind(f"Cannot {action} {place}: {error.strerror or error}.") from error
