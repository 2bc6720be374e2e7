"""The interface of every kind of input.

A `Source` is split into `Piece`s, which workers read independently, a `Chunk` at a time.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO, Protocol

import pyarrow as pa

from shardfmt.converters.findings import Found
from shardfmt.storage.remote import RemoteStore
from shardfmt.storage.store import Store


@dataclass(frozen=True)
class BadRow:
    """A record that was set aside."""

    place: str
    reason: str
    text: str
    """The record as its source has it. Bytes that are not UTF-8 are written as escapes."""


@dataclass(frozen=True)
class Chunk:
    """A few MiB of records."""

    records: pa.StructArray
    place: Callable[[int], str]
    """Says where a record came from, such as "a.jsonl, line 12"."""
    done: float
    """The share of the piece that has been read, for the progress bar."""
    bad: Sequence[BadRow] = ()
    """The rows among these that could not be read, if the user chose to skip such rows."""
    originals: Sequence[dict[str, Any]] | None = None
    """The records as Python values, if they were. These keep each object's own keys, in order."""
    findings: Sequence[Found] = ()
    """What the user should know about the source. A worker must not warn by itself."""


class Piece(Protocol):
    """A stretch of a source that can be read alone, also in another process."""

    @property
    def name(self) -> str:
        """The source's name as messages show it."""

    def read(self) -> Iterator[Chunk]: ...


class Source(Protocol):
    """One input, such as a file or a table. Its pieces are shared out among the workers.

    It may also have `class_labels`, the names of its classes by column; `in_split`, the split that
    its place in a folder shows; and `embedded`, the further files that it reads.
    """

    @property
    def name(self) -> str:
        """The source's name as messages show it. Every place in the source starts with it."""

    @property
    def size(self) -> int:
        """The source's size in bytes, as a measure of the work."""

    @property
    def identity(self) -> str | None:
        """A short text that changes when the source does; None if there is no telling."""

    def split(self, count: int) -> list[Piece]:
        """Up to `count` pieces of about equal size, in order."""


def even_ranges(total: int, count: int) -> list[range]:
    """`range(total)` in `count` consecutive parts, or in fewer if some would be empty."""
    count = max(1, min(count, total))
    return [range(*ends) for ends in pairwise(total * n // count for n in range(count + 1))]


@dataclass(frozen=True, slots=True)
class File:
    """A local or remote file, as it was when it was found."""

    folder: Store
    size: int
    identity: str | None
    name: str = ""
    """Its path in `folder`, which a million images can share. Empty if that is the file itself."""
    version: str | None = None
    """What its server said of it."""
    modified: float | None = None
    """When it last changed, if a listing has told."""

    @property
    def store(self) -> Store:
        """Opened at the file itself."""
        return self.folder.child(self.name) if self.name else self.folder

    @property
    def shown(self) -> str:
        return self.folder.locate(self.name)

    def open(self) -> BinaryIO:
        return self.folder.open(self.name)


def probe(store: Store, size: int) -> tuple[File, bytes]:
    """Find the file at `store` and read its first `size` bytes, in one request."""
    if isinstance(store, RemoteStore):
        reply = store.get("", 0, size)
        identity = reply.version and f"{store.location} {reply.total} {reply.version}"
        return File(store, reply.total, identity, version=reply.version), reply.data
    with store.open("") as stream:
        status = os.fstat(stream.fileno())
        identity = f"{os.path.realpath(stream.name)} {status.st_size} {status.st_mtime_ns}"
        return File(store, status.st_size, identity), stream.read(size)


@dataclass(frozen=True)
class FileSource:
    """The base of sources that read one file. A subclass adds `read`, and is its own one piece."""

    file: File

    @property
    def name(self) -> str:
        return self.file.shown

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def identity(self) -> str | None:
        return self.file.identity

    def split(self, count: int) -> list[Piece]:
        return [self]

    def read(self) -> Iterator[Chunk]:
        raise NotImplementedError


Inputs = dict[str, list[Source]]
"""By split."""
