"""Text files, cut into pieces that each hold whole lines."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from shardfmt.converters.files.content import Content
from shardfmt.converters.source import Chunk, FileSource, Piece, even_ranges
from shardfmt.errors import InputError
from shardfmt.format import shard

READ_SIZE = 2**20
# If any number of pieces may have bad rows, they cannot each count all the lines before them.
_MOST_COUNTED = 2**27
_MOST_IN_MEMORY = 2**25


@dataclass(frozen=True)
class TextFile(FileSource):
    """A file in any format that `reader` reads from `Lines`, or a piece of such a file."""

    content: Content
    reader: Callable[["Lines"], Iterator[Chunk]]
    skip_bad_rows: bool
    smallest_piece: int | None
    """None if the format has no place to start but the first byte."""
    start: int = 0
    stop: int | None = None
    """A piece has the lines that start from byte `start` up to this one."""

    def split(self, count: int) -> list[Piece]:
        if self.smallest_piece is None or not self.content.is_plain:
            return [self]
        spans = even_ranges(self.size, min(count, self.size // self.smallest_piece))
        # The first line is the first piece's, however long the preamble is.
        stops = sorted({max(span.stop, len(self.content.preamble) + 1) for span in spans})
        return [replace(self, start=a, stop=b) for a, b in zip([0, *stops], stops, strict=False)]

    def read(self) -> Iterator[Chunk]:
        with self.content.open() as (stream, position):
            yield from self.reader(Lines(self, stream, position))


def text_file(
    content: Content,
    reader: Callable[["Lines"], Iterator[Chunk]],
    skip_bad_rows: bool,
    smallest_piece: int | None = 1,
) -> list[TextFile]:
    return [TextFile(content.file, content.recognised(), reader, skip_bad_rows, smallest_piece)]


class OpenRecord:
    """A record whose end has not been seen. A large one waits on disk: it may prove too large."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115

    def add(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def take(self) -> bytes:
        """All that was added. It is then empty again."""
        self._file.seek(0)
        data, self.size = self._file.read(self.size), 0
        self._file.seek(0)
        return data

    def close(self) -> None:
        self._file.close()


class Lines:
    """An open piece of a text file. Its lines are numbered from 0."""

    def __init__(self, piece: TextFile, stream: BinaryIO, position: Callable[[], int]) -> None:
        self._piece, self._stream, self._position = piece, stream, position
        self.file, self.skip_bad_rows = piece.file, piece.skip_bad_rows
        self.passed = 0
        """The lines before the latest block."""
        self.begin = self._seek_first_line()
        """The byte at which line 0 starts; 0 in the file's first piece."""
        self.limit, self.too_large = shard.MAX_SAMPLE_SIZE, shard.TOO_LARGE
        """The size of the longest line, and what to say of a longer one."""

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
        return self._stream.read(READ_SIZE)

    def place(self, line: int) -> str:
        if self.skip_bad_rows and self.begin > _MOST_COUNTED:
            return f"{self.file.shown}, line {line + 1} after byte {self.begin}"
        return f"{self.file.shown}, line {self._lines_before + line + 1}"

    def places(self, numbers: Sequence[int], first: int = 0) -> Callable[[int], str]:
        """Says where each of some rows starts, given their lines as counted from `first`."""
        return lambda row: self.place(first + (numbers[row] if numbers else 0))

    def hold(self, held: OpenRecord, data: bytes, line: int) -> None:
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
            yield text
            self.passed += count

    def _with_last_line_whole(self, text: bytes, line: int) -> bytes:
        cut = text.rfind(b"\n") + 1
        with closing(OpenRecord()) as held:
            part = text[cut:]
            while part:
                self.hold(held, part, line)
                part = b"" if part.endswith(b"\n") else self._stream.readline(READ_SIZE)
            return b"".join([memoryview(text)[:cut], held.take()])

    @functools.cached_property
    def _lines_before(self) -> int:
        """Counted only when a message needs them."""
        if not self.begin:
            return self._piece.content.preamble.count(b"\n")
        with self.file.open() as stream:
            sizes = (min(READ_SIZE, self.begin - at) for at in range(0, self.begin, READ_SIZE))
            return sum(_line_ends(stream.read(size)) for size in sizes)


def _line_ends(text: bytes) -> int:
    """Five times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
