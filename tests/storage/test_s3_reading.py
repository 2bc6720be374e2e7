import json
import threading
import time
from itertools import islice

import numpy as np
import pytest

import shardfmt
from shardfmt import DamageError, StorageError
from tests.storage.proxy import MIXED
from tests.storage.support import cached_files, epoch, packed
from tests.support import cli, contents, plain, write


def is_data(request):
    return request.is_data


@pytest.mark.parametrize(("workers", "method"), [(0, None), (3, "fork"), (2, "spawn")])
def test_batches_equal_those_from_disk_with_a_fifth_of_requests_failing(
    s3, local, remote, workers, method
):
    s3.proxy.fail_a_fifth()
    assert plain(shardfmt.open(remote, cache=False)[::97]) == plain(shardfmt.open(local)[::97])
    options = {"multiprocessing_context": method, "persistent_workers": workers > 0}
    ours = packed(remote, cache=False, num_workers=workers, torch_options=options)
    reference = packed(local)
    for _ in range(2):
        assert plain(list(ours)) == plain(list(reference))
    assert len({request.fault for request in s3.proxy.requests}) > 4
    assert ours.stats()["retries"] > 5


def test_forked_workers_do_not_read_their_parents_replies(s3, local, remote, monkeypatch):
    monkeypatch.delenv("SHARDFMT_RETRY_SECONDS")  # A busy machine must not cause a retry.
    busy, stop, expected = shardfmt.open(remote, cache=False), threading.Event(), epoch(local)
    thread = threading.Thread(target=lambda: [list(busy) for _ in iter(stop.is_set, True)])
    thread.start()
    try:
        ours = packed(remote, cache=False, num_workers=4)
        assert plain(list(ours)) == expected
    finally:
        stop.set()
        thread.join()
    assert ours.stats()["retries"] == 0


@pytest.mark.parametrize("fault", [*MIXED, "stall", "trickle", (429, "TooManyRequests")], ids=str)
def test_a_fault_is_retried_once_and_named_when_it_lasts(s3, local, remote, monkeypatch, fault):
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "8")
    s3.proxy.fail(fault, is_data, times=1)
    ours = packed(remote, cache=False)
    assert plain(list(ours)) == epoch(local)
    assert ours.stats()["retries"] >= 1

    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "1")
    name = sorted(contents(local))[-5]
    s3.proxy.fail(fault, lambda request: name in request.path)
    with pytest.raises(DamageError if fault == "flip" else StorageError, match=f"{remote}/{name}"):
        list(ours)


def test_a_lasting_fault_in_a_worker_reaches_the_consumer(s3, remote, impatient):
    s3.proxy.fail((503, "SlowDown"), is_data)
    with pytest.raises(StorageError, match=r"shards/\w+\.arrows\.zst: the server answered 503"):
        epoch(remote, num_workers=2)


def test_pauses_grow_and_are_jittered_and_end_before_nccl_gives_up(s3, remote, monkeypatch):
    data, pauses, now = shardfmt.open(remote), [], [0.0]

    def pause(activity, seconds):
        pauses.append(seconds)
        now[0] += seconds

    monkeypatch.delenv("SHARDFMT_RETRY_SECONDS")
    monkeypatch.setattr("shardfmt.storage.activity.Activity.pause", pause)
    monkeypatch.setattr(
        "shardfmt.storage.retry.time", type("Clock", (), {"monotonic": lambda: now[0]})
    )
    s3.proxy.fail((500, "InternalError"))
    with pytest.raises(StorageError, match="answered 500"):
        data._reader.blocks(0)  # A single request, as threads would share the clock.
    pauses = [seconds for seconds in pauses if seconds]
    assert sum(pauses) == pytest.approx(300)
    assert pauses[0] < 0.1 < 2 < min(pauses[10:-1]) and len(set(pauses)) == len(pauses)


def test_abandoning_a_pass_stops_its_retries(s3, remote, monkeypatch):
    monkeypatch.delenv("SHARDFMT_RETRY_SECONDS")
    monkeypatch.setattr("shardfmt.batch.route._GROUP_BYTES", 1)
    ours = packed(remote, shuffle=False)
    last = ours.dataset._pipeline.readers[0].manifest.shards[12].name
    s3.proxy.fail((503, "SlowDown"), lambda request: last in request.path)
    assert len(list(islice(ours, 1))) == 1


def test_a_missing_shard_fails_at_once(s3, local, remote):
    name = sorted(contents(local))[-5]
    s3.client.delete_object(Bucket=s3.name, Key=f"data/{name}")
    with pytest.raises(DamageError, match=f"{name} is missing"):
        epoch(remote)
    assert sum(name in request.path for request in s3.proxy.requests) == 1


def test_several_requests_are_in_flight_and_ahead_of_the_consumer(s3, remote, monkeypatch):
    together = threading.Barrier(4, timeout=10)

    def hold_the_first_four(request):
        if request.is_data and len(s3.proxy.data_requests()) <= 4:
            together.wait()

    s3.proxy.choose = hold_the_first_four
    monkeypatch.setattr("shardfmt.batch.route._GROUP_BYTES", 1)
    batches = iter(packed(remote))
    next(batches)
    deadline = time.monotonic() + 20
    while len(s3.proxy.data_requests()) < 20 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not together.broken and len(s3.proxy.data_requests()) >= 20


