"""A mix of 100 sources of 40M tokens each, from opening them to the 250th best-fit batch.

The weights are equal, and there is no cache, so every source's rows are counted anew. To save disk,
the sources are 100 folders of links to one dataset, a corpus repeated in new orders; shardfmt
shares nothing between sources. Memory is the peak of the process's own pages above its imports.
"""

import os
import shutil
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median
from types import ModuleType

import shardfmt
from benchmarks.contenders import OURS
from benchmarks.harness import BenchmarkError, note
from benchmarks.harness.bench import Bench, in_turn, once
from benchmarks.harness.columns import TOKENS
from benchmarks.harness.data import Data
from benchmarks.harness.report import Result
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task
from benchmarks.harness.verify import real_tokens

CONTENDERS = (OURS,)
REPEATS = 3
_SOURCES, _TOKENS, _BATCHES = 100, 40e6, 250
_MOST_MB, _MOST_SECONDS = 1000, 10
_CORPORA = ("short", "long")


def prepare(bench: Bench) -> None:
    for corpus in _CORPORA:
        _sources(bench, corpus)


def measure(bench: Bench) -> Result:
    result, batches = Result("A mix of many sources"), bench.scaled(_BATCHES)
    note(result.title)

    def start(corpus: str, seed: int) -> dict[str, float]:
        task = bench.task(bench.tokens(corpus), OURS, location=str(_sources(bench, corpus)))
        with bench.sessions.open(OURS) as session:
            seconds, peak = session.watch(cpu_seconds, replace(task, seed=seed), batches)
        return {"cpu": seconds, "megabytes": peak}

    found = {f"{c.title()} rows": f for c, f in in_turn(_CORPORA, bench.repeats, start).items()}
    for name, figures in found.items():
        seconds, peak = median(figures["cpu"]), median(figures["megabytes"])
        result.judge(
            f"{_SOURCES} sources to batch {batches}, {name.lower()}",
            f"{peak:,.0f} MB, {seconds:.1f} CPU s",
            f"{_MOST_MB:,} MB, {_MOST_SECONDS} CPU s",
            peak <= _MOST_MB and seconds <= _MOST_SECONDS,
        )
    columns = {"cpu": ("CPU seconds", 1), "megabytes": ("Peak MB", 1)}
    result.tabulate(f"{_SOURCES} sources, up to batch {batches}.", found, columns)
    return result


def cpu_seconds(library: ModuleType, task: Task, batches: int) -> float:
    began = time.process_time()
    mix = shardfmt.Mix({str(path): 1 for path in sorted(Path(task.location).iterdir())})
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "seed": task.seed, "cache": False}
    layout = shardfmt.Pack(SEQ_LEN, pad_id=task.pad_id)
    loader = shardfmt.StreamingDataLoader(shardfmt.StreamingDataset(mix, layout=layout, **options))
    tokens = sum(real_tokens(batch, task.pad_id) for batch in islice(loader, batches))
    if tokens < batches * BATCH_SIZE * SEQ_LEN / 2:
        raise BenchmarkError(f"{batches} batches held only {tokens:,} tokens.")
    return time.process_time() - began


def _sources(bench: Bench, corpus: str) -> Path:
    def make(out: Path) -> None:
        _write(bench.tokens(corpus), bench.scaled(_TOKENS), out / "0")
        for number in range(1, _SOURCES):
            shutil.copytree(out / "0", out / str(number), copy_function=os.link)

    return once(bench.home / f"sources-{corpus}" / "ours", make)


def _write(data: Data, tokens: int, out: Path) -> None:
    left = round(tokens * data.samples / data.corpus.tally.tokens)
    with shardfmt.Writer(out) as writer:
        for table in replace(data, copies=1 + -(-left // data.samples)).tables():
            if left > 0:
                writer.write_batch(table.select([TOKENS]).slice(0, left))
            left -= len(table)
