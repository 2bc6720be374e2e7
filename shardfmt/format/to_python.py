"""Arrow values as the Python and NumPy values that users get."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.format import arrays, types


def column_values(array: pa.Array) -> list[Any]:
    """A column's values. Lists of numbers are NumPy arrays, unless they hold a null."""
    return number_lists(array) if types.is_number_list(array.type) else to_python(array)


def to_python(array: pa.Array) -> list[Any]:
    kind = array.type
    if types.is_references(kind):
        raise TypeError("References to large values must be resolved first.")
    if types.is_json(kind):
        return [None if text is None else json.loads(text) for text in to_python(array.storage)]
    if types.is_tensor(kind):
        shapes, flat = array.storage.flatten()
        pairs = zip(number_lists(flat), to_python(shapes), strict=True)
        return [_shaped(items, shape) for items, shape in pairs]
    if isinstance(kind, pa.FixedShapeTensorType) and types.is_number(kind.value_type):
        tensors = [_shaped(items, kind.shape) for items in number_lists(array.storage)]
        return [
            t.transpose(kind.permutation or range(t.ndim)) if isinstance(t, np.ndarray) else t
            for t in tensors
        ]
    if pt.is_struct(kind):
        fields = {name: to_python(child) for name, child in arrays.split_struct(array).items()}
        return _with_nulls(list(records(fields, len(array))), array)
    if types.is_list(kind) or pt.is_map(kind):
        lengths, items = arrays.split_list(array)
        if pt.is_map(kind):
            values = list(zip(*map(to_python, arrays.split_struct(items).values()), strict=True))
        else:
            values = to_python(items)
        return _with_nulls(_cut(values, lengths), array)
    if pt.is_union(kind):
        children, places = arrays.split_union(array)
        values = [value for child in children for value in to_python(child)]
        return [values[place] for place in places.tolist()]
    if types.is_number(kind):
        return _with_nulls(arrays.to_numpy(array).tolist(), array)
    if pt.is_temporal(kind) and not pt.is_interval(kind):
        return [_moment(scalar) for scalar in array]
    values = array.to_pylist()
    return list(values)


def records(fields: Mapping[str, Iterable[Any]], count: int) -> Iterator[dict[str, Any]]:
    """Columns of values as one dict a row.

    Each is made when it is asked for. If the last ones have been freed by then, it gets their
    memory, and the garbage collector has no cause to run.
    """
    if not fields:
        return ({} for _ in range(count))
    return _record_maker(len(fields))(*fields, *fields.values())


@functools.cache
def _record_maker(width: int) -> Callable[..., Iterator[dict[str, Any]]]:
    """A function of `width` names and then as many columns, which gives a dict for each row.

    A dict that is written out, as `{k0: v0, k1: v1}`, is made twice as fast as in any loop. Only
    such numbered names go into the code: the columns' own names stay arguments.
    """
    keys, values, columns = ([f"{letter}{n}" for n in range(width)] for letter in "kvc")
    record = ", ".join(map("{}: {}".format, keys, values))
    rows = f"for {', '.join(values)}, in zip({', '.join(columns)})"
    maker: Callable[..., Any] = eval(f"lambda {', '.join(keys + columns)}: ({{{record}}} {rows})")
    return maker


def number_lists(array: pa.Array, dtype: np.dtype[Any] | None = None) -> list[Any]:
    lengths, items = arrays.split_list(array)
    # A copy, so that users can change their arrays and torch does not warn of read-only memory.
    values = _cut(np.array(arrays.to_numpy(items), dtype), lengths)
    if items.null_count:
        exact = _cut(to_python(items), lengths)
        values = [held if None in held else v for v, held in zip(values, exact, strict=True)]
    return _with_nulls(values, array)


def _shaped(items: Any, shape: list[int]) -> Any:
    return items.reshape(shape) if isinstance(items, np.ndarray) else items


def _cut(items: Any, lengths: arrays.Ints) -> list[Any]:
    return [items[start:stop] for start, stop in pairwise(arrays.offsets_of(lengths).tolist())]


def _with_nulls(values: list[Any], array: pa.Array) -> list[Any]:
    if array.null_count:
        for row in np.flatnonzero(arrays.null_mask(array)).tolist():
            values[row] = None
    return values


def _moment(scalar: pa.Scalar) -> Any:
    """A `datetime` value where one is exact; else NumPy's, which has more range and digits."""
    if not scalar.is_valid:
        return None
    kind, ticks = scalar.type, scalar.value
    unit: Any = "D" if pt.is_date32(kind) else "ms" if pt.is_date64(kind) else kind.unit
    try:
        if unit != "ns":
            return scalar.as_py()
        if ticks % 1000 == 0:  # In microseconds, so that it does not matter if pandas is installed.
            return scalar.cast(_in_microseconds(kind)).as_py()
    except (OverflowError, ValueError):
        pass
    is_point = pt.is_timestamp(kind) or pt.is_date(kind)
    return np.datetime64(ticks, unit) if is_point else np.timedelta64(ticks, unit)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pt.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pt.is_duration(kind) else pa.time64("us")
