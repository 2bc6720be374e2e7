"""Planning at scale: from opening a dataset until it asks for its first batch's first run.

The datasets are real manifests and index files with no shards, whose lengths are drawn from the
short corpus. A new process builds the real `StreamingDataset` and starts its loader, which stops
when it finds no shard. Requests are the files that it has opened by then. Memory is the peak of
its own pages above its imports. Nothing is reused unless the row says so.

Best-fit's speed is samples a CPU second for all of that, on one rank. For equal counts, the rows of
all 1,024 ranks are dealt: each rank must have as many batches, and each row must be dealt once.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import pyarrow.compute as pc

from benchmarks.contenders import OURS
from benchmarks.harness import internals, note
from benchmarks.harness.bench import Bench, in_turn, once
from benchmarks.harness.columns import TOKENS
from benchmarks.harness.report import Figures, Result, spread
from benchmarks.harness.task import Task
from shardfmt import ShardfmtError

CONTENDERS = (OURS,)
_SHARD_MIB = (128, 32)
_LEAST_SPEED, _MOST_SECONDS, _MOST_MB, _MOST_BEST_FIT_MB = 3e6, 5, 500, 1000
_COLUMNS = {"wall": ("Seconds", 1), "megabytes": ("Peak MB", 1), "requests": ("Requests", 1)}


def prepare(bench: Bench) -> None:
    _samples(bench, 1e7)
    _samples(bench, 1e8)
    for size in _SHARD_MIB:
        _trillion(bench, size)


def measure(bench: Bench) -> Result:
    result = Result("Planning")
    note(result.title)
    rows = _speed(bench, result)
    for layout, form in {"concat": "concat", "plain": "groups"}.items():
        rows |= _many_tokens(bench, result, layout, form)
    rows |= _many_samples(bench, result)
    result.tabulate("Up to a rank's first read of a shard.", rows, _COLUMNS)
    return result


def _speed(bench: Bench, result: Result) -> dict[str, Figures]:
    samples, found = bench.scaled(1e7), _plans(bench, _samples(bench, 1e7), bench.repeats)
    speeds = [samples / seconds for seconds in found["cpu"]]
    shown, is_met = f"{spread(speeds, 1e6)}M", median(speeds) >= _LEAST_SPEED
    result.judge("Best-fit planning, samples a second", shown, f"{_LEAST_SPEED / 1e6:g}M", is_met)
    return {f"Best-fit, {samples / 1e6:g}M samples, 1 rank": found}


def _many_tokens(bench: Bench, result: Result, layout: str, form: str) -> dict[str, Figures]:
    work, rows = f"{bench.options.scale:g}T tokens, 4,096 ranks, {layout}", {}
    for folder in (_trillion(bench, size) for size in _SHARD_MIB):
        found = _plans(bench, folder, min(3, bench.repeats), form=form, ranks=4096)
        rows[f"{work}, {internals.shards_in(folder):,} shards"] = found
    seconds, peak = (max(median(f[name]) for f in rows.values()) for name in ("wall", "megabytes"))
    few, many = (max(each["requests"]) for each in rows.values())
    shown = f"{seconds:.2f} s, {peak:,.0f} MB; {few} requests, and {many} with 4x the shards"
    is_met = seconds <= _MOST_SECONDS and peak <= _MOST_MB and many <= few
    result.judge(work, shown, f"{_MOST_SECONDS} s, {_MOST_MB} MB, no more requests", is_met)
    return rows


def _many_samples(bench: Bench, result: Result) -> dict[str, Figures]:
    work = f"Best-fit, {bench.scaled(1e8) / 1e6:g}M samples, 1,024 ranks"
    with TemporaryDirectory(dir=bench.home) as scratch:
        folder, cache = Path(scratch, "data"), str(Path(scratch, "cache"))
        shutil.copytree(_samples(bench, 1e8), folder)
        plans = partial(_plans, bench, folder, ranks=1024)
        first, cached = plans(1, cache=cache), plans(bench.repeats, cache=cache)
        task = _task(bench, folder, ranks=1024, cache=cache)
        bench.sessions.call(OURS, store_plan, task)
        stored = plans(bench.repeats)
        counts = set(bench.sessions.call(OURS, batches_by_rank, task))
    # Ranks that planned in other processes, and in other ways, must agree too.
    counts.update(*(each["batches"] for each in (first, cached, stored)))
    peak, listed = max(first["megabytes"]), " or ".join(f"{n:,}" for n in sorted(counts))
    shown = f"{listed} batches a rank; {peak:,.0f} MB"
    is_met = len(counts) == 1 and peak < _MOST_BEST_FIT_MB
    result.judge(work, shown, "equal counts, under 1 GB", is_met)
    anew, *reused = (median(each["wall"]) for each in (first, cached, stored))
    shown = f"{anew:.2f} s at first, {reused[0]:.2f} s cached, {reused[1]:.2f} s stored"
    is_met = all(max(each["requests"]) < min(first["requests"]) for each in (cached, stored))
    result.judge("That plan, reused", shown, "lengths are not read again", is_met)
    return {
        f"{work}: the first start": first,
        f"{work}: again, with its cache": cached,
        f"{work}: a stored plan, and no cache": stored,
    }


def _plans(bench: Bench, folder: Path, repeats: int, ranks: int = 1, **fields: Any) -> Figures:
    """The costs of planning, each time in a new process and for another rank, from the last."""

    def plan(folder: Path, repeat: int) -> dict[str, float]:
        rank = (ranks - 1) * (repeats - repeat) // repeats
        task = _task(bench, folder, rank=rank, ranks=ranks, **fields)
        with bench.sessions.open(OURS) as session:
            figures, peak = session.watch(first_plan, task)
        return figures | {"megabytes": peak}

    return in_turn([folder], repeats, plan)[folder]


def _task(bench: Bench, folder: Path, **fields: Any) -> Task:
    return bench.task(bench.tokens("short"), OURS, location=str(folder), **fields)


def _samples(bench: Bench, count: float) -> Path:
    return _written(bench, f"{count:.0f}-samples", bench.scaled(count), 128 * 2**20)


def _trillion(bench: Bench, shard_mib: int) -> Path:
    corpus = bench.corpus("short")
    samples = bench.scaled(1e12 * corpus.samples / corpus.tally.tokens)
    return _written(bench, f"trillion-in-{shard_mib}MiB", samples, shard_mib * 2**20, variety=1)


def _written(
    bench: Bench, name: str, samples: int, shard_size: int, variety: int | None = None
) -> Path:
    def make(out: Path) -> None:
        lengths = pc.list_value_length(bench.corpus("short").read(TOKENS)[TOKENS]).to_numpy()
        internals.write_without_shards(out, lengths, samples, shard_size, variety)

    return once(bench.home / name / "ours", make)


def first_plan(library: ModuleType, task: Task) -> dict[str, float]:
    """What it costs until a dataset without shards opens its first one. A process calls it once."""
    opened, reached = [], []

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(task.location):
            if "/shards/" in str(arguments[0]):
                reached.append((time.perf_counter(), time.process_time(), len(opened)))
            opened.append(arguments[0])

    sys.addaudithook(audit)
    wall, cpu = time.perf_counter(), time.process_time()
    loader = library.loader(task)
    try:
        next(iter(loader))
    except ShardfmtError:
        if not reached:
            raise
    ended, used, requests = reached[0]
    return {"wall": ended - wall, "cpu": used - cpu, "requests": requests, "batches": len(loader)}


def store_plan(library: ModuleType, task: Task) -> None:
    internals.store_plan(library.dataset(task))


def batches_by_rank(library: ModuleType, task: Task) -> list[int]:
    return internals.batches_by_rank(library.dataset(task), task.ranks)
