"""Packed token batches from S3: speed, time to the first batch, traffic and the cache's size.

The files are tokenised once, and their samples are repeated, each copy in a new order, until
shardfmt's dataset takes --size on disk. MDS and LitData store the same samples' tokens, with zstd
and their default shard sizes.

All read from MinIO, through a TLS proxy that adds 30 ms to each request and counts requests and
reply bytes. Bandwidth is not limited, and handshakes are not delayed. Both servers share the
machine's cores with the reader. `minio` and `openssl` must be on the PATH.

1. The first batch is timed by the wall clock, from before the dataset object is built but after
   the libraries' imports and boto3's, without loader workers.
2. Cold epochs are timed from the same point, in pairs with one from local files in the page cache.
   The paced consumer sleeps a fixed time a batch, like a GPU step, so it never makes up for a wait.
   An idle process's overshoot is taken off that time, the same on both sides; any further delay in
   waking counts against the loader.
3. Eight ranks, each with two workers and its own cache, run in turn. They must give equally many
   batches, which together match the samples' checksum.
4. One process fills a cache with its epoch, and another reads the next epoch with that cache.
5. A cache that is limited to a tenth of the dataset is measured every few milliseconds of an
   unthrottled epoch, with its folders and its own records.

Every trial has a new process, and every epoch's tokens are counted.
"""

import math
import os
import time
from contextlib import suppress
from statistics import median
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from benchmarks.contenders import LITDATA_ZSTD, MDS_ZSTD, OURS, Contender
from benchmarks.harness import BenchmarkError, endpoint, internals, note, trials
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.data import Data
from benchmarks.harness.endpoint import Endpoint
from benchmarks.harness.report import Ratio, Result, spread
from benchmarks.harness.sessions import sampled
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task
from benchmarks.harness.verify import Tally, real_tokens, tally_packed

CONTENDERS = (OURS, MDS_ZSTD, LITDATA_ZSTD)
REPEATS = 1
_TOKENS_A_SECOND, _RANKS, _WORKERS = 20e6, 8, 2
_LEAST_SPEED, _MOST_FIRST_BATCH, _MOST_FETCHED, _LEAST_REQUEST_KIB = 0.9, 0.5, 1.3, 256
_MARGIN = 1.005  # Copies differ a little in size.
_EPOCH_COLUMNS = {
    "seconds": ("Seconds", 1),
    "speed": ("M tokens a second", 1e6),
    "waiting": ("Waiting, s", 1),
    "cpu": ("CPU s", 1),
    "proxy_cpu": ("The proxy's CPU s", 1),
}
_FIRST_BATCH_COLUMNS = {
    "seconds": ("Seconds", 1),
    "requests": ("Requests by then", 1),
    "bytes": ("MB fetched", 1e6),
    "stored": ("MB stored", 1e6),
}


def prepare(bench: Bench) -> None:
    endpoint.store(bench, _data(bench), CONTENDERS)


def measure(bench: Bench) -> Result:
    data, result = _data(bench), Result("Streaming from S3")
    tokens = bench.tally(data).tokens
    result.text.append(f"{data.samples:,} samples and {tokens:,} tokens, in {data.copies} copies.")
    with endpoint.serving(bench, data, CONTENDERS) as store:
        for step in (_first_batches, _cold_epochs, _ranks, _caches):
            step(bench, store, result)
    return result


def _data(bench: Bench) -> Data:
    size, one = bench.scaled(internals.byte_size("--size", bench.options.size)), bench.tokens("all")
    bench.write(one, [OURS])
    return bench.tokens("all", math.ceil(_MARGIN * size / bench.stored_bytes(one, OURS)))


def _first_batches(bench: Bench, store: Endpoint, result: Result) -> None:
    def first_batch(each: Contender, seed: int) -> dict[str, float]:
        note(f"The first batch from S3: {each}")
        figures = store.call(each, trials.first_batch, store.task(each, seed=seed))
        return figures | {"stored": bench.stored_bytes(store.data, each)}

    found = in_turn(CONTENDERS, bench.options.trials, first_batch)
    for peer in (MDS_ZSTD, LITDATA_ZSTD):
        seconds = found[OURS]["seconds"], found[peer]["seconds"]
        result.at_most(Ratio.of("Time to the first batch", peer, *seconds, _MOST_FIRST_BATCH))
    result.tabulate("The first batch.", found, _FIRST_BATCH_COLUMNS)


def _cold_epochs(bench: Bench, store: Endpoint, result: Result) -> None:
    pause, local = _calibrated_pause(), str(bench.folder(store.data, OURS))
    places = {"local disk": {"location": local}, "S3": {}}
    size, pauses = bench.stored_bytes(store.data, OURS), {"Unthrottled": 0, "Paced": pause}

    def epoch(case: tuple[str, str], seed: int) -> dict[str, float]:
        consumer, place = case
        note(f"{consumer} epoch from {place}")
        task = store.task(OURS, seed=seed, **places[place])
        return _whole_epoch(bench, store, task, limit=2 * size, pause=pauses[consumer])

    bench.cache_pages(store.data, OURS)
    found = in_turn([(c, place) for c in pauses for place in places], bench.repeats, epoch)
    work = f"A cold epoch from S3 at {_TOKENS_A_SECOND / 1e6:g}M tokens a second"
    speeds = found["Paced", "S3"]["speed"], found["Paced", "local disk"]["speed"]
    result.at_least(Ratio.of(work, "local disk", *speeds, _LEAST_SPEED))
    caption = f"Cold epochs. The paced consumer asks to sleep {pause * 1e3:.2f} ms a batch."
    result.tabulate(caption, {", from ".join(c): each for c, each in found.items()}, _EPOCH_COLUMNS)


