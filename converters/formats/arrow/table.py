"""Arrow data in memory: as a source, and as chunks."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from shardfmt.converters.formats.arrow.expansion import bounded_slices, check_depth
from shardfmt.converters.formats.huggingface.json_feature import with_json_values
from shardfmt.converters.source import Chunk, Piece, even_ranges
from shardfmt.errors import InputError, RecordError
from shardfmt.write import columns


@dataclass(frozen=True)
class TableSource:
    """An Arrow table, or the piece of one that starts at the row `first`."""

    table: pa.Table
    first: int = 0
    name = "the table"

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    @functools.cached_property
    def identity(self) -> str:
        digest = _Digest()
        _write(self.table, digest)
        return f"table {digest.hash.hexdigest()}"

    def split(self, count: int) -> list[Piece]:
        spans = even_ranges(len(self.table), count)
        return [TableSource(self.table.slice(rows.start, len(rows)), rows.start) for rows in spans]

    def read(self) -> Iterator[Chunk]:
        passed = 0
        for batch in columns.batches_of(self.table):
            first, passed = self.first + passed + 1, passed + len(batch)
            numbers, done = range(first, first + len(batch)), passed / max(1, len(self.table))
            yield from batch_chunks(batch, self.name, "row", numbers, done)

    def __reduce__(self) -> tuple[Any, ...]:
        return TableSource, (SentTable(self.table), self.first)


@dataclass(frozen=True)
class SentTable:
    """Is unpickled as its table. A pickled slice would take along the whole table's memory."""

    table: pa.Table

    def __reduce__(self) -> tuple[Any, ...]:
        sink = pa.BufferOutputStream()
        _write(self.table, sink)
        return _received, (sink.getvalue(),)


def _received(data: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _write(table: pa.Table, sink: Any) -> None:
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    closed = False

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.write = self.hash.update


def batch_chunks(
    batch: pa.RecordBatch, name: str, counted: str, numbers: Sequence[int], done: float
) -> Iterator[Chunk]:
    """Turn an Arrow batch into one or more chunks.

    Messages call a row "`name`, `counted` N", with N from `numbers`.
    """

    def place(first: int, row: int) -> str:
        return f"{name}, {counted} {numbers[first + row]}" if len(batch) else name

    passed = 0
    try:
        check_depth(batch.schema)
        for part in bounded_slices(batch):
            for records in columns.from_batch(part):
                records = with_json_values(records, batch.schema.metadata)
                yield Chunk(records, functools.partial(place, passed), done)
                passed += len(records)
    except InputError as error:
        where = place(passed, 0) if isinstance(error, RecordError) else name
        raise InputError(f"{where}: {error}") from None
