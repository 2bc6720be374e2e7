"""Copying many stretches of an array in one call, where the kernel was not built."""

import numpy as np
import pyarrow as pa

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
