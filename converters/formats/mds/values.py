"""The encodings of MDS columns. Images stay as they are stored, for a `transform` to decode."""

import decimal
import functools
import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.formats.json.values import parse_value

FAULTS = (ValueError, LookupError, ArithmeticError, struct.error)
"""What decoding raises for bytes that do not follow their encoding."""

_ITEM_CODES = {  # An item's bits, plus its kind.
    bits + number: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for number, kind in enumerate(["uint", "int", "float"])
    if (kind, bits) != ("float", 8)
}
_ARRAY = re.compile(r"ndarray(?::(\w+)?(?::( *\d{1,10}(?:, *\d{1,10})*))?)?")


@dataclass(frozen=True)
class Encoding:
    """How to read the values of an MDS column."""

    decode: Callable[[bytes], Any]
    size: int | None = None
    """The bytes of a value, if all have as many."""
    kind: pa.DataType | None = None
    """The column's type, where the values alone would give a wider one."""


def encoding_named(name: str) -> Encoding | None:
    """The encoding of this name; None if it is unknown. Pickle is left unknown on purpose."""
    if (item := "int64" if name == "int" else name) in _ITEM_CODES.values():
        dtype = np.dtype(item)
        decode = functools.partial(_number, dtype.newbyteorder("<"))
        return Encoding(decode, dtype.itemsize, pa.from_numpy_dtype(dtype))
    if (match := _ARRAY.fullmatch(name)) and match[1] in (None, *_ITEM_CODES.values()):
        shape = tuple(map(int, match[2].split(","))) if match[2] else None
        size = math.prod(shape) * np.dtype(match[1]).itemsize if shape and match[1] else None
        kind = None
        if shape and size and len(shape) == 1 and size < 2**31:
            kind = pa.list_(pa.from_numpy_dtype(np.dtype(match[1])), shape[0])
        return Encoding(functools.partial(_array, match[1], shape), size, kind)
    return Encoding(_DECODERS[name]) if name in _DECODERS else None


def _number(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


def _array(item: str | None, shape: tuple[int, ...] | None, data: bytes) -> Any:
    """What the encoding's name leaves open comes first: the items' type, then the shape."""
    start = 0
    if item is None:
        item, start = _ITEM_CODES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[start], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, start + 1)
        start += 1 + axes * 2**width
    array = np.frombuffer(data, item, offset=start).reshape(shape)
    return array if shape else array.item()


def _pixels(data: bytes) -> dict[str, Any]:
    """The arguments of Pillow's `Image.frombytes`."""
    width, height, length = struct.unpack_from("<3I", data)
    if length > min(16, len(data) - 12):
        raise ValueError("it names no image mode")
    mode, pixels = data[12 : 12 + length].decode(), data[12 + length :]
    return {"mode": mode, "width": width, "height": height, "data": pixels}


def _several(decode: Callable[[bytes], Any], start: int, data: bytes) -> list[Any]:
    """From `start`: their number, their sizes, and then they themselves."""
    (count,) = struct.unpack_from("<I", data, start)
    sizes = struct.unpack_from(f"<{count}I", data, start + 4)
    cuts = list(accumulate(sizes, initial=start + 4 + 4 * count))
    if cuts[-1] != len(data):
        raise ValueError("its items' sizes do not add up")
    return [decode(data[low:high]) for low, high in pairwise(cuts)]


def _decimal(data: bytes) -> decimal.Decimal:
    value = decimal.Decimal(data.decode())
    if not value.is_finite() or abs(value.adjusted()) > 76:
        raise ValueError("a decimal must be finite, with at most 76 digits")
    return value


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    **dict.fromkeys(["list[jpeg]", "list[png]"], functools.partial(_several, bytes, 4)),
    **dict.fromkeys(["jpeg_array", "jpegarray"], functools.partial(_several, bytes, 0)),
    "pil": _pixels,
    "list[pil]": functools.partial(_several, _pixels, 4),
    "str": bytes.decode,
    "str_int": lambda data: data == b"True" if data in (b"True", b"False") else int(data),
    "str_float": float,
    "str_decimal": _decimal,
    "json": parse_value,
}