def test_the_next_epochs_start_is_fetched_before_this_one_ends(s3, remote, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.batch.prefetch._SPECULATION", 4)
    place = {"rank": 1, "world_size": 4}
    following = packed(remote, cache=False, **place)
    following.set_epoch(1)
    list(following)
    needed = {request.path for request in s3.proxy.data_requests()}
    s3.proxy.requests.clear()

    ours = packed(remote, **place)
    batches = iter(ours)
    list(islice(batches, len(ours)))
    deadline = time.monotonic() + 20
    while needed - {r.path for r in s3.proxy.data_requests()} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert needed <= {request.path for request in s3.proxy.data_requests()}


def noise(random, size):
    """Integers stay in their blocks, however many they are."""
    return random.integers(0, 256, size, np.uint8)


def test_the_first_batch_and_one_sample_need_only_parts_of_a_shard(s3, tmp_path):
    random = np.random.default_rng(0)
    write(tmp_path / "big", ({"v": noise(random, 20_000)} for _ in range(1500)))
    url = s3.upload(tmp_path / "big", "big")
    data = shardfmt.open(url)
    assert plain(data[700]) == plain(shardfmt.open(tmp_path / "big")[700])
    assert sum(request.reply_size for request in s3.proxy.requests) < 300_000

    s3.proxy.fail(
        "silence", lambda r: r.is_data and int(r.headers["Range"][6:].split("-")[0]) > 10**7
    )
    assert len(next(iter(packed(url, layout=None, shuffle=False, window_size="32MiB")))["v"]) == 8


def visited(s3, folder, sizes):
    """Shards of several runs, on disk and on S3, where the first shard has been read from."""
    random = np.random.default_rng(0)
    write(folder, ({"v": noise(random, size)} for size in sizes), shard_size="5MiB")
    url = s3.upload(folder, "big")
    here, there = shardfmt.open(folder), shardfmt.open(url)
    assert plain(there[0]) == plain(here[0])
    s3.proxy.requests.clear()
    return here, there


def test_a_sample_in_another_shard_takes_one_round_trip_and_then_none(s3, tmp_path):
    here, there = visited(s3, tmp_path / "big", [2000] * 10_000)
    together = threading.Barrier(2, timeout=10)
    s3.proxy.choose = lambda request: together.wait() and None
    indices = [3000, 7000, 9999]
    assert plain([there[index] for index in indices]) == plain(here.take(indices))
    assert not together.broken and len(s3.proxy.requests) == 6
    assert max(request.reply_size for request in s3.proxy.requests) < 900_000

    s3.proxy.choose = lambda request: None
    again = shardfmt.open(s3.url("big"))
    assert plain([again[index] for index in indices]) == plain(here.take(indices))
    assert len(s3.proxy.data_requests()) == 3


def test_a_block_that_is_not_where_it_was_guessed_is_fetched(s3, tmp_path):
    here, there = visited(s3, tmp_path / "big", ([10] * 1000 + [100_000] * 10) * 12)
    assert plain(there[10_090]) == plain(here[10_090])
    assert len(s3.proxy.data_requests()) == 2


def test_a_guessed_block_is_checked(s3, tmp_path):
    here, there = visited(s3, tmp_path / "big", [2000] * 5000)

    def is_long(request):
        start, last = map(int, request.headers["Range"][6:].split("-"))
        return last - start > 500_000

    s3.proxy.fail("flip", is_long)
    assert plain(there[3100]) == plain(here[3100])  # Mid-run, where the bit is flipped.
    assert [request.fault for request in s3.proxy.data_requests()].count(None) == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_reports_what_reading_cost(s3, local, remote, monkeypatch, workers):
    monkeypatch.delenv("SHARDFMT_RETRY_SECONDS")  # A busy machine must not cause a retry.
    s3.proxy.fail((503, "SlowDown"), is_data, times=2)
    ours = packed(remote, num_workers=workers)
    opened = len(s3.proxy.requests)
    list(ours)
    shards = [len(data) for name, data in contents(local).items() if name.startswith("shards")]
    cold = ours.stats()
    served = sum(r.reply_size for r in s3.proxy.requests[opened:] if not r.fault)
    assert (cold["bytes_fetched"], cold["retries"]) == (served, 2)
    assert cold["requests"] == len(s3.proxy.requests) - opened >= len(shards) + 2
    assert cold["wait_seconds"] > 0

    s3.proxy.requests.clear()
    list(ours)
    assert s3.proxy.requests == []
    assert ours.stats()["cache_hits"] - cold["cache_hits"] >= len(shards)


@pytest.mark.parametrize("path", ["a b/c#d", "what?x=1", "100%20", "plus+é&*[1]"])
def test_odd_keys_are_taken_literally(s3, tmp_path, path):
    s3.put(f"{path}/{path}.jsonl", b'{"n": 1}\n')
    for number, source in enumerate([f"{path}/{path}.jsonl", path]):
        assert shardfmt.convert(s3.url(source), s3.url(f"{number}{path}/"))[0]["n"] == 1
        assert "versions/000001.json" in s3.contents(f"{number}{path}")


def test_commands_take_s3_urls(s3, local, remote, tmp_path, impatient):
    for command in (["inspect", "--json"], ["cat"], ["plan", "--world-size=2", "--batch-size=2"]):
        assert cli(*command, remote).stdout == cli(*command, local).stdout
    assert cached_files(tmp_path / "cache")
    assert json.loads(cli("cache", "--json").stdout)["files"] == len(
        cached_files(tmp_path / "cache")
    )

    s3.proxy.fail(
        "flip", lambda request: request.is_data and request.headers["Range"] != "bytes=0-0", times=1
    )
    assert "is intact" in cli("verify", remote).stdout
    for name in (sorted(contents(local))[0], sorted(contents(local))[-5]):  # Both are in the cache.
        s3.put(f"data/{name}", contents(local)[name][:-1] + b"!")
        assert f"{remote}/{name} is damaged" in cli("verify", remote, check=False).stderr
