"""Content ids: a hash of one encoding of a record's values, whatever types held them.

The encoding is frozen, and `docs/format.md` gives it with test vectors. It is built a column at
a time; only JSON columns and decimals take a loop over their values.
"""

import decimal
import functools
import struct
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as pt
from xxhash import xxh3_128_digest

from shardfmt.errors import InputError
from shardfmt.format import arrays, types
from shardfmt.format.to_python import to_python

_BYTES = pa.large_binary()
_NULL = b"n"
_NAN = 0x7FF8_0000_0000_0000
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def content_ids(records: pa.StructArray) -> pa.Array:
    """The id of each record, whose type must be `storable`."""
    encoded = _encode(records)
    offsets, data = _offsets(encoded).tolist(), memoryview(encoded.buffers()[2])
    digests = b"".join([xxh3_128_digest(data[start:stop]) for start, stop in pairwise(offsets)])
    return pa.Array.from_buffers(types.ID_TYPE, len(records), [None, pa.py_buffer(digests)])


def _encode(array: pa.Array) -> pa.Array:
    """The encoding of each value; null for a null, since a record leaves those out."""
    kind = array.type
    if pt.is_null(kind) or not len(array):
        return pa.nulls(len(array), _BYTES)
    if types.is_json(kind) or pt.is_decimal(kind):
        return pa.array([None if v is None else _encode_one(v) for v in to_python(array)], _BYTES)
    if pt.is_union(kind):
        children, places = arrays.split_union(array)
        return pa.concat_arrays([_encode(child) for child in children]).take(places)
    encoded = _encode_valid(array)
    if array.null_count:
        return pc.if_else(array.is_valid(), encoded, pa.nulls(1, _BYTES)[0])
    return encoded


def _encode_valid(array: pa.Array) -> pa.Array:
    """The encoding of each value, and anything at all for a null."""
    kind = array.type
    if types.is_tensor(kind):
        return _tensors(*array.storage.flatten())
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(pa.repeat(pa.scalar(kind.shape), len(array)), array.storage)
    if isinstance(kind, pa.BaseExtensionType):
        return _encode(array.storage)
    if pt.is_struct(kind):
        fields = sorted(arrays.split_struct(array).items(), key=lambda field: field[0])
        pairs = [part for key, values in fields for part in _pair(key, values)]
        return _join(_tagged(np.full(len(array), ord("{"))), *pairs, b"}")
    if types.is_list(kind) or pt.is_map(kind):
        lengths, items = arrays.split_list(array)
        if pt.is_map(kind):
            keys, values = map(_encode, arrays.split_struct(items).values())
            encoded = _join(_head(b"l", 2), keys, _filled(values, _NULL))
        else:
            encoded = _filled(_encode(items), _NULL)
        offsets = _offsets(encoded)[arrays.offsets_of(lengths)]
        return _join(_tagged(ord("l"), lengths), arrays.binary(offsets, encoded.buffers()[2]))
    if types.is_text(kind) or types.is_bytes(kind):
        return _join(*_string_parts(array))
    if pt.is_boolean(kind):
        return _tagged(np.where(arrays.to_numpy(array), ord("T"), ord("F")))
    if pt.is_integer(kind):
        return _integers(arrays.to_numpy(array))
    if pt.is_floating(kind):
        return _cut(_floats(arrays.to_numpy(array)))
    if kind == pa.month_day_nano_interval():
        return _join(b"v", array.view(pa.binary(16)).cast(_BYTES))
    if pt.is_temporal(kind) and not pt.is_interval(kind):
        return _moments(array)
    raise InputError(f"values of type {kind} cannot be stored. Cast them to another type.")


def _pair(key: str, values: pa.Array) -> list[pa.Array | bytes]:
    """The parts of a field's encoding. A join copies them, so texts and numbers go in unjoined."""
    if not values.null_count and len(values) and types.is_text(values.type):
        return [_encode_one(key), *_string_parts(values)]
    if not values.null_count and len(values) and types.is_list(values.type):
        lengths, items = arrays.split_list(values)
        is_float = pt.is_floating(items.type)
        if (is_float or pt.is_signed_integer(items.type)) and not items.null_count:
            numbers = arrays.to_numpy(items)
            encoded = _floats(numbers) if is_float else _packed(ord("i"), numbers)
            offsets = arrays.offsets_of(lengths) * encoded.itemsize
            lists = arrays.binary(offsets, pa.py_buffer(encoded.view(np.uint8)))
            return [_encode_one(key), _tagged(ord("l"), lengths), lists]
    return [_filled(_join(_encode_one(key), _encode(values)), b"")]


def _string_parts(array: pa.Array) -> list[pa.Array]:
    tag = ord("s" if types.is_text(array.type) else "b")
    return [_tagged(tag, arrays.to_numpy(pc.binary_length(array))), array.cast(_BYTES)]


def _integers(values: arrays.Array) -> pa.Array:
    if values.dtype == np.uint64 and values.max() >= 2**63:
        return pa.array([_encode_one(value) for value in values.tolist()], _BYTES)
    return _tagged(ord("i"), values)


