"""Parquet files."""

import functools
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardfmt.converters.files.opening import Content
from shardfmt.converters.formats.arrow.ipc import (
    ColumnarFile,
    Share,
    Slice,
    schema_only,
    unreadable,
)
from shardfmt.converters.reading import Reading
from shardfmt.errors import RecordError
from shardfmt.format.arrays import split_list
from shardfmt.format.shard import MAX_SAMPLE_SIZE, TOO_LARGE

_BATCH_SIZE, _LARGEST_BATCH = 2**20, 2**24


def parquet_file(content: Content, reading: Reading) -> ColumnarFile:
    file = content.file
    if not content.is_plain:
        return ColumnarFile(content.recognised(), _read, file.size)
    try:
        with file.open() as stream:
            size, unit = sum(_group_sizes(pq.read_metadata(stream))), _int96_unit(stream)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise unreadable(file, error) from None
    return ColumnarFile(content.recognised(), functools.partial(_read, int96_unit=unit), size)


def _read(stream: BinaryIO, share: Share, int96_unit: str | None = None) -> Iterator[Slice]:
    reader = pq.ParquetFile(
        stream,
        buffer_size=_BATCH_SIZE,  # Otherwise a whole row group is read at once.
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit or _int96_unit(stream),
    )
    yield schema_only(reader.schema_arrow)
    sizes = _group_sizes(reader.metadata)
    total, start, first = sum(sizes), 0, 0
    for group, size in enumerate(sizes):
        count = reader.metadata.row_group(group).num_rows
        ours, row = share.rows(start, start + size, total, count), 0
        for batch in _batches(reader, group) if ours else ():
            low, high = max(row, ours.start), min(row + len(batch), ours.stop)
            if low < high:
                done = share.done(start + size * high / count, total)
                yield Slice(batch.slice(low - row, high - low), "", first + low, done)
            row += len(batch)
            if row >= ours.stop:
                break
        start, first = start + size, first + count


def _batches(reader: pq.ParquetFile, group: int) -> Iterator[pa.RecordBatch]:
    """A group's size counts a repeated value once, so its rows may be far larger than it says."""
    facts = reader.metadata.row_group(group)
    if (size := max(1, facts.total_byte_size)) > 2 * facts.num_rows * MAX_SAMPLE_SIZE:
        raise RecordError(TOO_LARGE)
    step = max(1, min(8192, facts.num_rows * _BATCH_SIZE // size))
    if min(step, facts.num_rows) * size > 2 * MAX_SAMPLE_SIZE:
        step = _fitting(step, next(reader.iter_batches(min(step, 8), [group], use_threads=False)))
    for batch in reader.iter_batches(step, [group], use_threads=False):
        yield batch
        reader.reader.set_batch_size(_fitting(step, batch))


def _fitting(most: int, batch: pa.RecordBatch) -> int:
    """How many rows like these to read at once."""
    rows: int = len(batch) * _LARGEST_BATCH // max(1, batch.get_total_buffer_size())
    return max(1, min(most, rows))


def _group_sizes(metadata: pq.FileMetaData) -> list[int]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [max(1, group.total_byte_size) for group in groups]


def _int96_unit(stream: BinaryIO) -> str:
    """Arrow reads these old timestamps as nanoseconds, which wrap silently outside 1677 to 2262."""
    reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
    for column in reader.schema:
        if column.physical_type == "INT96":
            for batch in reader.iter_batches(columns=[column.path], use_threads=False):
                if not all(map(_fits_nanoseconds, batch.columns)):
                    return "us"
    return "ns"


def _fits_nanoseconds(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return all(map(_fits_nanoseconds, array.flatten()))
    if pa.types.is_nested(array.type):
        return _fits_nanoseconds(split_list(array)[1])
    if not pa.types.is_timestamp(array.type):
        return True
    bounds = pc.min_max(array.view(pa.int64())).as_py().values()
    return all(abs(bound or 0) < 2**63 // 1000 for bound in bounds)
