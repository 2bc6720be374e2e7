"""Python values as Arrow arrays.

`pa.array` turns True into 1.0 among floats and text into bytes among bytes. Here the type comes
from all the values, and values that share no type are kept as JSON.
"""

import datetime
import decimal
import uuid
from collections.abc import Sequence, Sized
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.errors import RecordError
from shardfmt.format import arrays, types
from shardfmt.format.casts import json_array

MAX_DEPTH = 200
"""How deep a value may nest."""

ATOMS = (
    *(type(None), bool, int, float, str, bytes, decimal.Decimal, uuid.UUID),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
    *(np.datetime64, np.timedelta64, pa.MonthDayNano),
)
"""The types that can be stored, beside lists, dicts with text keys, and arrays of numbers."""

_ARROW_DEPTH = 30  # Arrow's stream format stops at 64 levels. Deeper parts are kept as JSON.
_JSON_ATOMS = (type(None), bool, int, float, str)


def from_records(records: list[dict[str, Any]]) -> pa.StructArray:
    """Records as one array with a field for each key. Raises `RecordError`."""
    keys = _keys_of(records)
    if len(keys) > types.MAX_FIELDS:
        raise RecordError(types.too_many_columns(), len(records) - 1)
    fields = {}
    for key in keys:
        values = [record.get(key) for record in records]
        if not _is_utf8(key):
            row = next(row for row, record in enumerate(records) if key in record)
            raise RecordError(f"the key {key!r} is not valid Unicode. Rename it.", row)
        fields[key] = from_values(key, values)
    return arrays.join_struct(fields, len(records))


def from_values(name: str, values: list[Any]) -> pa.Array:
    """The values of one column as an array. Raises `RecordError`."""
    try:
        return _build(values, 0)
    except RecordError as error:
        raise RecordError(f"{name!r} {error}", error.row) from None


def from_texts(texts: Sequence[str]) -> pa.Array:
    """Texts as an Arrow array. Raises `UnicodeError` for half of a surrogate pair."""
    if all(map(str.isascii, texts)):
        return _strings(texts, "".join(texts).encode(), pa.string())
    encoded = list(map(str.encode, texts))
    return _strings(encoded, b"".join(encoded), pa.string())


def _keys_of(dicts: list[dict[str, Any]]) -> list[str]:
    """Their keys, in the order of first appearance. Mostly the first dict has them all."""
    count, keys = len(set[str]().union(*dicts)), dict[str, Any]()
    for each in dicts:
        keys |= each
        if len(keys) == count:
            break
    return list(keys)


def _build(values: list[Any], depth: int) -> pa.Array:
    kinds = set(map(type, values))
    nulls = np.array([value is None for value in values]) if type(None) in kinds else None
    kinds.discard(type(None))
    array = None
    if not kinds:
        array = pa.nulls(len(values))
    elif kinds <= {int, float}:
        array = _numbers(values, kinds, nulls)
    elif kinds in ({str}, {bytes}, {bool}):
        array = _plain(values, kinds.pop(), nulls)
    elif kinds == {np.ndarray}:
        array = _arrays(values, nulls, depth)
    elif kinds <= {list, np.ndarray}:
        array = _lists(values, nulls, depth) if depth < _ARROW_DEPTH else None
    elif kinds == {dict}:
        array = _dicts(values, nulls, depth) if depth < _ARROW_DEPTH else None
    elif len(kinds) == 1:
        array = _atoms(values, kinds.pop())
    return from_json_values(values, depth) if array is None else array


def _plain(values: list[Any], kind: type, nulls: arrays.Array | None) -> pa.Array | None:
    # Not `pa.array`: its first call imports pandas, which costs as much as 20 MB of records.
    if nulls is not None:
        values = [kind() if value is None else value for value in values]
    if kind is bool:
        return _with_nulls(arrays.from_numpy(np.array(values, bool)), nulls)
    if kind is bytes:
        return _with_nulls(_strings(values, b"".join(values), pa.binary()), nulls)
    try:
        return _with_nulls(from_texts(values), nulls)
    except UnicodeError:
        return None


def _strings(values: Sequence[Sized], joined: bytes, kind: pa.DataType) -> pa.Array:
    offsets = arrays.offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    is_large = offsets[-1] >= 2**31
    buffers = [offsets if is_large else offsets.astype(np.int32), joined]
    kind = types.with_large_offsets(kind) if is_large else kind
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])


