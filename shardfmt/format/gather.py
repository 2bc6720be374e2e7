"""Copying many stretches of an array in one call."""

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints

# An Arrow view is a size, and then either up to 12 bytes, or the first 4, a buffer and an offset.
_INLINE = np.arange(12)
_BUFFER_BITS = 30  # Offsets have 31 bits, so larger arrays are given as overlapping buffers.


def gather(values: Array, starts: Ints, lengths: Ints) -> Array:
    """`values[start : start + length]` for each pair, end to end, in new memory.

    The stretches are described as Arrow's views of strings, which its cast then joins. That is
    several times as fast as joining slices, or as any indexing in NumPy.
    """
    if len(starts) and (
        min(starts.min(), lengths.min()) < 0 or (starts > len(values) - lengths).any()
    ):
        raise IndexError("A stretch lies outside its array.")  # Arrow would not check.
    if not lengths.any():
        return np.zeros(0, values.dtype)
    joined = _views(values, starts, lengths).cast(pa.large_binary()).buffers()[2]
    return np.frombuffer(joined, values.dtype, int(lengths.sum()))


def _views(values: Array, starts: Ints, lengths: Ints) -> pa.Array:
    data, starts, sizes = values.view(np.uint8), starts * values.itemsize, lengths * values.itemsize
    views = np.empty((len(starts), 4), np.int32)
    views[:, 0] = sizes
    if len(data) > _INLINE.size:
        # Every 4 bytes in a row, as one number.
        words = np.ndarray(len(data) - 3, np.int32, data.data, strides=(1,))
        views[:, 1] = words[np.minimum(starts, len(words) - 1)]
    views[:, 2], views[:, 3] = starts >> _BUFFER_BITS, starts & (2**_BUFFER_BITS - 1)
    if len(small := (sizes <= len(_INLINE)).nonzero()[0]):
        inline = data.take(starts[small, None] + _INLINE, mode="clip")
        views[small, 1:] = (inline * (sizes[small, None] > _INLINE)).view(np.int32)
    parts = [views, *(data[start:] for start in range(0, len(data), 2**_BUFFER_BITS))]
    return pa.Array.from_buffers(pa.binary_view(), len(views), [None, *map(pa.py_buffer, parts)])


def take(array: pa.Array, rows: Ints) -> pa.Array:
    """Like `array.take`, which would copy lists of numbers one number at a time."""
    if pt.is_struct(array.type) and not array.null_count:
        fields = {name: take(child, rows) for name, child in arrays.split_struct(array).items()}
        return arrays.join_struct(fields, len(rows))
    if _is_plain_number_list(array):
        offsets = arrays.to_numpy(array.offsets)
        starts = offsets[rows].astype(np.int64, copy=False)
        lengths = offsets[rows + 1] - starts
        items = gather(arrays.to_numpy(array.values), starts, lengths)
        return arrays.join_list(array.type, lengths, arrays.from_numpy(items), None)
    return array.take(arrays.from_numpy(rows))


def _is_plain_number_list(array: pa.Array) -> bool:
    kind = array.type
    return (
        (pt.is_list(kind) or pt.is_large_list(kind))
        and (pt.is_integer(kind.value_type) or pt.is_floating(kind.value_type))
        and len(array) > 0
        and not (array.null_count or array.values.null_count)
    )
