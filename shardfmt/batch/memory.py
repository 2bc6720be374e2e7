"""Memory for a window's tokens."""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from shardfmt.format.arrays import Array

_WORTH_MAPPING = 2**21
_MOST_KEPT = 2**26

_spare: deque[mmap.mmap] = deque(maxlen=1)
"""The memory of the window that was let go last. New pages would each have to be zeroed first."""


def window_array(count: int, dtype: np.dtype[Any]) -> Array:
    """An uninitialised array. It is not from `malloc`, which would keep many old windows."""
    size = count * dtype.itemsize
    if size < _WORTH_MAPPING:
        return np.empty(count, dtype)
    memory = _spare_memory(size) or _new_memory(size + size // 4)  # The next may be a bit larger.
    array = np.frombuffer(memory, dtype, count)
    if len(memory) <= _MOST_KEPT:
        weakref.finalize(array, _spare.append, memory)
    return array


def _spare_memory(size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        if size <= len(memory := _spare.pop()) <= 2 * size:
            return memory
    return None


def _new_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has large pages, which speed up gathering.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
