"""What the layers above need from a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import starmap
from typing import BinaryIO, NamedTuple, TypeVar

from shardfmt.errors import DamageError, NotFoundError
from shardfmt.storage import activity
from shardfmt.storage.ahead import map_ahead

_Result = TypeVar("_Result")

Check = Callable[[bytes], bool]


class Entry(NamedTuple):
    """A file in a listing."""

    name: str
    size: int
    modified: float
    """In seconds since 1970."""


class Store(ABC):
    """A folder of files, named by relative paths with forward slashes. Stores can be pickled.

    A store can also be opened at a file, which then has the empty name.

    Methods raise a `StorageError`: `NotFoundError`, `DeniedError`, `ThrottledError` or
    `UnreachableError` where one of those is the cause. A listing never leaves out what it could
    not read.
    """

    location: str
    """The folder as messages show it, without secrets."""
    is_remote = False
    hides_missing_files = False
    """Whether its rule is to answer "denied" for a missing file to those who may not list it."""

    def locate(self, name: str) -> str:
        """A file's full name as messages show it."""
        return f"{self.location.rstrip('/')}/{name}" if name else self.location

    @abstractmethod
    def child(self, name: str) -> "Store":
        """The store of a subfolder."""

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """`size` bytes from `start`, or fewer where the file ends. By default the whole file."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A file to read from and seek in."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """All files, at any depth and in any order."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Write a file, atomically and durably, replacing any of that name."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Like `put`, but if the name is taken, change nothing and return False."""

    @abstractmethod
    def draft(self, folder: str = "") -> "Draft":
        """Start a large file whose name is known only once it is written.

        If a kill leaves something of it behind, that lies in `folder`.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Generator[bytes, None, None]:
        """`read` for each name, start and size in turn. Each is read when it is taken."""
        yield from starmap(self.read, ranges)

    def files(self) -> Iterator[str]:
        return (entry.name for entry in self.entries())

    def delete_all(self, names: list[str]) -> None:
        list(map_ahead(self.delete, names, self.is_remote))

    def modified(self, name: str) -> float | None:
        """When a file last changed, in seconds since 1970, if the store tells."""
        return None

    def clear(self, folder: str) -> None:
        self.delete_all([f"{folder}/{name}" for name in self.child(folder).files()])

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except NotFoundError:
            return False
        return True

    def is_public(self, name: str) -> bool:
        """Whether a file is read without credentials, from a store that takes them."""
        return False

    def rereading(self, name: str, read: Callable[[], _Result]) -> _Result:
        """Call `read`, and again after a `DamageError` if the damage may have come on the way."""
        return read()

    def read_checked(
        self, name: str, check: Check, start: int = 0, size: int | None = None
    ) -> bytes:
        """Bytes of a dataset's file that passed `check`. Anything else is damage."""

        def read() -> bytes:
            data = self.read(name, start, size)
            activity.current().count(bytes_fetched=len(data))
            if size is not None and len(data) != size:
                raise self.damage(name, f"is cut short: it ends before byte {start + size:,}")
            if not check(data):
                span = f"bytes {start:,} to {start + len(data):,}"
                raise self.damage(name, f"is damaged: {span} do not match their checksum")
            return data

        try:
            return self.rereading(name, read)
        except NotFoundError:
            raise self.damage(name, "is missing") from None

    def damage(self, name: str, fault: str) -> DamageError:
        return DamageError.at(self.locate(name), fault)


class Draft(ABC):
    """A file that no reader sees until it is published."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def publish(self, name: str) -> Future[object] | None:
        """Give the file its name. A future means that it is still on its way."""

    @abstractmethod
    def discard(self) -> None: ...
