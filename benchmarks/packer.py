"""The greedy packer that all peers share, as none packs whole samples while it streams.

A row is closed when the next sample does not fit. A sample longer than a row is cut into full rows
and a rest, as `shardfmt.Pack` cuts it. For each sample, Python only appends to a list; the tensors
are built a batch at a time, from one concatenation in the narrow stored type.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.task import BATCH_SIZE, IGNORE, SEQ_LEN, Task

Tokens = NDArray[Any]
Batch = dict[str, torch.Tensor]

_POSITIONS = np.arange(BATCH_SIZE * SEQ_LEN, dtype=np.int64)


def pack(samples: Iterable[Tokens], task: Task) -> Iterator[Batch]:
    """Batches of `input_ids`, `position_ids` and `labels`. The last may have fewer rows."""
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
                yield _batch(segments, gaps)
                segments, gaps = [], []
        if size:
            segments.append(sample)
            room -= size
    if room < SEQ_LEN:
        yield _batch([*segments, padding[:room]] if room else segments, [*gaps, room])


def _batch(segments: list[Tokens], gaps: list[int]) -> Batch:
    """`segments` fill whole rows, and row `r` ends in `gaps[r]` tokens of padding."""
    input_ids = np.concatenate(segments).astype(np.int64)
    lengths = np.fromiter(map(len, segments), np.int64, len(segments))
    starts = lengths.cumsum() - lengths
    position_ids = _POSITIONS[: len(input_ids)] - starts.repeat(lengths)
    labels = input_ids.copy()
    labels[starts] = IGNORE
    for row, gap in enumerate(gaps, 1):
        if gap:
            labels[row * SEQ_LEN - gap : row * SEQ_LEN] = IGNORE
    return {
        "input_ids": torch.from_numpy(input_ids.reshape(-1, SEQ_LEN)),
        "position_ids": torch.from_numpy(position_ids.reshape(-1, SEQ_LEN)),
        "labels": torch.from_numpy(labels.reshape(-1, SEQ_LEN)),
    }
