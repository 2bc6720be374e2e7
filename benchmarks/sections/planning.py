"""Planning at scale: from opening a dataset until it asks for its first batch's first run.

The datasets are real manifests and index files with no shards, whose lengths are drawn from the
short corpus. A new process builds the real `StreamingDataset` and starts its loader, which stops
when it finds no shard. Requests are the files that it has opened by then. Memory is the peak of
its own pages above its imports. Nothing is reused unless the row says so.

Best-fit's speed is samples a CPU second for all of that, on one rank. For equal counts, the rows of
all 1,024 ranks are dealt: each rank must have as many batches, and each row must be dealt once.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.columns import TOKENS
from benchmarks.contenders import OURS
from benchmarks.corpus import once
from benchmarks.harness import confined, note
from benchmarks.report import millions, table
from benchmarks.suite import synthetic
from benchmarks.suite.bench import Bench
from benchmarks.suite.results import Result, Target, spread
from benchmarks.task import BATCH_SIZE, SEQ_LEN

Figures = dict[str, list[float]]

_SHARD_MIB = (128, 32)
_LEAST_SPEED, _MOST_SECONDS, _MOST_MB, _MOST_BEST_FIT_MB = 3e6, 5, 500, 1000


def prepare(bench: Bench) -> None:
    _samples(bench, 1e7)
    _samples(bench, 1e8)
    for size in _SHARD_MIB:
        _trillion(bench, size)


def measure(bench: Bench) -> Result:
    note("Planning")
    result = Result("Planning")
    _speed(bench, result)
    for layout in ("concat", "plain"):
        _many_tokens(bench, result, layout)
    _many_samples(bench, result)
    columns = ["wall", "megabytes", "requests"]
    rows = [[work, *(spread(f[name]) for name in columns)] for work, f in result.figures.items()]
    result.text.append(table(["", "Seconds", "Peak MB", "Requests"], rows))
    return result


def _speed(bench: Bench, result: Result) -> None:
    samples, folder = bench.scaled(1e7), _samples(bench, 1e7)
    found = _trials(bench, folder, "best-fit", 1, bench.repeats)
    result.figures[f"Best-fit, {millions(samples)} samples, 1 rank"] = found
    speeds = [samples / seconds for seconds in found["cpu"]]
    shown, is_met = f"{spread(speeds, 1e6)} million", median(speeds) >= _LEAST_SPEED
    work = "Best-fit planning, samples a second"
    result.targets.append(Target(work, shown, millions(_LEAST_SPEED), is_met))


def _many_tokens(bench: Bench, result: Result, layout: str) -> None:
    work, trials = f"{bench.scale:g}T tokens, 4,096 ranks, {layout}", []
    for folder in (_trillion(bench, size) for size in _SHARD_MIB):
        trials.append(_trials(bench, folder, layout, 4096, min(3, bench.repeats)))
        result.figures[f"{work}, {synthetic.shards_in(folder):,} shards"] = trials[-1]
    seconds, peak = (max(median(each[name]) for each in trials) for name in ("wall", "megabytes"))
    few, many = (max(each["requests"]) for each in trials)
    shown = f"{seconds:.2f} s, {peak:,.0f} MB; {few} requests, and {many} with 4x the shards"
    is_met = seconds <= _MOST_SECONDS and peak <= _MOST_MB and many <= few
    target = f"{_MOST_SECONDS} s, {_MOST_MB} MB, no more requests"
    result.targets.append(Target(work, shown, target, is_met))


def _many_samples(bench: Bench, result: Result) -> None:
    work = f"Best-fit, {millions(bench.scaled(1e8))} samples, 1,024 ranks"
    with TemporaryDirectory(dir=bench.home) as scratch:
        folder, cache = Path(scratch, "data"), str(Path(scratch, "cache"))
        shutil.copytree(_samples(bench, 1e8), folder)
        trials = partial(_trials, bench, folder, "best-fit", 1024)
        first = result.figures[f"{work}: the first start"] = trials(1, cache)
        cached = result.figures[f"{work}: again, with its cache"] = trials(bench.repeats, cache)
        _store_plan(folder, Path(scratch))
        stored = result.figures[f"{work}: a stored plan, and no cache"] = trials(bench.repeats)
        with bench.sessions.open(OURS) as session:
            task = _task(bench, folder, ranks=1024, cache=cache)
            counts = set(session.call("probes.batches_by_rank", task=task))
    # Ranks that planned in other processes, and in other ways, must agree too.
    counts.update(*(each["batches"] for each in (first, cached, stored)))
    peak = max(first["megabytes"])
    shown = (
        f"{' or '.join(f'{count:,}' for count in sorted(counts))} batches a rank; {peak:,.0f} MB"
    )
    is_met = len(counts) == 1 and peak < _MOST_BEST_FIT_MB
    result.targets.append(Target(work, shown, "equal counts, under 1 GB", is_met))
    anew, *reused = (median(each["wall"]) for each in (first, cached, stored))
    shown = f"{anew:.2f} s at first, {reused[0]:.2f} s cached, {reused[1]:.2f} s stored"
    is_met = all(max(each["requests"]) < min(first["requests"]) for each in (cached, stored))
    result.targets.append(Target("That plan, reused", shown, "lengths are not read again", is_met))


def _store_plan(folder: Path, scratch: Path) -> None:
    command = [sys.executable, "-m", "shardfmt", "plan", str(folder), "--store"]
    command += ["--world-size=1024", f"--batch-size={BATCH_SIZE}", f"--seq-len={SEQ_LEN}"]
    environment = confined(os.environ, scratch) | {"SHARDFMT_CACHE_DIR": str(scratch / "cache")}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)


def _trials(
    bench: Bench, folder: Path, layout: str, ranks: int, repeats: int, cache: str | None = None
) -> Figures:
    """Each repeat is another rank, from the last one down."""
    replies = []
    for repeat in range(repeats):
        rank = (ranks - 1) * (repeats - repeat) // repeats
        task = _task(bench, folder, rank=rank, ranks=ranks, cache=cache)
        with bench.sessions.open(OURS) as session:
            reply, peak = session.watch("probes.first_plan", task=task, layout=layout)
        replies.append(reply | {"megabytes": peak})
    return {name: [reply[name] for reply in replies] for name in replies[0]}


def _task(bench: Bench, folder: Path, **fields: Any) -> dict[str, Any]:
    return bench.task(bench.tokens("short"), OURS, location=str(folder), **fields)


def _samples(bench: Bench, count: float) -> Path:
    write = partial(synthetic.write, samples=bench.scaled(count), shard_size=128 * 2**20)
    return _written(bench, f"{count:.0f}-samples", write)


def _trillion(bench: Bench, shard_mib: int) -> Path:
    data = bench.tokens("short")
    samples = bench.scaled(1e12 * data.samples / bench.tally(data).tokens)
    write = partial(synthetic.write, samples=samples, shard_size=shard_mib * 2**20, variety=1)
    return _written(bench, f"trillion-in-{shard_mib}MiB", write)


def _written(bench: Bench, name: str, write: Callable[..., None]) -> Path:
    def make(out: Path) -> None:
        column = pq.read_table(bench.tokens("short").parquet, columns=[TOKENS])[TOKENS]
        write(out, pc.list_value_length(column).to_numpy())

    return once(bench.home / name / "ours", make)
