"""The least that zstd decoding and three int64 writes cost for shardfmt's files.

It reads no file, checks and parses nothing, and neither shuffles nor packs. It widens as many
numbers as a block has tokens while the block is in the CPU's cache, and writes to the same three
arrays each time, so it allocates none. The values are meaningless, so it is not verified.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.contenders import decode
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task

_SIZE = BATCH_SIZE * SEQ_LEN


def packed(task: Task) -> Iterator[None]:
    input_ids, position_ids, labels = np.empty((3, _SIZE), np.int64)
    for raw, count in decode.packed(task):
        tokens = np.frombuffer(raw, task.dtype, count)
        for start in range(0, count, _SIZE):
            size = min(_SIZE, count - start)
            input_ids[:size] = tokens[start : start + size]
            position_ids[:size] = labels[:size] = input_ids[:size]
        yield None
