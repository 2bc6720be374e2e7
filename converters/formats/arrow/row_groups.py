"""Reading a Parquet row group in bounded memory.

Arrow reads a number of rows, not of bytes, and a group states only its encoded size. That counts a
repeated value once, and says nothing of which rows are the large ones. So we ask for as few rows as
would fit at worst, and join small batches afterwards.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardfmt.converters.formats.arrow.expansion import bounded_slices
from shardfmt.errors import RecordError
from shardfmt.format import shard

BATCH_SIZE = 2**20
"""How many encoded bytes to read at a time."""
# These count plain bytes.
_USUAL_BATCH, _LARGEST_BATCH, _SMALLEST_READ, _LARGE_GROUP = 7 * 2**19, 2**25, 2**14, 2**28
_MOST_ROWS, _CAUTIOUS_ROWS = 8192, 64
_WIDTHS = {"INT64": 8, "INT96": 8, "DOUBLE": 8, "FLOAT": 4, "BYTE_ARRAY": 4}
"""The least bytes that a value takes in memory, where that is more than one."""


def bounded_batches(
    stream: BinaryIO, reader: pq.ParquetFile, number: int
) -> Iterator[pa.RecordBatch]:
    """Read a row group in batches of bounded size. Raises `RecordError` if a row is too large."""
    step = _rows_at_a_time(stream, reader, number)
    batches = reader.iter_batches(step, [number], use_threads=False)
    for table in joined(batches, BATCH_SIZE // 2):
        yield from table.combine_chunks().to_batches()


def joined(batches: Iterable[pa.RecordBatch], least_size: int) -> Iterator[pa.Table]:
    """The batches in tables of `least_size` bytes or more, but for the last."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size() + len(batch)) >= least_size:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _rows_at_a_time(stream: BinaryIO, reader: pq.ParquetFile, number: int) -> int:
    group = reader.metadata.row_group(number)
    rows, encoded = group.num_rows, max(1, group.total_byte_size)
    least = sum(
        group.column(n).num_values * _WIDTHS.get(column.physical_type, column.length or 1)
        for n, column in enumerate(reader.schema)
    )
    if max(least, encoded // 2) > rows * shard.MAX_SAMPLE_SIZE:
        raise RecordError(shard.TOO_LARGE)
    size = max(least, encoded)
    most = _CAUTIOUS_ROWS if size > _LARGE_GROUP else _MOST_ROWS  # Large rows may lie together.
    step = max(1, min(rows * BATCH_SIZE // encoded, rows * _USUAL_BATCH // size, rows, most))
    # No value is longer than its whole column. That bound is free, but may leave reads too small.
    worst = _worst_row(group, lambda n: group.column(n).total_uncompressed_size)
    if (safe := _LARGEST_BATCH // worst) < step and safe * size < _SMALLEST_READ * rows:
        worst = _worst_row_by_dictionaries(stream, reader.metadata, number)
    return int(max(1, min(step, _LARGEST_BATCH // worst)))


def _worst_row(group: pq.RowGroupMetaData, longest: Callable[[int], int]) -> int:
    """The bytes of a row that repeats the longest value of each column that may repeat one."""
    total = sum(longest(n) * group.column(n).num_values for n in _repeating(group))
    return int(max(1, total // group.num_rows))


def _worst_row_by_dictionaries(stream: BinaryIO, metadata: pq.FileMetaData, number: int) -> int:
    group = metadata.row_group(number)
    undecoded = pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=[n for n in _repeating(group) if not _shares_prefixes(group.column(n))],
        buffer_size=BATCH_SIZE,
        pre_buffer=False,
        arrow_extensions_enabled=False,
    )
    worst = _worst_row(group, functools.partial(_longest, undecoded, number))
    if worst > shard.MAX_SAMPLE_SIZE:  # Even one row may fill the memory, so each is sized first.
        for batch in undecoded.iter_batches(1, [number], use_threads=False):
            deque(bounded_slices(batch), 0)
    return worst


def _repeating(group: pq.RowGroupMetaData) -> list[int]:
    return [n for n in range(group.num_columns) if _may_repeat_values(group.column(n))]


def _may_repeat_values(column: pq.ColumnChunkMetaData) -> bool:
    has_dictionary = any("DICTIONARY" in name for name in column.encodings)
    return column.physical_type == "BYTE_ARRAY" and (has_dictionary or _shares_prefixes(column))


def _shares_prefixes(column: pq.ColumnChunkMetaData) -> bool:
    return "DELTA_BYTE_ARRAY" in column.encodings


def _longest(undecoded: pq.ParquetFile, group: int, number: int) -> int:
    """A bound on the values that a column repeats. Its first row brings its whole dictionary."""
    column = undecoded.metadata.row_group(group).column(number)
    if _shares_prefixes(column):  # Nothing tells, short of reading it all.
        return int(min(column.total_uncompressed_size, _LARGEST_BATCH // _CAUTIOUS_ROWS))
    values = next(undecoded.reader.iter_batches(1, [group], [number], use_threads=False))[0]
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not (pa.types.is_dictionary(values.type) and len(values.dictionary)):
        return int(column.total_uncompressed_size)
    return int(pc.max(pc.binary_length(values.dictionary)).as_py())
