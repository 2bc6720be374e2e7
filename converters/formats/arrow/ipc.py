"""Arrow: IPC files and streams, and tables in memory."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from shardfmt.converters.files.opening import Content
from shardfmt.converters.formats.arrow.expansion import bounded_slices, check_depth
from shardfmt.converters.formats.arrow.ipc_sizes import SizeCheck, places_in_file
from shardfmt.converters.reading import Reading
from shardfmt.converters.source import Chunk, File, Piece
from shardfmt.errors import InputError, RecordError, ShardfmtError
from shardfmt.write import columns

# A piece of a stream has to read past all that comes before it.
_MOST_STREAM_PIECES = 8


@dataclass(frozen=True)
class Share:
    """The part `number` of `count` equal parts of a file."""

    number: int
    count: int

    def rows(self, start: int, stop: int, total: int, rows: int) -> range:
        """Which rows are ours, of a batch that lies from `start` to `stop` out of `total`."""
        low, high = (
            (total * cut - start * self.count) * rows // ((stop - start) * self.count)
            for cut in (self.number, self.number + 1)
        )
        return range(max(0, low), min(rows, high))

    def touches(self, start: int, stop: int, total: int) -> bool:
        return (
            start * self.count < total * (self.number + 1)
            and total * self.number < stop * self.count
        )

    def done(self, position: float, total: int) -> float:
        return min(1, max(0, position / total * self.count - self.number))


@dataclass(frozen=True)
class Slice:
    """Some rows of a file, with their place in it."""

    batch: pa.RecordBatch
    group: str
    first: int
    done: float


Reader = Callable[[BinaryIO, Share], Iterator[Slice]]


@dataclass(frozen=True)
class ColumnarFile:
    """A file of Arrow batches, in any format that `reader` reads."""

    content: Content
    reader: Reader
    size: int
    most_pieces: int | None = None

    @property
    def identity(self) -> str | None:
        return self.content.file.identity

    def split(self, count: int) -> list[Piece]:
        count = min(count, self.most_pieces or count) if self.content.is_plain else 1
        return [_FilePiece(self.content, self.reader, Share(n, count)) for n in range(count)]


def ipc(content: Content, reading: Reading) -> ColumnarFile:
    head, size = content.head(), content.file.size
    if head.startswith(b"ARROW1"):
        return ColumnarFile(content.recognised(), _read_file, size)
    if head.startswith(b"\xff\xff\xff\xff"):
        return ColumnarFile(content.recognised(), _read_stream, size, _MOST_STREAM_PIECES)
    raise unreadable(content.file, ValueError("it does not start as Parquet or Arrow does."))


def schema_only(schema: pa.Schema) -> Slice:
    """No rows: gives a file's columns even if it is empty."""
    return Slice(columns.empty_batch(schema), "", 0, 0)


def unreadable(file: File, error: Exception) -> InputError:
    return InputError(
        f"{file.shown} cannot be read: {error}\nIt may be cut short or damaged. Get a whole copy."
    )


def _read_file(stream: BinaryIO, share: Share) -> Iterator[Slice]:
    reader = pa.ipc.open_file(stream)
    yield schema_only(reader.schema)
    sizes, (dictionaries, batches) = SizeCheck(stream), places_in_file(stream)
    for place in dictionaries:
        sizes.check(place)
    total = len(batches)
    for number, place in enumerate(batches):
        if share.touches(number, number + 1, total):
            sizes.check(place)
            batch = reader.get_batch(number)
            rows = share.rows(number, number + 1, total, len(batch))
            yield _slice(batch, number, rows, share.done(number + 1, total))


def _read_stream(stream: BinaryIO, share: Share) -> Iterator[Slice]:
    total = stream.seek(0, 2)
    start = stream.seek(0)
    reader = pa.ipc.open_stream(stream)
    yield schema_only(reader.schema)
    sizes = SizeCheck(stream)
    sizes.check_next_batch()
    for number, batch in enumerate(reader):
        stop = stream.tell()
        if share.touches(start, stop, total):
            rows = share.rows(start, stop, total, len(batch))
            yield _slice(batch, number, rows, share.done(stop, total))
        if share.done(stop, total) == 1:
            return
        start = stop
        sizes.check_next_batch()
    if stream.read(1):
        raise ValueError("more data follows the end of the stream, as if files had been joined.")


def _slice(batch: pa.RecordBatch, number: int, rows: range, done: float) -> Slice:
    batch.validate()
    return Slice(batch.slice(rows.start, len(rows)), f"batch {number + 1}, ", rows.start, done)


@dataclass(frozen=True)
class _FilePiece:
    content: Content
    reader: Reader
    share: Share

    @property
    def name(self) -> str:
        return self.content.file.shown

    def read(self) -> Iterator[Chunk]:
        with _seekable(self.content) as stream:
            try:
                for part in self.reader(stream, self.share):
                    part.batch.validate(full=True)
                    yield from _chunks(self.name, part)
            except RecordError as error:
                raise InputError(f"{self.name}: {error}") from None
            except ShardfmtError:
                raise
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                raise unreadable(self.content.file, error) from None


@contextmanager
def _seekable(content: Content) -> Iterator[BinaryIO]:
    if content.is_plain:
        with content.file.open() as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as copy:
        with content.open() as (stream, _):
            shutil.copyfileobj(stream, copy)
        yield copy


@dataclass(frozen=True)
class Table:
    table: pa.Table

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    @functools.cached_property
    def identity(self) -> str:
        digest = _Digest()
        with pa.ipc.new_stream(digest, self.table.schema) as stream:
            stream.write_table(self.table)
        return f"table {digest.hash.hexdigest()}"

    def split(self, count: int) -> list[Piece]:
        shares = (Share(n, count).rows(0, 1, 1, len(self.table)) for n in range(count))
        return [_TablePiece(self.table.slice(rows.start, len(rows)), rows.start) for rows in shares]


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    closed = False

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.write = self.hash.update


@dataclass(frozen=True)
class _TablePiece:
    table: pa.Table
    first: int

    @property
    def name(self) -> str:
        return "the table"

    def read(self) -> Iterator[Chunk]:
        passed = 0
        for batch in columns.batches_of(self.table):
            done = (passed + len(batch)) / max(1, len(self.table))
            yield from _chunks(self.name, Slice(batch, "", self.first + passed, done))
            passed += len(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would take along the whole table's memory.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as stream:
            stream.write_table(self.table)
        return _received_piece, (sink.getvalue(), self.first)


def _received_piece(data: pa.Buffer, first: int) -> _TablePiece:
    return _TablePiece(pa.ipc.open_stream(data).read_all(), first)


def _chunks(name: str, part: Slice) -> Iterator[Chunk]:
    first, prefix = part.first, f"{name}, {part.group}"
    try:
        check_depth(part.batch.schema)
        for batch in bounded_slices(part.batch):
            for records in columns.from_batch(batch):
                place = functools.partial(_place, prefix, first)
                yield Chunk(records, place if len(records) else lambda _: name, part.done)
                first += len(records)
    except InputError as error:
        where = _place(prefix, first, 0) if isinstance(error, RecordError) else name
        raise InputError(f"{where}: {error}") from None


def _place(prefix: str, first: int, row: int) -> str:
    return f"{prefix}row {first + row + 1}"
