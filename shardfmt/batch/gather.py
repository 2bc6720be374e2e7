"""Copying many stretches of some arrays in one call, where the kernel was not built."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardfmt.format.arrays import Array, Ints

# An Arrow view is a size, and then either up to 12 bytes, or the first 4, a buffer and an offset.
_INLINE = np.arange(12)
_BUFFER_BITS = 30  # Offsets have 31 bits, so larger arrays are given as overlapping buffers.


def gather(arrays: Sequence[Array], numbers: Ints, starts: Ints, lengths: Ints) -> Array:
    """`arrays[number][start : start + length]` for each stretch, end to end, in new memory.

    The arrays must have one type. The stretches are described as Arrow's views of strings, which
    its cast then joins. That is several times as fast as joining slices, or as indexing in NumPy.
    """
    sizes = np.array([len(each) for each in arrays])[numbers]
    if ((starts < 0) | (lengths < 0) | (starts > sizes - lengths)).any():
        raise IndexError("A stretch lies outside its array.")  # Arrow would not check.
    if not lengths.any():
        return np.zeros(0, arrays[0].dtype)
    joined = _views(arrays, numbers, starts, lengths).cast(pa.large_binary()).buffers()[2]
    return np.frombuffer(joined, arrays[0].dtype, int(lengths.sum()))


def _views(arrays: Sequence[Array], numbers: Ints, starts: Ints, lengths: Ints) -> pa.Array:
    starts, sizes = starts * arrays[0].itemsize, lengths * arrays[0].itemsize
    views = np.zeros((len(starts), 4), np.int32)
    views[:, 0] = sizes
    views[:, 2], views[:, 3] = starts >> _BUFFER_BITS, starts & (2**_BUFFER_BITS - 1)
    buffers: list[Array] = []
    for number, array in enumerate(arrays):
        data, here = array.view(np.uint8), numbers == number
        if len(long := np.flatnonzero(here & (sizes > len(_INLINE)))):
            words = np.ndarray(len(data) - 3, np.int32, data.data, strides=(1,))  # At every byte.
            views[long, 1] = words[starts[long]]
            views[long, 2] += len(buffers)
            buffers += [data[start:] for start in range(0, len(data), 2**_BUFFER_BITS)]
        if len(short := np.flatnonzero(here & (sizes <= len(_INLINE)) & (sizes > 0))):
            inline = data.take(starts[short, None] + _INLINE, mode="clip")
            views[short, 1:] = (inline * (sizes[short, None] > _INLINE)).view(np.int32)
    views[sizes == 0] = 0
    parts = [None, *map(pa.py_buffer, [views, *buffers])]
    return pa.Array.from_buffers(pa.binary_view(), len(views), parts)
