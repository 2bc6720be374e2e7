"""Reading a Parquet row group in bounded memory.

Arrow reads a number of rows, not of bytes, and a group states only its encoded size. That counts a
repeated value once, and says nothing of which rows are the large ones. So we ask for as few rows as
would fit at worst, and join small batches afterwards.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardfmt.converters.formats.arrow.expansion import bounded_slices
from shardfmt.errors import RecordError
from shardfmt.format import shard

BATCH_SIZE = 2**20
_LARGEST_BATCH = 2**25
_SMALLEST_READ = 2**14
_LARGE_GROUP = 2**28
_MOST_ROWS = 8192
_CAUTIOUS_ROWS = 64
_WIDTHS = {"INT64": 8, "INT96": 8, "DOUBLE": 8, "FLOAT": 4, "BYTE_ARRAY": 4}
"""The least bytes that a value takes in memory, where that is more than one."""


def bounded_batches(
    stream: BinaryIO, reader: pq.ParquetFile, number: int
) -> Iterator[pa.RecordBatch]:
    """Raises `RecordError` if a row is too large."""
    batches = reader.iter_batches(_safe_rows(stream, reader, number), [number], use_threads=False)
    for table in joined(batches, BATCH_SIZE // 2):
        yield from table.combine_chunks().to_batches()


def joined(batches: Iterable[pa.RecordBatch], least_size: int) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size() + len(batch)) >= least_size:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _safe_rows(stream: BinaryIO, reader: pq.ParquetFile, number: int) -> int:
    group = reader.metadata.row_group(number)
    rows, columns = group.num_rows, [group.column(n) for n in range(group.num_columns)]
    widths = [reader.schema.column(n).length or 1 for n in range(group.num_columns)]
    least = sum(
        column.num_values * _WIDTHS.get(column.physical_type, width)
        for column, width in zip(columns, widths, strict=True)
    )
    size = max(1, least, group.total_byte_size)
    if max(least, group.total_byte_size // 2) > rows * shard.MAX_SAMPLE_SIZE:
        raise RecordError(shard.TOO_LARGE)
    step = max(1, min(_MOST_ROWS, rows, rows * BATCH_SIZE // size))
    if size > _LARGE_GROUP:  # Its large rows may all lie together.
        step = min(step, _CAUTIOUS_ROWS)

    # No value is longer than its whole column, which is bound enough unless the rows are short.
    repeating = {n: column for n, column in enumerate(columns) if _may_repeat_values(column)}
    worst = sum(c.total_uncompressed_size * c.num_values for c in repeating.values()) // rows
    safe = _LARGEST_BATCH // max(1, worst)
    if safe < step and safe * size < _SMALLEST_READ * rows:
        encoded = pq.ParquetFile(
            stream,
            metadata=reader.metadata,
            read_dictionary=[n for n, c in repeating.items() if not _shares_prefixes(c)],
            buffer_size=BATCH_SIZE,
            pre_buffer=False,
            arrow_extensions_enabled=False,
        )
        worst = sum(_longest(encoded, number, n) * c.num_values for n, c in repeating.items())
        worst //= rows
        if worst > shard.MAX_SAMPLE_SIZE:  # One row may repeat a value until it fills the memory.
            for batch in encoded.iter_batches(1, [number], use_threads=False):
                deque(bounded_slices(batch), 0)
    return int(max(1, min(step, _LARGEST_BATCH // max(1, worst))))


def _may_repeat_values(column: pq.ColumnChunkMetaData) -> bool:
    has_dictionary = any("DICTIONARY" in name for name in column.encodings)
    return column.physical_type == "BYTE_ARRAY" and (has_dictionary or _shares_prefixes(column))


def _shares_prefixes(column: pq.ColumnChunkMetaData) -> bool:
    return "DELTA_BYTE_ARRAY" in column.encodings


def _longest(encoded: pq.ParquetFile, group: int, number: int) -> int:
    """A bound on the values that a column repeats. Its first row brings its whole dictionary."""
    column = encoded.metadata.row_group(group).column(number)
    if _shares_prefixes(column):  # Nothing tells, short of reading it all.
        return int(min(column.total_uncompressed_size, _LARGEST_BATCH // _CAUTIOUS_ROWS))
    values = next(encoded.reader.iter_batches(1, [group], [number], use_threads=False))[0]
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not (pa.types.is_dictionary(values.type) and len(values.dictionary)):
        return int(column.total_uncompressed_size)
    return int(pc.max(pc.binary_length(values.dictionary)).as_py())