def _ranks(bench: Bench, store: Endpoint, result: Result) -> None:
    note(f"{_RANKS} ranks from S3")
    size = bench.stored_bytes(store.data, OURS)
    tasks = [store.task(OURS, rank=n, ranks=_RANKS, workers=_WORKERS) for n in range(_RANKS)]
    ranks = [store.call(OURS, verified_epoch, task, limit=2 * size) for task in tasks]
    if len(set(counts := [rank["batches"] for rank in ranks])) > 1:
        raise BenchmarkError(f"The ranks gave unequal numbers of batches: {counts}.")
    found, expected = sum((rank["tally"] for rank in ranks), Tally()), bench.tally(store.data)
    if found != expected:
        raise BenchmarkError(f"The ranks gave {found}, but the dataset has {expected}.")
    fetched, requests, data_bytes, data_requests = (
        sum(rank[name] for rank in ranks)
        for name in ("bytes", "requests", "data_bytes", "data_requests")
    )
    result.judge(
        f"Bytes that {_RANKS} ranks of {_WORKERS} workers fetch, over the dataset's",
        f"{fetched / size:.2f}x, with {spread([fetched - data_bytes], 1e6)} MB of metadata",
        f"at most {_MOST_FETCHED}x",
        fetched <= _MOST_FETCHED * size,
    )
    kib = fetched / requests / 1024
    shown = f"{kib:,.0f} KiB; {requests:,} requests, {requests - data_requests:,} for metadata"
    target = f"at least {_LEAST_REQUEST_KIB} KiB"
    result.judge("Their mean request", shown, target, kib >= _LEAST_REQUEST_KIB)


def _caches(bench: Bench, store: Endpoint, result: Result) -> None:
    note("Two epochs with one cache, and one with a small cache")
    size = bench.stored_bytes(store.data, OURS)
    with TemporaryDirectory(dir=bench.home) as cache:
        task = store.task(OURS, cache=cache)
        cold, warm = (_whole_epoch(bench, store, task, limit=2 * size, number=n) for n in (0, 1))
    again, first = warm["data_requests"], cold["data_requests"]
    shown = f"{again:,}, and {warm['requests'] - again:,} for metadata; {first:,} in the first"
    result.judge("Data requests in a second epoch", shown, "0", again == 0)
    with TemporaryDirectory(dir=bench.home) as cache:
        task, limit = store.task(OURS, cache=cache), size // 10
        _, sizes = sampled(
            lambda: _whole_epoch(bench, store, task, limit=limit), lambda: _usage(cache), 0.005
        )
    work, peak = "The peak size of a cache limited to a tenth", max(sizes)
    shown = f"{peak:,} bytes, in {len(sizes):,} looks"
    result.judge(work, shown, f"at most {limit:,}", peak <= limit)


def _whole_epoch(bench: Bench, store: Endpoint, task: Task, **options: Any) -> dict[str, float]:
    figures = store.call(OURS, timed_epoch, task, **options)
    if figures["tokens"] != (expected := bench.tally(store.data).tokens):
        raise BenchmarkError(f"An epoch gave {figures['tokens']:,} tokens, not {expected:,}.")
    return figures | {"speed": expected / figures["seconds"]}


def _calibrated_pause() -> float:
    """What to ask of `time.sleep` for it to last one step of the consumer, in an idle process."""
    step, overshoots = BATCH_SIZE * SEQ_LEN / _TOKENS_A_SECOND, []
    for _ in range(1000):
        began = time.perf_counter()
        time.sleep(step)
        overshoots.append(time.perf_counter() - began - step)
    if (overshoot := median(overshoots)) >= step:
        raise BenchmarkError(f"This machine cannot sleep for as little as {step:.4f} s.")
    return step - overshoot


def _usage(folder: str) -> int:
    """A folder's size as `du` counts it."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                total += 512 * os.lstat(os.path.join(parent, name)).st_blocks
    return total


def timed_epoch(
    library: ModuleType, task: Task, limit: int, pause: float = 0, number: int = 0
) -> dict[str, float]:
    """Epoch `number`, with a cache of `limit` bytes and a consumer that sleeps after each batch."""
    began, cpu, tokens = time.perf_counter(), time.process_time(), 0
    loader = library.loader(task, limit)
    loader.dataset.set_epoch(number)
    for batch in loader:
        tokens += real_tokens(batch, task.pad_id)
        if pause:
            time.sleep(pause)
    seconds = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}
    return seconds | {"waiting": loader.stats()["wait_seconds"], "tokens": tokens}


def verified_epoch(library: ModuleType, task: Task, limit: int) -> dict[str, Any]:
    tally, rows = tally_packed(library.loader(task, limit), task.pad_id)
    return {"tally": tally, "batches": -(-rows // BATCH_SIZE)}
