import os
import shutil
import subprocess
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest

from shardfmt.batch import kernel
from tests.batch import kernel_cases
from tests.support import ROOT, cli, python

needs_kernel = pytest.mark.skipif(kernel.compiled is None, reason="the kernel was not built")


@pytest.mark.parametrize("cells", [1, 2**20])
def test_each_kernel_writes_what_the_segments_say(each_kernel, cells, monkeypatch):
    monkeypatch.setattr(kernel, "_CELLS_AT_ONCE", cells)
    for seed in range(300):
        kernel_cases.check_whole(seed)


def test_each_kernel_refuses_damaged_offsets_and_lengths(each_kernel):
    for seed in range(700):
        kernel_cases.check_damaged(seed)


@pytest.mark.parametrize("lengths", [[3, 2, -2], [5, -5]])
def test_damaged_lengths_are_refused_even_if_they_add_up(each_kernel, lengths):
    with pytest.raises(IndexError):
        kernel.joined(np.arange(3), np.zeros(len(lengths), int), np.array(lengths))


@needs_kernel
@pytest.mark.parametrize(
    "origin",
    [
        np.zeros(4),
        np.zeros(4, ">i4"),
        np.zeros(8, int)[::2],
        np.zeros(17, "u1")[1:].view("u4"),
        "a",
    ],
    ids=["floats", "big-endian", "strided", "unaligned", "text"],
)
def test_the_compiled_kernel_takes_only_arrays_that_it_can_read(origin):
    with pytest.raises((TypeError, ValueError)):
        kernel.compiled.write_segments(np.empty(4, int), (origin,), np.array([[0, 0, 4]]), 0, None)


@needs_kernel
@pytest.mark.parametrize("table", [[0, 0, 4], [[0, 0]], [[[0, 0, 4]]]])
def test_the_compiled_kernel_takes_only_a_table_of_segments(table):
    with pytest.raises(TypeError):
        kernel.compiled.write_segments(np.empty(4, int), (1,), np.array(table), 0, None)


@needs_kernel
def test_the_compiled_best_fit_makes_the_same_moves():
    for seed in range(200):
        kernel_cases.check_best_fit(seed)


def sanitizer():
    found = shutil.which("gcc") and subprocess.getoutput("gcc -print-file-name=libasan.so")
    return found if found and Path(found).is_absolute() else None


@pytest.mark.skipif(not os.environ.get("CI") and not sanitizer(), reason="no AddressSanitizer")
def test_damage_makes_the_kernel_touch_nothing_outside_its_arrays(tmp_path):
    sources = [ROOT / "shardfmt/batch/_kernel.c", ROOT / "shardfmt/plan/_best_fit.c"]
    built = [tmp_path / f"{source.stem}.so" for source in sources]
    flags = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    headers = f"-I{sysconfig.get_paths()['include']}"
    for source, out in zip(sources, built, strict=True):
        subprocess.run(["gcc", *flags, *checks, headers, source, "-o", out], check=True)
    # Python's own allocator would hide small overruns, and its leaks are not ours.
    settings = {
        "LD_PRELOAD": sanitizer(),
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    result = python("-m", "tests.batch.kernel_cases", *built, cwd=ROOT, env=os.environ | settings)
    assert result.stdout == "All refused.\n"


@needs_kernel
def test_the_version_says_which_kernel_is_in_use():
    assert "(compiled kernel)" in cli("--version").stdout
    chosen = os.environ | {"SHARDFMT_KERNEL": "numpy"}
    assert "(NumPy kernel)" in cli("--version", env=chosen).stdout


@needs_kernel
def test_other_threads_run_while_the_kernel_writes_a_large_tensor():
    """The thread can see the tensor half written only if the kernel has released the GIL."""
    out, saw_part, is_over = np.zeros(2**24, np.int64), threading.Event(), threading.Event()

    def look():
        while not is_over.is_set():
            if out[0] > out[-1]:
                saw_part.set()

    thread = threading.Thread(target=look)
    thread.start()
    for value in range(1, 200):
        kernel.compiled.write_segments(out, (value,), np.array([[0, 0, len(out)]]), 0, None)
        if saw_part.is_set():
            break
    is_over.set()
    thread.join()
    assert saw_part.is_set()
