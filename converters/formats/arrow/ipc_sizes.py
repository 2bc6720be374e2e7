"""Refusing a compressed Arrow batch that would fill the memory, before it is unpacked.

pyarrow has no limit for that and does not show the sizes, so they are read here from the tables
that Arrow's Message.fbs and File.fbs define.
"""

import struct
from dataclasses import dataclass
from typing import BinaryIO

from shardfmt.errors import RecordError

_ALWAYS_ALLOWED, _MOST_SAVED = 2**31, 32
_DICTIONARY, _RECORD_BATCH = 2, 3
_OLD_COMPRESSION = b"ARROW:experimental_compression"


@dataclass(frozen=True)
class _FlatTable:
    """A FlatBuffers table. Its fields go by number."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> "_FlatTable":
        return cls(data, _number("<I", data, 0))

    def place(self, field: int) -> int:
        """0 if the field is absent."""
        fields = self.start - _number("<i", self.data, self.start)
        entry = 4 + 2 * field
        is_listed = entry < _number("<H", self.data, fields)
        offset = _number("<H", self.data, fields + entry) if is_listed else 0
        return offset and self.start + offset

    def number(self, field: int, form: str) -> int:
        return _number(form, self.data, place) if (place := self.place(field)) else 0

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self.data, self.place(field) + self.number(field, "<I"))

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        if not self.place(field):
            return []
        start = self.table(field).start + 4
        stop = start + struct.calcsize(form) * _number("<I", self.data, start - 4)
        if stop > len(self.data):
            raise ValueError("a list in its metadata is cut short.")
        return list(struct.iter_unpack(form, self.data[start:stop]))


def _number(form: str, data: bytes, place: int) -> int:
    if not 0 <= place <= len(data) - struct.calcsize(form):
        raise ValueError("its metadata is cut short.")
    number: int = struct.unpack_from(form, data, place)[0]
    return number


def places_in_file(stream: BinaryIO) -> tuple[list[int], list[int]]:
    """Where the messages of an IPC file's dictionaries start, and those of its batches."""
    end = stream.seek(-10, 2)
    size = _number("<i", stream.read(4), 0)
    stream.seek(end - size)
    footer = _FlatTable.root(stream.read(size))
    dictionaries, batches = ([place for (place,) in footer.structs(n, "<q16x")] for n in (2, 3))
    return dictionaries, batches


class SizeCheck:
    """Takes a file's messages in turn. Dictionaries count towards each batch after them."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._stored = self._unpacked = 0
        start, self._end = stream.tell(), stream.seek(0, 2)
        stream.seek(start)

    def check_next_batch(self) -> None:
        """Looks ahead in an IPC stream, and goes back."""
        start = self._stream.tell()
        while self.check(self._stream.tell()) == _DICTIONARY:
            pass
        self._stream.seek(start)

    def check(self, place: int) -> int | None:
        """The kind of the message there, if any. The stream is left at its end."""
        if not (metadata := self._metadata(place)):
            return None
        message, body = _FlatTable.root(metadata), self._stream.tell()
        kind, stored = message.number(1, "<B"), message.number(3, "<Q")
        if body + stored > self._end:
            raise ValueError("it ends inside a batch.")
        if kind in (_DICTIONARY, _RECORD_BATCH):
            batch = message.table(2).table(1) if kind == _DICTIONARY else message.table(2)
            is_compressed = batch.place(3) or _OLD_COMPRESSION in metadata
            unpacked = self._unpacked_size(batch, body) if is_compressed else stored
            totals = self._stored + stored, self._unpacked + unpacked
            _check_sizes(*totals)
            if kind == _DICTIONARY:
                self._stored, self._unpacked = totals
        self._stream.seek(body + stored)
        return kind

    def _metadata(self, place: int) -> bytes:
        self._stream.seek(place)
        if (size := self._stream.read(4)) == b"\xff\xff\xff\xff":  # Files before 0.15 lack it.
            size = self._stream.read(4)
        return self._stream.read(min(self._end, int.from_bytes(size, "little")))

    def _unpacked_size(self, batch: _FlatTable, body: int) -> int:
        """Each buffer starts with its unpacked size, or with -1 if it is stored as it is."""
        total = 0
        for offset, size in batch.structs(2, "<QQ"):
            if size:
                self._stream.seek(min(self._end, body + offset))
                total += max(size, _number("<q", self._stream.read(8), 0))
        return total


def _check_sizes(stored: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_ALLOWED, _MOST_SAVED * stored):
        raise RecordError(
            f"a batch of {stored:,} bytes would unpack to {unpacked:,}. If the file is sound, "
            "write it in smaller batches, or without compression."
        )
