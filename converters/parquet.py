"""Parquet files."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardfmt.converters.arrow import ColumnarFile, Share, Slice, schema_only, unreadable
from shardfmt.converters.source import File

_BATCH_SIZE = 2**20


def parquet_file(file: File) -> ColumnarFile:
    try:
        with file.open() as stream:
            size = sum(_group_sizes(pq.read_metadata(stream)))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise unreadable(file, error) from None
    return ColumnarFile(file, _read, size)


def _read(stream: BinaryIO, share: Share) -> Iterator[Slice]:
    reader = pq.ParquetFile(
        stream,
        buffer_size=_BATCH_SIZE,  # Otherwise a whole row group is read at once.
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=_int96_unit(stream),
    )
    yield schema_only(reader.schema_arrow)
    sizes = _group_sizes(reader.metadata)
    total, start, first = sum(sizes), 0, 0
    for group, size in enumerate(sizes):
        count = reader.metadata.row_group(group).num_rows
        ours, row = share.rows(start, start + size, total, count), 0
        step = max(1, min(8192, count * _BATCH_SIZE // size))
        for batch in reader.iter_batches(step, [group], use_threads=False) if ours else ():
            low, high = max(row, ours.start), min(row + len(batch), ours.stop)
            if low < high:
                done = share.done(start + size * high / count, total)
                yield Slice(batch.slice(low - row, high - low), "", first + low, done)
            row += len(batch)
            if row >= ours.stop:
                break
        start, first = start + size, first + count


def _group_sizes(metadata: pq.FileMetaData) -> list[int]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [max(1, group.total_byte_size) for group in groups]


def _int96_unit(stream: BinaryIO) -> str | None:
    """Arrow reads these old timestamps as nanoseconds, which wrap silently outside 1677 to 2262.

    Spark, which writes most of them and goes to the year 9999, keeps only microseconds.
    """
    keys = pq.read_metadata(stream).metadata or {}
    return "us" if any(key.startswith(b"org.apache.spark") for key in keys) else None
