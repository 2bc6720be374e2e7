"""Using memory again, since a new page costs more than decoding into it does."""

import functools
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from shardfmt.format.arrays import Array

_KEPT_BY_MALLOC = 32 * 2**20
_LARGE_PAGE = 2**21
_MOST_SPARE = 64 * 2**20

_spare = deque[mmap.mmap]()
"""What freed windows have left. It has no lock, for which the garbage collector could not wait."""


@functools.cache
def reuse_freed_memory() -> None:
    """Keep glibc from giving back the pages of each freed batch or table, to fault them in again.

    It keeps twice as much as the largest block that it has mapped and freed: see mallopt(3).
    """
    np.empty(_KEPT_BY_MALLOC // 2, np.uint8)


def window_array(count: int, dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. Once the array and all its views are freed, a later one gets its memory.

    `malloc` would reuse it too, but each thread would then keep several old windows.
    """
    size = count * dtype.itemsize
    if size < _LARGE_PAGE:
        return np.empty(count, dtype)
    memory = _reused(size) or _mapped(size)
    array = np.frombuffer(memory, dtype, count)
    weakref.finalize(array, _leave, memory).atexit = False
    return array


def _reused(size: int) -> mmap.mmap | None:
    """Spare memory of about this size. What is passed over is freed, so that no peak is raised."""
    with suppress(IndexError):
        while True:
            if size <= len(memory := _spare.popleft()) <= 2 * size:
                return memory
    return None


def _mapped(size: int) -> mmap.mmap:
    """New memory, with room for an array that is an eighth larger. Untouched pages cost nothing."""
    memory = mmap.mmap(-1, -(-(size + size // 8) // _LARGE_PAGE) * _LARGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has large pages, which speed up gathering.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _leave(memory: mmap.mmap) -> None:
    if sum(map(len, _spare.copy())) < _MOST_SPARE:
        with suppress(AttributeError, OSError):  # The system may take it back if it runs short.
            memory.madvise(mmap.MADV_FREE)
        _spare.append(memory)
