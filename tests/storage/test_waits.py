"""No fault of a store leaves a thread behind, or holds up an error or the interpreter's exit."""

import threading
import time
import weakref

import pytest

import shardfmt
from shardfmt import StorageError
from shardfmt.errors import UnreachableError
from shardfmt.storage import activity, retry
from shardfmt.storage.activity import Activity, Cancelled
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.background import Background
from shardfmt.storage.faults import Transient
from shardfmt.storage.local import LocalStore
from shardfmt.write.leases import TaskLeases
from tests.conftest import threads_that_stay
from tests.support import contents, python, write

HOLD_SAMPLES = """
held = iter(shardfmt.open(sys.argv[1], cache=False))
next(held)
"""
HOLD_BATCHES = """
import time, shardfmt.batch.route
shardfmt.batch.route._GROUP_BYTES = 1
dataset = shardfmt.StreamingDataset(sys.argv[1], batch_size=2, shuffle=False, window_size=40_000)
held = iter(shardfmt.StreamingDataLoader(dataset))
next(held)
while not held._stats["retries"]:  # The requests for later windows follow the first batch.
    time.sleep(0.05)
    next(held)
"""
HOLD_A_WRITER = """
import shardfmt.write.shards
shardfmt.write.shards._CHUNK_SIZE = 1

def writing():
    with shardfmt.Writer(sys.argv[1] + "-new", shard_size=1) as writer:
        yield writer.write_batch({"n": [1]})

suspended = writing()
next(suspended)
"""


@pytest.mark.parametrize(
    ("fault", "script"),
    [((503, "SlowDown"), HOLD_BATCHES), ("silence", HOLD_SAMPLES + HOLD_A_WRITER)],
    ids=["batches", "samples and a writer"],
)
def test_python_exits_while_the_store_is_down(s3, local, remote, monkeypatch, fault, script):
    """Without a limit to the retries, a process that waited for them would never exit."""
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "inf")
    later = [shard.file for shard in shardfmt.open(local)._reader.manifest.shards[12:]]
    s3.proxy.fail(fault, lambda r: r.path.endswith(tuple(later)) or r.method == "PUT")
    result = python("-c", "import sys, shardfmt" + script, remote)
    assert "Traceback" not in result.stderr and any(r.fault for r in s3.proxy.requests)


def keep_retrying(item=None):
    def attempt():
        raise Transient("it is down")

    retry.retry(attempt, Transient, lambda: float("inf"), "a store")


def test_results_that_nobody_takes_hold_no_threads():
    held = map_ahead(abs, range(100), is_remote=True)
    assert next(held) == 0 and threads_that_stay() == []
    assert list(held) == list(range(1, 100))


def test_cancelling_reaches_the_retries_of_a_nested_map():
    started = threading.Event()

    def inner(item):
        started.set()
        keep_retrying()

    def outer(item):
        return item and list(map_ahead(inner, range(3), is_remote=True))

    results = map_ahead(outer, [0, 1], is_remote=True)
    next(results)
    started.wait()
    results.close()
    assert threads_that_stay() == []


def test_a_nested_map_counts_for_its_consumer_and_can_be_closed_alone():
    def read():
        results = map_ahead(lambda n: n or activity.current().count(requests=1), [0, 1], True)
        next(results)
        results.close()

    consumer = Activity()
    consumer.run(read)
    assert consumer.run(consumer.take_counts) == {"requests": 1}


def test_cancelling_drops_queued_calls_and_no_result_is_kept():
    work, gate = Activity(), threading.Event()
    thread = Background("test", work)
    result = weakref.ref(thread.submit(threading.Event).result())
    calls = [thread.submit(gate.wait), thread.submit(keep_retrying), thread.submit(int)]
    work.cancel()
    gate.set()
    assert [type(call.exception()) for call in calls[1:]] == [Cancelled] * 2
    assert result() is None


@pytest.fixture
def brief(monkeypatch):
    for module in ("storage.deadline", "write.members"):
        monkeypatch.setattr(f"shardfmt.{module}.BRIEF_SECONDS", 0.1)


def test_ctrl_c_in_a_writer_does_not_wait_for_a_store_that_is_down(tmp_path, brief, monkeypatch):
    write(tmp_path, [{"n": 0}])
    with pytest.raises(KeyboardInterrupt), shardfmt.Writer(tmp_path, append=True):
        monkeypatch.setattr(LocalStore, "entries", keep_retrying)
        raise KeyboardInterrupt


def test_leaving_a_conversion_does_not_wait_for_a_store_that_is_down(tmp_path, brief, monkeypatch):
    monkeypatch.setattr("shardfmt.write.members.LEASE_SECONDS", 0.06)
    is_beating = threading.Event()

    def down(*arguments):
        is_beating.set()
        keep_retrying()

    leases = TaskLeases(LocalStore(str(tmp_path)), "0" * 16, [])
    with pytest.raises(StorageError), leases.joined():
        for method in ("put", "delete"):
            monkeypatch.setattr(LocalStore, method, down)
        is_beating.wait()
        raise StorageError("It is down.")


def test_gc_stops_deleting_before_writers_stop_waiting_for_it(tmp_path, monkeypatch):
    for n in (1, 2):
        write(tmp_path, [{"n": n}], version=n)
    delete, shards = LocalStore.delete, contents(tmp_path / "shards")
    monkeypatch.setattr("shardfmt.write.gc.SWEEP_SECONDS", 0.4)
    monkeypatch.setattr(
        LocalStore,
        "delete",
        lambda s, name: delete(s, name) if "/sweeps/" in name else keep_retrying(),
    )
    with pytest.raises(UnreachableError, match="Run gc again"):
        shardfmt.gc(tmp_path, keep=1)
    assert contents(tmp_path / "shards") == shards


def test_a_sweep_from_a_clock_that_is_far_ahead_does_not_block_writers(tmp_path, monkeypatch):
    digest = write(tmp_path, [{"n": 1}])._reader.manifest.shards[0].name
    sweep = f'{{"until": {time.time() + 10**6}, "digests": ["{digest}"]}}'
    LocalStore(str(tmp_path)).put(f"pending/sweeps/{'0' * 16}.json", sweep.encode())
    monkeypatch.setattr("shardfmt.write.target.SWEEP_SECONDS", 0.1)
    assert len(write(tmp_path, [{"n": 1}], append=True)) == 2
