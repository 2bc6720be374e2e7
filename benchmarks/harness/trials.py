"""The trials that any reader can do. They run in its process, and `library` is its module."""

import gc
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow.compute as pc

from benchmarks.contenders import batching
from benchmarks.harness import pictures, verify
from benchmarks.harness.columns import TOKENS, values
from benchmarks.harness.corpus import Corpus
from benchmarks.harness.data import Data
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task


def tally(library: ModuleType, task: Task) -> tuple[verify.Tally, dict[str, int]]:
    """What a whole epoch adds up to; how many items it yields, and its rows if they are packed."""
    items, rows = count(), 0
    epoch = _counted(batching.epoch(library, task), items)
    if task.form == "packed":
        found, rows = verify.tally_packed(epoch, task.pad_id, task.workers)
    elif task.form == "padded":
        found = verify.tally_padded(epoch, task.pad_id, task.group)
    else:
        found = verify.tally_samples(chain.from_iterable(epoch) if task.form == "groups" else epoch)
    return found, {"rows": rows, "items": next(items)}


def check_concat(library: ModuleType, task: Task, corpus: Corpus) -> dict[str, int]:
    """Raise unless each token comes as often as in the corpus, but for the ends of chunks."""
    tokens, items = pc.list_flatten(corpus.read(TOKENS)[TOKENS]).to_numpy(), count()
    expected = np.bincount(tokens, minlength=task.pad_id + 1)
    epoch = _counted(batching.epoch(library, task), items)
    missing = np.delete(expected - verify.token_counts(epoch, len(expected)), task.pad_id)
    chunks = -(-len(tokens) // library.CHUNK_TOKENS) if hasattr(library, "CHUNK_TOKENS") else 0
    if missing.min() < 0 or missing.sum() > chunks * SEQ_LEN:
        raise ValueError(f"{np.abs(missing).sum():,} tokens are missing or too many.")
    return {"items": next(items)}


def check_images(library: ModuleType, task: Task, data: Data) -> dict[str, int]:
    """Raise unless an epoch has the pixels that this process decodes from the dataset's files."""
    files, items = (file for table in data.tables() for file in values(table, task.column)), count()
    expected = verify.tally_samples(pictures.decoded(file).tobytes() for file in files)
    epoch = chain.from_iterable(_counted(batching.epoch(library, task), items))
    if verify.tally_samples(image.numpy().tobytes() for image in epoch) != expected:
        raise ValueError("These are not the dataset's pictures.")
    return {"items": next(items)}


def epoch_seconds(
    library: ModuleType, task: Task, clock: str, least: float, most: float | None, items: int
) -> float:
    """The seconds of a mean epoch, over as many as last `least` seconds.

    An epoch is stopped `most` seconds after its first item. The rest of its `items` are taken to
    come at the rate of the second half of that time, when buffers have been filled.
    """
    now = cpu_seconds if clock == "cpu" else time.perf_counter
    gc.collect()
    seconds: list[float] = []
    while not seconds or sum(seconds) < least:
        began = now()
        epoch = iter(batching.epoch(library, replace(task, seed=task.seed + len(seconds))))
        next(epoch)
        early = _consume(epoch, most and most / 2, now)
        halfway = now()
        late = early and _consume(epoch, most and most / 2, now)
        ended = now()  # Workers count once they have been joined, which the epoch's end does.
        if clock == "cpu" and task.workers and multiprocessing.active_children():
            raise RuntimeError("Workers outlived their epoch, so their CPU time is not counted.")
        left = (items - 1 - early - late) / late if late else 0
        seconds.append(ended - began + (ended - halfway) * left)
        del epoch
    return sum(seconds) / len(seconds)


def numbers_at(library: ModuleType, task: Task, starts: list[int], size: int) -> list[list[int]]:
    """The numbers of `size` samples from each of these places in a rank's epoch."""
    if hasattr(library, "at"):
        return library.at(task, starts, size)
    return verify.stretches(library.samples(task), starts, size)


def first_batch(library: ModuleType, task: Task) -> dict[str, float]:
    """The seconds to the first packed batch, from before the dataset object is built."""
    began = time.perf_counter()
    batches = iter(batching.epoch(library, task))
    batch = next(batches)
    seconds = time.perf_counter() - began
    found, rows = verify.tally_packed([batch], task.pad_id)
    if rows != BATCH_SIZE or not found.tokens:
        raise ValueError(f"The first batch has {rows} rows and {found.tokens} tokens.")
    return {"seconds": seconds}


def accesses(library: ModuleType, task: Task, indices: list[int]) -> dict[str, float]:
    """The seconds to open a dataset, and of a mean access: the first time, and then again."""
    began = time.perf_counter()
    sample = library.by_index(task)
    seconds = {"open": time.perf_counter() - began}
    for turn in ("cold", "warm"):
        began = time.perf_counter()
        found = [sample(index) for index in indices]
        seconds[turn] = (time.perf_counter() - began) / len(indices)
        if list(map(verify.number_of, found)) != indices:
            raise ValueError("These are not the samples that were asked for.")
    return seconds


def import_boto3(library: ModuleType) -> None:
    """Every contender imports boto3 on first use, which must not be timed."""
    import boto3  # noqa: F401


def cpu_seconds() -> float:
    """The CPU time of all threads, and of the child processes that have ended."""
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
