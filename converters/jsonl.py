"""JSON Lines, plain or compressed: one object a line."""

import bz2
import codecs
import functools
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa

from shardfmt.converters.source import Chunk, File, Piece
from shardfmt.errors import InputError, RecordError
from shardfmt.format.from_python import MAX_DEPTH, from_records
from shardfmt.format.shard import MAX_SAMPLE_SIZE, TOO_LARGE

_READ_SIZE = 2**20
_DECODE = msgspec.json.Decoder(dict[str, Any]).decode
_JSON_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def _recoder(encoding: str) -> Callable[[BinaryIO], Any]:
    def read_as_utf8(stream: BinaryIO) -> Any:
        return io.BufferedReader(_Recoded(io.TextIOWrapper(stream, encoding, newline="")))

    return read_as_utf8


class _Recoded(io.RawIOBase):
    def __init__(self, text: io.TextIOBase) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode()
        buffer[: len(data)] = data
        return len(data)


_WRAPPERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
    codecs.BOM_UTF32_LE: _recoder("utf-32"),
    codecs.BOM_UTF32_BE: _recoder("utf-32"),
    codecs.BOM_UTF16_LE: _recoder("utf-16"),
    codecs.BOM_UTF16_BE: _recoder("utf-16"),
}


@dataclass(frozen=True)
class JsonLines:
    file: File
    head: bytes
    """The file's first bytes."""

    @property
    def size(self) -> int:
        return self.file.size

    def split(self, count: int) -> list[Piece]:
        for magic in _WRAPPERS:
            if self.head.startswith(magic):
                return [_Lines(self.file, 0, self.size, magic)]  # It has no place to start but 0.
        cuts = [self.size * number // count for number in range(count + 1)]
        return [_Lines(self.file, start, stop) for start, stop in pairwise(cuts)]


@dataclass(frozen=True)
class _Lines:
    """The lines that start from byte `start` up to byte `stop`."""

    file: File
    start: int
    stop: int
    magic: bytes | None = None

    @property
    def name(self) -> str:
        return self.file.shown

    def read(self) -> Iterator[Chunk]:
        with self.file.open() as stream:
            begin = self._seek_first_line(stream)
            passed = 0
            for text in self._texts(stream):
                lines = text.split(b"\n")
                kept = [number for number, line in enumerate(lines) if line and not _is_blank(line)]
                place = functools.partial(self._place, begin, passed, kept)
                try:
                    records = from_records(_parse([lines[number] for number in kept]))
                except RecordError as error:
                    raise InputError(f"{place(error.row)}: {error}") from None
                done = (stream.tell() - self.start) / (self.stop - self.start)
                yield Chunk(records, place, min(1, done))
                passed += len(lines) - 1

    def _seek_first_line(self, stream: BinaryIO) -> int:
        if self.start:
            stream.seek(self.start - 1)
            while stream.tell() < self.stop and stream.readline(_READ_SIZE)[-1:] not in b"\n":
                pass
        return stream.tell()

    def _texts(self, stream: BinaryIO) -> Iterator[bytes]:
        """Whole lines, about a MiB at a time."""
        source = stream if self.magic is None else _WRAPPERS[self.magic](stream)
        try:
            while True:
                left = self.stop - stream.tell() if self.magic is None else _READ_SIZE
                text = source.read(max(0, min(left, _READ_SIZE)))
                if not text:
                    return
                yield text if text.endswith(b"\n") else text + source.readline(MAX_SAMPLE_SIZE + 1)
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            raise InputError(
                f"{self.file.shown} cannot be read to its end: {error}.\n"
                "It may be cut short or damaged. Get a whole copy."
            ) from None

    def _place(self, begin: int, passed: int, kept: list[int], row: int) -> str:
        """Counts the lines of earlier pieces only when an error needs them."""
        line = passed + (kept[row] if kept else 0) + 1
        with self.file.open() as stream:
            for start in range(0, begin, _READ_SIZE):
                line += stream.read(min(_READ_SIZE, begin - start)).count(b"\n")
        return f"{self.file.shown}, line {line}"


def _is_blank(line: bytes) -> bool:
    return line[0] != ord("{") and not line.removeprefix(codecs.BOM_UTF8).strip()


def _parse(lines: list[bytes]) -> list[dict[str, Any]]:
    if lines and len(lines[-1]) > MAX_SAMPLE_SIZE:
        raise RecordError(TOO_LARGE, len(lines) - 1)
    records = []
    for row, line in enumerate(lines):
        try:
            records.append(_DECODE(line))
        except (ValueError, msgspec.DecodeError, RecursionError):
            records.append(_parse_slowly(line, row))
    return records


def _parse_slowly(line: bytes, row: int) -> dict[str, Any]:
    """Takes what Python's `json` writes beyond the standard, such as NaN, and explains the rest."""
    try:
        value = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        fault = f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8."
    except json.JSONDecodeError as error:
        fault = f"this is not JSON ({error.msg}: column {error.colno}). {_advice(line)}"
    except RecursionError:
        fault = f"the record nests more than {MAX_DEPTH} levels deep. Flatten it."
    except ValueError:
        fault = "a number has too many digits. Write it as a string."
    else:
        if isinstance(value, dict):
            return value
        found = _JSON_NAMES.get(type(value), "a number")
        fault = f'this is {found}, but each line must be one object, such as {{"text": "..."}}.'
    raise RecordError(fault, row)


def _advice(line: bytes) -> str:
    text = line.removeprefix(codecs.BOM_UTF8).strip()
    if b"\x00" in text:
        return "It holds zero bytes, so the file is binary or not UTF-8. Save it as UTF-8 JSONL."
    if b"\r" in text:
        return "Its lines end in carriage returns alone. Save the file with line feeds."
    if text == b"{" or text.startswith(b"["):
        return "It looks like one JSON document. Write one object a line instead."
    if not text.startswith(b"{"):
        return "Each line must be one JSON object, unless the file is Parquet or Arrow."
    return "Fix or remove the line."
