"""Copies of users' records, checked at once, so that they can wait in a buffer."""

import decimal
import enum
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardfmt.errors import RecordError
from shardfmt.format.from_python import ATOMS, MAX_DEPTH

_FIXED_SIZE = frozenset(ATOMS) - {str, bytes, decimal.Decimal}


def snapshot(value: Any, path: str = "", depth: int = 0) -> tuple[Any, int]:
    """A copy of `value` that `from_python` accepts, and about how many bytes it holds."""
    kind = type(value)
    if kind is str or kind is bytes:
        return value, len(value) + 8
    if kind in _FIXED_SIZE:
        return value, 8
    if depth > MAX_DEPTH:
        raise RecordError(f"{path[:60]!r} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return _mapping(value, path, depth)
    if isinstance(value, list | tuple):
        if _FIXED_SIZE.issuperset(map(type, value)):
            return list(value), 8 * len(value) + 8
        copies, sizes = zip(*(snapshot(item, path, depth + 1) for item in value), strict=True)
        return list(copies), sum(sizes)
    if is_array(value):
        return _array(as_numpy(value), path, depth)
    if kind is decimal.Decimal and value.is_finite():
        return value, 16
    return snapshot(_plain(value, path), path, depth + 1)


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def as_numpy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == sys.modules["torch"].bfloat16:
        array = array.float()  # NumPy and Arrow have no bfloat16; float32 holds it exactly.
    return array.numpy(force=True)


def holds_numbers(array: Any) -> bool:
    return array.dtype.kind in "biuf" and array.itemsize <= 8 and not np.ma.isMaskedArray(array)


def _mapping(value: Mapping[Any, Any], path: str, depth: int) -> tuple[dict[str, Any], int]:
    copy, total = {}, 8
    for key, item in value.items():
        if not isinstance(key, str):
            owner = repr(path) if path else "the record"
            raise RecordError(f"{owner} has the key {key!r}, but keys must be text. Use str(key).")
        copy[str(key)], size = snapshot(item, f"{path}.{key}" if path else key, depth + 1)
        total += size
    return copy, total


def _array(array: Any, path: str, depth: int) -> tuple[Any, int]:
    if array.ndim and holds_numbers(array):
        return np.array(array, array.dtype.newbyteorder("="), order="C"), array.nbytes + 8
    if array.dtype.kind in "mM":  # `tolist` would turn nanoseconds into plain integers.
        return snapshot(list(array) if array.ndim else array[()], path, depth + 1)
    return snapshot(array.tolist(), path, depth + 1)


def _plain(value: Any, path: str) -> Any:
    """An instance of a subclass, or a NumPy scalar, as the built-in value that equals it."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        return value.item()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "to_pydatetime") and not getattr(value, "nanosecond", 0):
        return value.to_pydatetime() if value == value else None  # pandas; NaT differs from itself
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise RecordError(
        f"{path!r} holds a value of type {type(value).__name__}, which cannot be stored. "
        "Turn it into numbers, text, bytes, lists, dicts or a NumPy array."
    )
