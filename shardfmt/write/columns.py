"""Whole columns, as users pass them to `Writer.write_batch`, as one Arrow array of records."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.errors import InputError, RecordError
from shardfmt.format import arrays, types
from shardfmt.format.casts import conform
from shardfmt.format.from_python import from_values
from shardfmt.write.snapshot import as_numpy, holds_numbers, is_array, snapshot

_SLICE_SIZE = 4 * 2**20


def from_batch(batch: pa.RecordBatch) -> Iterator[pa.StructArray]:
    """The records of an Arrow batch, in slices small enough to work on, and at least one."""
    kind = types.storable(pa.struct(batch.schema))
    records = arrays.join_struct(
        dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch)
    )
    step = max(1, len(batch) * _SLICE_SIZE // max(1, batch.get_total_buffer_size()))
    for start in range(0, max(1, len(batch)), step):
        yield conform(records[start : start + step], kind)


def as_table(columns: Any) -> pa.Table:
    """A table that may share the memory of `columns`."""
    if isinstance(columns, pa.Table | pa.RecordBatch):
        return pa.table(columns)
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise InputError("a batch must be an Arrow table, or a dict from names to columns.")
    built = {name: _column(name, values) for name, values in columns.items()}
    if len({len(column) for column in built.values()}) > 1:
        sizes = ", ".join(f"{name!r} has {len(column)}" for name, column in built.items())
        raise InputError(f"the columns of a batch must have equally many values, but {sizes}.")
    return pa.table(built)


def batches_of(table: pa.Table) -> list[pa.RecordBatch]:
    """A table's batches. There is at least one, so that even an empty table gives its columns."""
    return list(table.to_batches() or [empty_batch(table.schema)])


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    empty = [pa.nulls(0, field.type) for field in schema]
    return pa.RecordBatch.from_arrays(empty, schema.names)


def _column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_array(values) and values.ndim:
        values = as_numpy(values)
        if holds_numbers(values):
            return _numbers(values)
        if values.ndim == 1 and values.dtype.kind == "U" and not np.ma.isMaskedArray(values):
            with suppress(UnicodeError):
                return pa.array(values.tolist(), pa.string())
    elif not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(
            f"{name!r} is of type {type(values).__name__}, but a batch needs a list or an array "
            "with a value for each record. Use write() for one record."
        )
    copies = []
    for row, value in enumerate(values):
        try:
            copies.append(snapshot(value, name, 1)[0])
        except RecordError as error:
            raise RecordError(str(error), row) from None
    return from_values(name, copies)


def _numbers(values: arrays.Array) -> pa.Array:
    items = arrays.from_numpy(np.asarray(values).reshape(-1))
    if values.ndim == 1:
        return items
    count, shape = len(values), values.shape[1:]
    sizes = np.full(count, np.prod(shape), np.int64)
    if values.ndim == 2:
        return arrays.join_list(pa.list_(items.type, shape[0]), sizes, items, None)
    fields = {
        "shape": pa.repeat(pa.scalar(shape, pa.list_(pa.int64())), count),
        "data": arrays.join_list(pa.large_list(items.type), sizes, items, None),
    }
    storage = arrays.join_struct(fields, count)
    return pa.ExtensionArray.from_storage(types.tensor(items.type), storage)
