"""A stretch of one column as one array, fetching no more than the blocks that hold it."""

import functools
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.to_python import column_values
from shardfmt.read.reader import Reader, Spans
from shardfmt.read.samples import as_struct, hex_ids
from shardfmt.storage.ahead import map_ahead


def read_column(reader: Reader, name: str, rows: range) -> Array:
    if name == types.INDEX:
        return np.arange(rows.start, rows.stop)
    reader.chosen_columns([name])
    kind = types.ID_TYPE if name == types.ID else reader.schema.field(name).type
    convert = functools.partial(_as_array, reader, name)
    column = convert(pa.nulls(0, kind))
    done = 0
    for block in _blocks(reader, rows):
        values = convert(as_struct(block, pa.struct({name: kind})).field(0))
        if not done:
            column = np.empty((len(rows), *values.shape[1:]), values.dtype)
        if values.shape[1:] != column.shape[1:]:
            raise _not_uniform(reader, name, "arrays of different shapes")
        column[done : done + len(values)] = values
        done += len(values)
    return column


def _as_array(reader: Reader, name: str, values: pa.Array) -> Array:
    kind = values.type
    if name == types.ID:
        return np.array(hex_ids(values), "U32")
    is_matrix = types.is_number_list(kind) and name not in reader.ragged_columns()
    is_tensor = types.is_tensor(kind) or isinstance(kind, pa.FixedShapeTensorType)
    if not (is_matrix or is_tensor or types.is_number(kind)):
        return np.fromiter(column_values(values), object, len(values))
    items = arrays.split_list(values)[1] if is_matrix else values
    if values.null_count or items.null_count:
        raise _not_uniform(reader, name, "nulls")
    if is_matrix:
        return arrays.to_numpy(items).reshape(len(values), reader.manifest.lists[name].longest)
    if not is_tensor:
        return arrays.to_numpy(values)
    tensors = column_values(values)
    if len({np.shape(tensor) for tensor in tensors}) > 1:
        raise _not_uniform(reader, name, "arrays of different shapes")
    return np.array(tensors)


def _blocks(reader: Reader, rows: range) -> Iterator[pa.RecordBatch]:
    def read(span: tuple[Spans, int]) -> tuple[Spans, int, bytes]:
        return *span, reader.fetch(*span)

    with closing(map_ahead(read, _spans(reader, rows), reader.store.is_remote)) as fetched:
        for spans, number, data in fetched:
            first = int(spans.first_sample[number])
            for block in reader.decode(spans, number, data).to_batches():
                yield block[max(0, rows.start - first) : rows.stop - first]
                first += len(block)


def _spans(reader: Reader, rows: range) -> Iterator[tuple[Spans, int]]:
    """The runs that lie within `rows`, and single blocks at its two ends."""
    runs = reader.runs
    for run in _overlapping(runs, rows):
        first, end = runs.first_sample[run : run + 2].tolist()
        if rows.start <= first and end <= rows.stop:
            yield runs, run
        else:
            blocks = reader.blocks(int(runs.shard[run]))
            shared = range(max(first, rows.start), min(end, rows.stop))
            yield from ((blocks, block) for block in _overlapping(blocks, shared))


def _overlapping(spans: Spans, rows: range) -> range:
    first, last = spans.first_sample.searchsorted([rows.start, rows.stop - 1], side="right") - 1
    return range(first, last + 1) if rows else range(0)


def _not_uniform(reader: Reader, name: str, what: str) -> UsageError:
    return UsageError(
        f"{name!r} in {reader.store.location} holds {what}, which one array cannot. "
        "Read it with to_arrow(), or sample by sample."
    )