def _floats(values: arrays.Array) -> arrays.Array:
    """Like `_packed`. A whole number is encoded as an integer."""
    if values.dtype == np.float16:  # NumPy has no fast arithmetic for these, and they are few.
        return _every_half().take(values.view(np.uint16))
    return _packed_floats(values)


def _packed_floats(values: arrays.Array) -> arrays.Array:
    with np.errstate(invalid="ignore"):
        packed = _packed(ord("f"), values.astype(np.float64, copy=False).view(np.int64))
        packed["n0"][np.isnan(values)] = _NAN
        places = np.flatnonzero(np.trunc(values) == values)
    whole = values[places].astype(np.float64)
    is_negative_zero = whole.view(np.int64) == np.iinfo(np.int64).min
    fits = (whole >= -(2.0**63)) & (whole < 2.0**63) & ~is_negative_zero
    packed[places[fits]] = _packed(ord("i"), whole[fits].astype(np.int64))
    return packed


@functools.cache
def _every_half() -> arrays.Array:
    return _packed_floats(np.arange(2**16, dtype=np.uint16).view(np.float16))


def _moments(array: pa.Array) -> pa.Array:
    kind = array.type
    ticks = arrays.to_numpy(array.view(f"int{kind.bit_width}")).astype(np.int64)
    if pt.is_date(kind):
        return _tagged(ord("D"), ticks if pt.is_date32(kind) else ticks // 86_400_000)
    tag = "H" if pt.is_time(kind) else "P" if pt.is_duration(kind) else "Z" if kind.tz else "L"
    seconds, rest = np.divmod(ticks, _TICKS_A_SECOND[kind.unit])
    return _tagged(ord(tag), seconds, rest * (10**9 // _TICKS_A_SECOND[kind.unit]))


def _tensors(shapes: pa.Array, items: pa.Array) -> pa.Array:
    is_flat = arrays.from_numpy(arrays.split_list(shapes)[0] == 1)
    return _join(pc.if_else(is_flat, b"", _join(b"x", _encode(shapes))), _encode(items))


def _encode_one(value: Any) -> bytes:
    """The encoding of a JSON value or a decimal."""
    if value is None:
        return _NULL
    if isinstance(value, bool):
        return b"T" if value else b"F"
    if isinstance(value, int):
        return _head(b"i", value) if -(2**63) <= value < 2**63 else _sized(b"I", str(value))
    if isinstance(value, float):
        return _floats(np.array([value])).tobytes()
    if isinstance(value, str):
        return _sized(b"s", value)
    if isinstance(value, decimal.Decimal):
        digits = format(value, "f")
        return _sized(b"d", digits.rstrip("0").rstrip(".") if "." in digits else digits)
    if isinstance(value, list):
        return _head(b"l", len(value)) + b"".join(map(_encode_one, value))
    keys = sorted(key for key in value if value[key] is not None)
    return b"{" + b"".join(_encode_one(key) + _encode_one(value[key]) for key in keys) + b"}"


def _head(tag: bytes, number: int) -> bytes:
    return tag + struct.pack("<q", number)


def _sized(tag: bytes, text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return _head(tag, len(data)) + data


def _tagged(tags: int | arrays.Array, *columns: arrays.Array) -> pa.Array:
    return _cut(_packed(tags, *columns))


def _cut(packed: arrays.Array) -> pa.Array:
    offsets = np.arange(0, packed.nbytes + 1, packed.itemsize)
    return arrays.binary(offsets, pa.py_buffer(packed.view(np.uint8)))


def _packed(tags: int | arrays.Array, *columns: arrays.Array) -> arrays.Array:
    """For each value, a tag byte and then its number in each column as 8 bytes."""
    count = len(columns[0]) if columns else np.size(tags)
    packed = np.empty(count, [("tag", "u1"), *((f"n{n}", "<i8") for n in range(len(columns)))])
    packed["tag"] = tags
    for number, column in enumerate(columns):
        packed[f"n{number}"] = column
    return packed


def _join(*parts: pa.Array | bytes) -> pa.Array:
    typed = [_scalar(part) if isinstance(part, bytes) else part for part in parts]
    return pc.binary_join_element_wise(*typed, _scalar(b""))


def _filled(encoded: pa.Array, filler: bytes) -> pa.Array:
    return pc.coalesce(encoded, _scalar(filler)) if encoded.null_count else encoded


@functools.lru_cache(256)
def _scalar(data: bytes) -> pa.Scalar:
    # Not `pa.scalar`: its first call imports pandas.
    return arrays.binary(np.array([0, len(data)], np.int64), pa.py_buffer(data))[0]


def _offsets(encoded: pa.Array) -> arrays.Ints:
    if not len(encoded):
        return np.zeros(1, np.int64)
    return np.frombuffer(encoded.buffers()[1], np.int64, len(encoded) + 1, encoded.offset * 8)
