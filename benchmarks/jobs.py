"""The kinds of epoch that are timed, and how they are made from a peer's `samples`."""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.packer import pack
from benchmarks.task import Task


def epoch(library: ModuleType, job: str, task: Task) -> Iterable[Any]:
    """`job` is "samples", "groups" of them, packed "batches", or "concat" batches."""
    if hasattr(library, job):
        return getattr(library, job)(task)
    samples = library.samples(task)
    if job == "groups":
        groups = iter(lambda: list(islice(samples, task.group)), [])
        return _in_workers(groups, task) if task.workers else groups
    if not task.workers:
        return pack(samples, task)
    # Arrays cross to the main process faster than tensors, each of which takes shared memory.
    arrays = ({key: rows.numpy() for key, rows in batch.items()} for batch in pack(samples, task))
    return (
        {key: torch.from_numpy(rows) for key, rows in batch.items()}
        for batch in _in_workers(arrays, task)
    )


def reader_of(task: Task) -> tuple[int, int]:
    """This process's number among the workers of all ranks, and how many there are."""
    worker = get_worker_info()
    number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
    return task.rank * workers + number, task.ranks * workers


class _Unstarted(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def _in_workers(items: Iterator[Any], task: Task) -> Iterable[Any]:
    return DataLoader(
        _Unstarted(items),
        batch_size=None,
        num_workers=task.workers,
        collate_fn=lambda item: item,
        multiprocessing_context="fork",
        timeout=300,
    )
