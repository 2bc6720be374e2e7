"""A window's memory is used again, but never while something still looks at it."""

import os
import weakref
from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pytest

from shardfmt import Pack
from shardfmt.batch import route, token_reader
from shardfmt.read import memory
from shardfmt.storage.background import Background
from tests.support import loader, write

SIZE = 2**22
BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def nothing_spare():
    memory._spare.clear()
    yield
    memory._spare.clear()


def test_a_freed_window_gives_its_memory_to_the_next():
    first = memory.window_array(SIZE, BYTE)
    mapping = first.base.obj
    del first
    assert memory.window_array(SIZE + 100, BYTE).base.obj is mapping


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array[5:][:10],
        lambda array: array.view(np.int8)[:10],
        lambda array: memoryview(array)[:10],
        lambda array: memoryview(pa.py_buffer(array[:10])),
    ],
)
def test_any_view_keeps_a_windows_memory(view):
    first = memory.window_array(SIZE, BYTE)
    first[:] = 1
    kept = view(first)
    del first
    memory.window_array(SIZE, BYTE)[:] = 2
    assert list(kept) == [1] * 10


def test_spare_memory_is_bounded_and_goes_when_it_does_not_fit():
    windows = [memory.window_array(SIZE, BYTE) for _ in range(50)]
    del windows
    assert 0 < sum(map(len, memory._spare)) < memory._MOST_SPARE + 2 * SIZE
    larger = memory.window_array(4 * SIZE, BYTE)
    assert len(larger) == 4 * SIZE
    assert not memory._spare


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_write_into_its_parents_window():
    window = memory.window_array(SIZE, BYTE)
    window[:] = 1
    if not (child := os.fork()):
        window[:] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (window == 1).all()


def test_a_window_is_freed_before_the_one_after_the_next_is_decoded(tmp_path, monkeypatch):
    windows, held = [], []

    def noted(count, dtype):
        windows.append(weakref.ref(array := np.empty(count, dtype)))
        held.append(sum(each() is not None for each in windows))
        return array

    def at_once(self, function):
        (done := Future()).set_result(function())
        return done

    monkeypatch.setattr(token_reader, "window_array", noted)
    monkeypatch.setattr(route, "_GROUP_BYTES", 2**15)
    monkeypatch.setattr(Background, "submit", at_once)  # The worst case: decoding takes no time.
    data = write(tmp_path, ({"input_ids": np.arange(300 + n % 90)} for n in range(6000)))
    options = {"batch_size": 7, "layout": Pack(512), "shuffle": True, "window_size": "1MiB"}
    assert sum(1 for _ in loader(data, **options)) > 800
    assert len(held) > 3 and max(held) == 2
