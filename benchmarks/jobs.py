"""The kinds of epoch that are timed, and how they are made from a peer's `samples`."""

from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.packer import Batch, pack
from benchmarks.task import IGNORE, Task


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
    return map(_widened, _in_workers((_narrowed(b, task) for b in pack(samples, task)), task))


def _narrowed(batch: Batch, task: Task) -> tuple[NDArray[Any], ...]:
    """Few bytes in arrays cross to the main process faster than tensors in shared memory do."""
    ids, positions = batch["input_ids"].numpy(), batch["position_ids"].numpy()
    is_ignored = np.packbits(batch["labels"].numpy() == IGNORE)
    return ids.astype(task.dtype), positions.astype(np.uint16), is_ignored


def _widened(sent: tuple[NDArray[Any], ...]) -> Batch:
    ids, positions, is_ignored = sent
    labels = ids.astype(np.int64)
    labels.ravel()[np.unpackbits(is_ignored).view(bool)] = IGNORE
    return {
        "input_ids": torch.from_numpy(ids.astype(np.int64)),
        "position_ids": torch.from_numpy(positions.astype(np.int64)),
        "labels": torch.from_numpy(labels),
    }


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
