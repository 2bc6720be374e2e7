"""A file's content: decompressed, and if it is text, in UTF-8 without a byte order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import pyarrow as pa

from shardfmt.converters.source import File
from shardfmt.errors import InputError
from shardfmt.storage.store import Store

HEAD_SIZE = 2**16
_PACKED_READ = 2**13
_FAULTS = (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException)


def _through_arrow(codec: str) -> Callable[[BinaryIO], Any]:
    # Unlike the zstandard package's reader, it notices a file that is cut short.
    return lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, codec))


class _Streams(io.RawIOBase):
    """Compressed streams end to end, as pbzip2 and `cat` write them.

    `bz2.open` and `lzma.open` take padding, or damage early in a later stream, for the file's end.
    """

    def __init__(self, file: BinaryIO, decompressor: Callable[[], Any]) -> None:
        self._file, self._new, self._current = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._current.eof:
                if not (packed := self._next_stream()):
                    return 0
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._file.read(_PACKED_READ)):
                raise EOFError("it ends inside a compressed stream")
            if data := self._current.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _next_stream(self) -> bytes:
        """Its first bytes, after any padding."""
        packed: bytes = self._current.unused_data.lstrip(b"\0")
        while not packed and (more := self._file.read(_PACKED_READ)):
            packed = more.lstrip(b"\0")
        return packed


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gz": gzip.open,
    "bz2": lambda stream: io.BufferedReader(_Streams(stream, bz2.BZ2Decompressor)),
    "xz": lambda stream: io.BufferedReader(_Streams(stream, lzma.LZMADecompressor)),
    "zstd": _through_arrow("zstd"),
    "br": _through_arrow("brotli"),
}
_COMPRESSED = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Python's codecs take these marks off. UTF-8 is read as bytes, so that reading can start anywhere.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def without_mark(text: bytes) -> bytes:
    """Remove a UTF-8 byte order mark, such as starts the second of two joined files."""
    return text.removeprefix(codecs.BOM_UTF8)


@dataclass(frozen=True)
class Content:
    """How to get at a file's content: what to decompress, to recode and to pass over."""

    file: File
    start: bytes | None = None
    """The file's first bytes, while it is being recognised."""
    compression: str | None = None
    folder: Store | None = None
    """The folder that the file lies in, if it has the name of a format's index."""
    encoding: str | None = None
    """None if the bytes are taken as they are."""
    ends_lines_in_returns: bool = False
    preamble: bytes = b""
    """What comes before the content, such as a byte order mark or a table's title."""
    _heads: dict[object, bytes] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, file: File, start: bytes, folder: Store | None = None) -> "Content":
        match = _COMPRESSED.match(start)
        return cls(file, start, match.lastgroup if match else None, folder)

    def as_text(self, encoding: str | None) -> "Content":
        """The same content, recoded to UTF-8. A byte order mark overrules `encoding`."""
        mark = next(filter(self.head().startswith, _MARKS), b"")
        if (found := _MARKS.get(mark, encoding)) in (None, "utf-8", "utf-8-sig"):
            return self.after(mark)
        return replace(self, encoding=found)

    def with_line_feeds(self) -> "Content":
        head = self.head()
        return replace(self, ends_lines_in_returns=b"\r" in head[:-1] and b"\n" not in head)

    def after(self, first_bytes: bytes) -> "Content":
        return replace(self, preamble=self.preamble + first_bytes)

    def recognised(self) -> "Content":
        """A copy without the bytes that were read to recognise it, as there may be a million."""
        return replace(self, start=None, _heads={})

    def count_controls(self) -> int:
        """How many bytes of the head are control characters, which text hardly has."""
        return len(_CONTROLS.findall(self.head()))

    @property
    def is_plain(self) -> bool:
        """Whether reading can start anywhere."""
        return not (self.compression or self.encoding or self.ends_lines_in_returns)

    def head(self, size: int = HEAD_SIZE) -> bytes:
        """The first `size` bytes. They are fewer only if there are no more."""
        if (
            key := (size, self.encoding, self.ends_lines_in_returns, self.preamble)
        ) not in self._heads:
            self._heads[key] = self._read_head(size)
        return self._heads[key]

    def _read_head(self, size: int) -> bytes:
        if self.start is not None:
            with suppress(*_FAULTS, UnicodeError):
                head = self._decoded(io.BytesIO(self.start)).read(size)
                if len(head) == size or len(self.start) == self.file.size:
                    return head
        with self.open() as (stream, _):
            return stream.read(size)

    @contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, Callable[[], int]]]:
        """The content, and a function that says how far the file itself has been read."""
        with self.file.open() as raw:
            try:
                yield self._decoded(raw), raw.tell
            except UnicodeError as error:
                raise InputError(
                    f"{self.file.shown} cannot be read to its end as {self.encoding}: "
                    f"{getattr(error, 'reason', error)}.\n"
                    "Get a whole copy, or name its encoding with --encoding (encoding=)."
                ) from None
            except _FAULTS as error:
                raise InputError(
                    f"{self.file.shown} cannot be read to its end: {error}.\n"
                    "It may be cut short or damaged. Get a whole copy."
                ) from None

    def _decoded(self, stream: BinaryIO) -> BinaryIO:
        if self.compression:
            stream = _DECOMPRESSORS[self.compression](stream)
        if self.encoding or self.ends_lines_in_returns:
            errors = "strict" if self.encoding else "surrogateescape"
            newline = None if self.ends_lines_in_returns else ""
            text = io.TextIOWrapper(stream, self.encoding or "utf-8", errors, newline)
            stream = io.BufferedReader(_Recoded(text))
        stream.read(len(self.preamble))
        return stream


class _Recoded(io.RawIOBase):
    """A text stream as UTF-8."""

    def __init__(self, text: io.TextIOBase) -> None:
        self._text, self._left = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._left or self._text.read(len(buffer)).encode(errors="surrogateescape")
        data, self._left = held[: len(buffer)], held[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)
