"""A stretch of one column as one array, fetching no more than the blocks that hold it."""

import functools

import numpy as np
import pyarrow as pa

from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.to_python import column_values
from shardfmt.read.reader import Reader
from shardfmt.read.samples import hex_ids
from shardfmt.read.scan import scan, stored_range


def read_column(reader: Reader, name: str, rows: range) -> Array:
    """Some rows of a column as one NumPy array. `rows` count among the selected samples."""
    if name == types.INDEX:
        numbers = np.arange(rows.start, rows.stop)
        return reader.selection.positions(numbers) if reader.selection else numbers
    columns = reader.chosen_columns([name])
    kind = types.ID_TYPE if name == types.ID else reader.schema.field(name).type
    convert = functools.partial(_as_array, reader, name)
    column = convert(pa.nulls(0, kind))
    done = 0
    scanned = scan(reader, columns, stored_range(reader, rows.start, rows.stop))
    for values in (
        convert(block) for _, table in scanned for block in table[name].chunks if len(block)
    ):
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


def _not_uniform(reader: Reader, name: str, what: str) -> UsageError:
    return UsageError(
        f"{name!r} in {reader.store.location} holds {what}, which one array cannot. "
        "Read it with to_arrow(), or sample by sample."
    )
