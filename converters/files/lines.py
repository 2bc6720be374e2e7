"""Text files, cut into pieces that each hold whole lines."""

import codecs
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from shardfmt.converters.files.opening import Content, Held
from shardfmt.converters.source import Chunk, FileSource, Piece
from shardfmt.errors import InputError
from shardfmt.format import shard

READ_SIZE = 2**20
# If any number of pieces may have bad rows, they cannot each count all the lines before them.
_MOST_COUNTED = 2**27


@dataclass(frozen=True)
class TextFile(FileSource):
    """A file in any format that `reader` reads from `Lines`."""

    content: Content
    reader: Callable[["Lines"], Iterator[Chunk]]
    skip_bad_rows: bool
    smallest_piece: int | None = 1
    """None if the format has no place to start but the first byte."""

    def split(self, count: int) -> list[Piece]:
        if self.smallest_piece is None or not self.content.is_plain:
            return [_Stretch(self, 0, None)]
        count = max(1, min(count, self.size // self.smallest_piece))
        cuts = [self.size * number // count for number in range(count + 1)]
        return [_Stretch(self, start, stop) for start, stop in pairwise(cuts)]


def text_file(
    content: Content,
    reader: Callable[["Lines"], Iterator[Chunk]],
    skip_bad_rows: bool,
    smallest_piece: int | None = 1,
) -> TextFile:
    return TextFile(content.file, content.recognised(), reader, skip_bad_rows, smallest_piece)


@dataclass(frozen=True)
class _Stretch:
    """The lines that start from byte `start` up to byte `stop`."""

    source: TextFile
    start: int
    stop: int | None

    @property
    def name(self) -> str:
        return self.source.name

    def read(self) -> Iterator[Chunk]:
        with self.source.content.open() as (stream, position):
            yield from self.source.reader(Lines(self, stream, position))


class Lines:
    """An open piece of a text file. Its lines are numbered from 0."""

    def __init__(self, piece: _Stretch, stream: BinaryIO, position: Callable[[], int]) -> None:
        self._piece, self._stream, self._position = piece, stream, position
        self.file, self.skip_bad_rows = piece.source.file, piece.source.skip_bad_rows
        self.passed = 0
        """The lines before the latest block."""
        self.begin = self._seek_first_line()
        """The byte at which line 0 starts."""
        self.limit, self.too_large = shard.MAX_SAMPLE_SIZE, shard.TOO_LARGE
        """The size of the longest line, and what to say of a longer one."""
        self._mark = b"" if self.begin else codecs.BOM_UTF8

    @property
    def done(self) -> float:
        start, stop = self._piece.start, self._piece.stop or self.file.size
        return min(1, (self._position() - start) / max(1, stop - start))

    @property
    def is_at_end(self) -> bool:
        return self._position() >= self.file.size

    def blocks(self) -> Iterator[bytes]:
        """The piece's lines, about a MiB at a time."""
        return self._blocks(self._piece.stop)

    def further(self) -> Iterator[bytes]:
        """The lines after the piece, for a record that runs on."""
        return self._blocks(None)

    def read(self) -> bytes:
        """The next MiB or so, wherever it ends, for a reader that takes the whole file."""
        return self._unmarked(self._stream.read(max(READ_SIZE, 4)))

    def place(self, line: int) -> str:
        if self.skip_bad_rows and self.begin > _MOST_COUNTED:
            return f"{self.file.shown}, line {line + 1} after byte {self.begin}"
        return f"{self.file.shown}, line {self._lines_before + line + 1}"

    def places(self, numbers: Sequence[int], first: int = 0) -> Callable[[int], str]:
        """Says where each of some rows starts, given their lines as counted from `first`."""
        return lambda row: self.place(first + (numbers[row] if numbers else 0))

    def hold(self, held: Held, data: bytes, line: int) -> None:
        """Add to the record that starts on `line`."""
        if held.size + len(data) > self.limit:
            raise InputError(f"{self.place(line)}: {self.too_large}")
        held.add(data)

    def _seek_first_line(self) -> int:
        start, stop, stream = self._piece.start, self._piece.stop, self._stream
        if not start or stop is None:
            return 0
        stream.seek(start - 1)
        while stream.tell() < stop and stream.readline(READ_SIZE)[-1:] not in b"\n":
            pass
        return stream.tell()

    def _blocks(self, stop: int | None) -> Iterator[bytes]:
        while True:
            left = READ_SIZE if stop is None else stop - self._stream.tell()
            if not (text := self._stream.read(max(0, min(left, READ_SIZE)))):
                return
            count = _line_ends(text)
            if not text.endswith(b"\n"):
                text, count = self._with_last_line_whole(text, self.passed + count), count + 1
            yield self._unmarked(text)
            self.passed += count

    def _with_last_line_whole(self, text: bytes, line: int) -> bytes:
        cut = text.rfind(b"\n") + 1
        with closing(Held()) as held:
            part = text[cut:]
            while part:
                self.hold(held, part, line)
                part = b"" if part.endswith(b"\n") else self._stream.readline(READ_SIZE)
            return b"".join([memoryview(text)[:cut], held.take()])

    def _unmarked(self, text: bytes) -> bytes:
        mark, self._mark = self._mark, b""
        return text.removeprefix(mark)

    @functools.cached_property
    def _lines_before(self) -> int:
        """Counted only when a message needs them."""
        if not self.begin:
            return 0
        with self.file.open() as stream:
            sizes = (min(READ_SIZE, self.begin - at) for at in range(0, self.begin, READ_SIZE))
            return sum(_line_ends(stream.read(size)) for size in sizes)


def _line_ends(text: bytes) -> int:
    """Five times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
