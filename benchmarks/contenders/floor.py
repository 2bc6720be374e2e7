"""The least work that any reader of shardfmt's files must do for the same three tensors.

It reads, checks and decompresses the shards in order, and writes each token to three int64 arrays.
It does not shuffle or pack, and its positions and labels are wrong, so it is not verified.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.columns import TOKENS
from benchmarks.packer import Batch
from benchmarks.task import BATCH_SIZE, SEQ_LEN, Task
from shardfmt.read.opening import open_reader

_POSITIONS = np.arange(BATCH_SIZE * SEQ_LEN)


def batches(task: Task) -> Iterator[Batch]:
    reader = open_reader(task.location)
    for run in range(len(reader.runs)):
        for block in reader.read(reader.runs, run):
            tokens = block[TOKENS].values.to_numpy()
            for start in range(0, len(tokens), len(_POSITIONS)):
                wide = tokens[start : start + len(_POSITIONS)].astype(np.int64)
                yield {
                    "input_ids": torch.from_numpy(wide),
                    "position_ids": torch.from_numpy(_POSITIONS[: len(wide)].copy()),
                    "labels": torch.from_numpy(wide.copy()),
                }
