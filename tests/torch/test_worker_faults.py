"""Every wait ends: no fault of a worker or of shared memory hangs the loop or Python's exit."""

import faulthandler
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from tests.support import loader, write

pytestmark = pytest.mark.usefixtures("no_leaked_threads")

EPOCH = [[n, n + 1] for n in range(0, 24, 2)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), ({"n": n} for n in range(24)))


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    """torch looks at its workers every 5 seconds. A hang ends the test run with a traceback."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    monkeypatch.setattr(_MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.2,))
    earlier = set(multiprocessing.active_children())
    faulthandler.dump_traceback_later(900, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    assert set(multiprocessing.active_children()) <= earlier


def number(row):
    return row["n"]


def two_workers(data, transform=number, collate_fn=list, **options):
    settings = {"transform": transform, "collate_fn": collate_fn, "torch_options": options}
    return loader(data, batch_size=2, num_workers=2, **settings)


def kill(process):
    """torch reports the death of a worker in the main thread, wherever that is."""
    with suppress(RuntimeError):
        process.kill()
        process.join()
        time.sleep(0.05)


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("holds_lock", [False, True])
def test_the_pass_after_a_persistent_worker_was_killed_works(data, steps, holds_lock):
    batches = two_workers(data, persistent_workers=True)
    assert list(islice(batches, steps)) == EPOCH[:steps]
    messages = batches._persistent_pool._messages
    if holds_lock:  # As if the worker had died inside them.
        messages._workers_done_event._cond.acquire()
        messages._worker_result_queue._wlock.acquire()
    kill(messages._workers[1])
    assert list(batches) == list(batches) == EPOCH


def once_at_row_9(marker, fault, row):
    if row["n"] == 9 and not marker.exists():
        marker.touch()
        fault()
    return row["n"]


def ignore_sigterm_and_sleep():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3600)


FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exits": sys.exit,
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stuck": ignore_sigterm_and_sleep,
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_worker_that_is_lost_in_mid_pass_raises_and_loses_no_batch(
    data, tmp_path, fault, persistent
):
    transform = partial(once_at_row_9, tmp_path / "marker", FAULTS[fault])
    timeout = 1 if fault in ("stopped", "stuck") else 0
    seen, errors, current = [], [], None
    batches = two_workers(data, transform, persistent_workers=persistent, timeout=timeout)
    while len(seen) < len(EPOCH):
        try:
            current = current or iter(batches)
            seen.extend(current)
        except RuntimeError as error:
            errors.append(str(error))
            assert "DataLoader" in errors[-1] and len(errors) < 20
    assert errors and seen == EPOCH
    current.close()


@pytest.fixture
def pinned(monkeypatch):
    """torch's own pinning thread, with a stand-in for the GPU that notes what was pinned."""
    tensors = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: tensors.append(self) or self)
    return tensors


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_also_after_a_fault(data, tmp_path, pinned, workers):
    fault = FAULTS["killed"] if workers else partial(next, iter(()))
    transform = partial(once_at_row_9, tmp_path / "marker", fault)
    options = {"num_workers": workers, "torch_options": {"pin_memory": True}}
    batches, seen, current = loader(data, batch_size=2, transform=transform, **options), [], None
    for _ in range(3):  # torch may report one death twice.
        with suppress(RuntimeError):
            current = current or iter(batches)
            seen.extend(current)
    assert [batch.tolist() for batch in seen] == EPOCH and (tmp_path / "marker").exists()
    assert {id(batch) for batch in seen} <= set(map(id, pinned))


def test_a_batch_that_cannot_be_pickled_raises(data):
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(two_workers(data, collate_fn=lambda rows: (row for row in rows)))


@pytest.mark.parametrize("hook", ["transform", "worker_init_fn"])
def test_an_error_that_cannot_be_pickled_arrives_as_text(data, hook):
    class Local(Exception):
        pass

    def fail(_):
        raise Local("its message")

    with pytest.raises(RuntimeError, match="Local: its message"):
        list(two_workers(data, **{hook: fail}))


@pytest.mark.skipif(not shutil.which("unshare"), reason="Needs Linux's mount namespaces.")
def test_a_small_or_full_dev_shm_works_or_names_the_fix_and_python_exits(data):
    mounted = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount -t tmpfs -o size=16m x /dev/shm; exec "$@"',
    ]
    if subprocess.run([*mounted, "sh", "true"], capture_output=True).returncode:
        pytest.skip("Mounting a private /dev/shm is not permitted.")
    job = [
        sys.executable,
        Path(__file__).with_name("small_shm_job.py"),
        data._reader.store.location,
    ]
    result = subprocess.run([*mounted, "sh", *job], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
