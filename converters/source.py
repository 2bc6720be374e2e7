"""What every kind of input provides."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import pyarrow as pa

from shardfmt.storage.store import Store


@dataclass(frozen=True)
class Chunk:
    """A few MiB of records."""

    records: pa.StructArray
    place: Callable[[int], str]
    """Says where a record came from, such as "a.jsonl, line 12"."""
    done: float
    """The share of the piece that has been read, for the progress bar."""


class Piece(Protocol):
    """A stretch of a source that can be read alone, also in another process."""

    @property
    def name(self) -> str:
        """The source's name as messages show it."""

    def read(self) -> Iterator[Chunk]: ...


class Source(Protocol):
    @property
    def size(self) -> int:
        """Its bytes, as a measure of the work."""

    def split(self, count: int) -> list[Piece]:
        """Up to `count` pieces of about equal size, in order."""


@dataclass(frozen=True)
class File:
    store: Store
    """Opened at the file itself."""
    size: int

    @property
    def shown(self) -> str:
        return self.store.location

    def open(self) -> BinaryIO:
        return self.store.open("")
