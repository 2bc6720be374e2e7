"""What any contender does in its process. Arguments and results are JSON."""

import gc
import importlib
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain, count
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import jobs, verify
from benchmarks.columns import TOKENS
from benchmarks.suite.data import Data, tables
from benchmarks.task import SEQ_LEN, Task

Fields = dict[str, Any]


def write(module: str, data: Fields, out: str, compress: bool, all_columns: bool) -> None:
    _library(module).write(tables(Data(**data), all_columns), out, compress)


def tally(module: str, job: str, task: Fields) -> Fields:
    """What a whole epoch adds up to, its rows if they are packed, and how many items it yields."""
    wanted, items, rows = Task(**task), count(), 0
    epoch = _counted(jobs.epoch(_library(module), job, wanted), items)
    if job == "batches":
        found, rows = verify.tally_batches(epoch, wanted.pad_id, wanted.workers)
    else:
        found = verify.tally_samples(chain.from_iterable(epoch) if job == "groups" else epoch)
    return {"tally": asdict(found), "rows": rows, "items": next(items)}


def check_concat(module: str, task: Fields, parquet: str) -> Fields:
    """Raises unless each token comes as often as in the corpus, but for the ends of chunks."""
    library, wanted, items = _library(module), Task(**task), count()
    tokens = pc.list_flatten(pq.read_table(parquet, columns=[TOKENS])[TOKENS]).to_numpy()
    expected = np.bincount(tokens, minlength=wanted.pad_id + 1)
    epoch = _counted(jobs.epoch(library, "concat", wanted), items)
    missing = np.delete(expected - verify.token_counts(epoch, len(expected)), wanted.pad_id)
    chunks = -(-len(tokens) // library.CHUNK_TOKENS) if hasattr(library, "CHUNK_TOKENS") else 0
    if missing.min() < 0 or missing.sum() > chunks * SEQ_LEN:
        raise ValueError(f"{np.abs(missing).sum():,} tokens are missing or too many.")
    return {"rows": 0, "items": next(items)}


def epoch_seconds(
    module: str, job: str, task: Fields, clock: str, least: float, most: float | None, items: int
) -> float:
    """The seconds of a mean epoch, over as many as last `least` seconds.

    An epoch is stopped `most` seconds after its first item. The rest of its `items` are taken to
    come at the rate of the second half of that time, when buffers have been filled.
    """
    library, wanted = _library(module), Task(**task)
    now = cpu_seconds if clock == "cpu" else time.perf_counter
    gc.collect()
    seconds: list[float] = []
    while not seconds or sum(seconds) < least:
        began = now()
        epoch = iter(jobs.epoch(library, job, replace(wanted, seed=wanted.seed + len(seconds))))
        next(epoch)
        early = _consume(epoch, most and most / 2, now)
        halfway = now()
        late = early and _consume(epoch, most and most / 2, now)
        ended = now()  # Workers count once they have been joined, which the epoch's end does.
        if clock == "cpu" and wanted.workers and multiprocessing.active_children():
            raise RuntimeError("Workers outlived their epoch, so their CPU time is not counted.")
        left = (items - 1 - early - late) / late if late else 0
        seconds.append(ended - began + (ended - halfway) * left)
        del epoch
    return sum(seconds) / len(seconds)


def numbers_at(module: str, task: Fields, starts: list[int], size: int) -> list[list[int]]:
    """The numbers of `size` samples from each of these places in a rank's epoch."""
    library, wanted = _library(module), Task(**task)
    if hasattr(library, "at"):
        return library.at(wanted, starts, size)
    return verify.stretches(library.samples(wanted), starts, size)


def accesses(module: str, task: Fields, indices: list[int]) -> dict[str, float]:
    """The seconds to open a dataset, and of a mean access: the first time, and then again."""
    import boto3  # noqa: F401  (Every contender imports it on first use, which must not be timed.)

    library, began = _library(module), time.perf_counter()
    sample = library.by_index(Task(**task))
    seconds = {"open": time.perf_counter() - began}
    for turn in ("cold", "warm"):
        began = time.perf_counter()
        found = [sample(index) for index in indices]
        seconds[turn] = (time.perf_counter() - began) / len(indices)
        if list(map(verify.number_of, found)) != indices:
            raise ValueError("These are not the samples that were asked for.")
    return seconds


def cpu_seconds() -> float:
    """Of all threads, and of the child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _consume(epoch: Iterator[Any], most: float | None, now: Callable[[], float]) -> int:
    """How many items came in `most` seconds, or 0 if the epoch has ended."""
    if most is None:
        for _ in epoch:
            pass
        return 0
    soonest, deadline = time.perf_counter() + most, now() + most
    for done, _ in enumerate(epoch, 1):
        # The CPU clock takes system calls, so it is read only towards the end.
        if not done & 15 and time.perf_counter() > soonest and now() > deadline:
            return done
    return 0


def _counted(epoch: Iterable[Any], counter: Iterator[int]) -> Iterator[Any]:
    return (item for item, _ in zip(epoch, counter, strict=False))


def _library(module: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.contenders.{module}")