def _with_nulls(array: pa.Array, nulls: arrays.Array | None) -> pa.Array:
    if nulls is None:
        return array
    valid = arrays.from_numpy(~nulls).buffers()[1]
    return pa.Array.from_buffers(array.type, len(array), [valid, *array.buffers()[1:]])


def _numbers(values: list[Any], kinds: set[type], nulls: arrays.Array | None) -> pa.Array | None:
    if len(kinds) == 1:
        filled = values if nulls is None else [0 if value is None else value for value in values]
        with suppress(OverflowError):
            numbers = np.fromiter(filled, np.int64 if int in kinds else np.float64, len(filled))
            return _with_nulls(arrays.from_numpy(numbers), nulls)
    for kind in [pa.float64()] if float in kinds else [pa.int64(), pa.uint64()]:
        try:
            return pa.array(values, kind)  # It refuses integers that the type would change.
        except (pa.ArrowInvalid, OverflowError):
            continue
    return None


def _atoms(values: list[Any], kind: type) -> pa.Array | None:
    if kind in (datetime.datetime, datetime.time):
        zoned = {value.tzinfo is not None for value in values if value is not None}
        if len(zoned) > 1 or (kind is datetime.time and True in zoned):
            row = next(n for n, value in enumerate(values) if value and value.tzinfo)
            raise RecordError(
                "has a time zone, which needs a column of dates and times that all have one. "
                "Give every value a zone or none, or store them as text.",
                row,
            )
    try:
        return pa.array(values)
    except (ValueError, TypeError, OverflowError, NotImplementedError):
        return None


def _lists(values: list[Any], nulls: arrays.Array | None, depth: int) -> pa.Array:
    lists = [() if v is None else v if type(v) is list else v.tolist() for v in values]
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    try:
        items = _build(list(chain.from_iterable(lists)), depth + 1)
    except RecordError as error:
        row = np.searchsorted(np.cumsum(lengths), error.row, side="right")
        raise RecordError(str(error), int(row)) from None
    return arrays.join_list(pa.list_(items.type), lengths, items, nulls)


def _dicts(values: list[Any], nulls: arrays.Array | None, depth: int) -> pa.Array | None:
    dicts = [value or {} for value in values]
    keys = _keys_of(dicts)
    # Keys that are data, such as the words of a word count, would make a column each.
    sparse = len(keys) > 64 and sum(map(len, dicts)) * 8 < len(keys) * sum(map(bool, dicts))
    if sparse or len(keys) > types.MAX_FIELDS or not all(map(_is_utf8, keys)):
        return None
    fields = {key: _build([held.get(key) for held in dicts], depth + 1) for key in keys}
    return arrays.join_struct(fields, len(values), nulls)


def _arrays(values: list[Any], nulls: arrays.Array | None, depth: int) -> pa.Array:
    present = [value for value in values if value is not None]
    item = pa.null()
    for dtype in sorted({value.dtype for value in present}, key=str):
        item = types.unify(item, pa.from_numpy_dtype(dtype))
    if not types.is_number(item):
        return _lists(values, nulls, depth)
    flat = np.concatenate([value.ravel() for value in present], dtype=types.numpy_type(item))
    sizes = np.array([0 if value is None else value.size for value in values])
    if all(value.ndim == 1 for value in present):
        return arrays.join_list(pa.list_(item), sizes, arrays.from_numpy(flat), nulls)
    shapes = pa.array([() if v is None else v.shape for v in values], pa.list_(pa.int64()))
    data = arrays.join_list(pa.large_list(item), sizes, arrays.from_numpy(flat), None)
    storage = arrays.join_struct({"shape": shapes, "data": data}, len(values), nulls)
    return pa.ExtensionArray.from_storage(types.tensor(item), storage)


def from_json_values(values: list[Any], depth: int = 0) -> pa.Array:
    """Values exactly as they are, with each dict's own keys in order. Raises `RecordError`."""
    for row, value in enumerate(values):
        _check_json(value, depth, row)
    return json_array(values)


def _check_json(value: Any, depth: int, row: int) -> None:
    if depth > MAX_DEPTH:
        raise RecordError(f"nests more than {MAX_DEPTH} levels deep. Flatten it.", row)
    if type(value) in (list, dict):
        for item in value.values() if type(value) is dict else value:
            _check_json(item, depth + 1, row)
    elif type(value) not in _JSON_ATOMS:
        raise RecordError(
            f"holds a value of type {type(value).__name__} that cannot share a column with the "
            "other values there. Give them one type, or two names.",
            row,
        )


def _is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)
