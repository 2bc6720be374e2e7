"""The NumPy packer and padder that all peers share, as none makes such batches while it streams.

Both keep Python's work for each sample to a minimum, gather a batch in the narrow stored type, and
widen it once. Loader workers send the narrow form, and only the main process makes int64 tensors.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from benchmarks.harness import pictures
from benchmarks.harness.task import BATCH_SIZE, IGNORE, SEQ_LEN, Task

Tokens = NDArray[Any]
Batch = dict[str, torch.Tensor]

_POSITIONS = np.arange(BATCH_SIZE * SEQ_LEN, dtype=np.int64)


def epoch(library: ModuleType, task: Task) -> Iterable[Any]:
    """An epoch in the task's form: the library's own, or else one that is made of its samples."""
    if hasattr(library, task.form):
        return getattr(library, task.form)(task)
    samples = library.samples(task)
    if task.form == "packed":
        return map(_widened, _in_workers(_pack(samples, task), task))
    if task.form == "images":
        images = _grouped(map(pictures.decoded, samples), task)
        return consumed(_in_workers(map(default_collate, images), task))
    groups = _in_workers(_grouped(samples, task), task)
    return groups if task.form == "groups" else (_pad(group, task) for group in groups)


def consumed(batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Each batch copied into one buffer, as for a GPU. Shared memory costs only when it is read."""
    buffer = torch.empty(0, dtype=torch.uint8)
    return (buffer.resize_(batch.shape).copy_(batch) for batch in batches)


def reader_of(task: Task) -> tuple[int, int]:
    """This process's number among the workers of all ranks, and how many there are."""
    worker = get_worker_info()
    number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
    return task.rank * workers + number, task.ranks * workers


def _grouped(samples: Iterator[Any], task: Task) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(samples, task.group)), [])


class _NarrowBatch(NamedTuple):
    """Whole rows, made of segments with these `lengths`. Row `r` ends in `gaps[r]` of padding."""

    tokens: Tokens
    lengths: NDArray[np.int64]
    gaps: list[int]


def _pack(samples: Iterable[Tokens], task: Task) -> Iterator[_NarrowBatch]:
    """Greedy packing: a row is closed when the next sample does not fit.

    A sample longer than a row is cut into full rows and a rest, as `shardfmt.Pack` cuts it.
    """
    padding = np.full(SEQ_LEN, task.pad_id, task.dtype)
    segments: list[Tokens] = []
    gaps: list[int] = []
    room = SEQ_LEN
    for sample in samples:
        size = len(sample)
        while size > room:
            if room == SEQ_LEN:
                segments.append(sample[:SEQ_LEN])
                sample, size, room = sample[SEQ_LEN:], size - SEQ_LEN, 0
            elif room:
                segments.append(padding[:room])
            gaps.append(room)
            room = SEQ_LEN
            if len(gaps) == BATCH_SIZE:
                yield _joined(segments, gaps)
                segments, gaps = [], []
        if size:
            segments.append(sample)
            room -= size
    if room < SEQ_LEN:
        yield _joined([*segments, padding[:room]] if room else segments, [*gaps, room])


def _joined(segments: list[Tokens], gaps: list[int]) -> _NarrowBatch:
    lengths = np.fromiter(map(len, segments), np.int64, len(segments))
    return _NarrowBatch(np.concatenate(segments), lengths, gaps)


def _widened(batch: _NarrowBatch) -> Batch:
    input_ids, starts = batch.tokens.astype(np.int64), batch.lengths.cumsum() - batch.lengths
    position_ids = _POSITIONS[: len(input_ids)] - starts.repeat(batch.lengths)
    labels = input_ids.copy()
    labels[starts] = IGNORE
    for row, gap in enumerate(batch.gaps, 1):
        if gap:
            labels[row * SEQ_LEN - gap : row * SEQ_LEN] = IGNORE
    return {
        "input_ids": torch.from_numpy(input_ids.reshape(-1, SEQ_LEN)),
        "position_ids": torch.from_numpy(position_ids.reshape(-1, SEQ_LEN)),
        "labels": torch.from_numpy(labels.reshape(-1, SEQ_LEN)),
    }


def _pad(samples: list[Tokens], task: Task) -> Batch:
    """Copying row by row is faster here than a boolean mask, a scatter or one concatenation."""
    lengths = list(map(len, samples))
    width = max(lengths)
    tokens = np.full((len(samples), width), task.pad_id, task.dtype)
    for row, sample in enumerate(samples):
        tokens[row, : len(sample)] = sample
    return {
        "input_ids": torch.from_numpy(tokens.astype(np.int64)),
        "attention_mask": torch.from_numpy(_masks(2 ** width.bit_length())[lengths, :width]),
    }


@functools.cache
def _masks(width: int) -> NDArray[np.int64]:
    """A view whose row `n` has `n` ones and then zeros."""
    return sliding_window_view(np.array([1, 0], np.int64).repeat(width), width)[::-1]


class _Unstarted(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def _in_workers(items: Iterator[Any], task: Task) -> Iterable[Any]:
    """Arrays of few bytes cross to the main process faster than tensors in shared memory do."""
    if not task.workers:
        return items
    return DataLoader(
        _Unstarted(items),
        batch_size=None,
        num_workers=task.workers,
        collate_fn=lambda item: item,
        multiprocessing_context="fork",
        timeout=300,
    )
