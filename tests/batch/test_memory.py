import numpy as np

from shardfmt.batch.memory import window_array


def test_a_windows_memory_is_used_again_only_once_nothing_points_into_it():
    size, kind = 3 * 2**20, np.dtype(np.uint8)
    first = window_array(size, kind)
    first[:] = 1
    address, part = first.ctypes.data, first[5:].view(np.int8)[:3]
    del first
    second = window_array(size, kind)
    second[:] = 2
    assert part.tolist() == [1, 1, 1]
    del part
    third = window_array(size + 1000, kind)
    assert (third.ctypes.data, third[5]) == (address, 1)
