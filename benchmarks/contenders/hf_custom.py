"""A reference: what custom code gets from HF's memory-mapped Arrow by avoiding its shuffle.

Stretches of adjacent samples are read in random order, and shuffled only within themselves. No
library code runs for each sample, so this is close to the speed of the shared packer alone. It is
no configuration of a peer, and it mixes sorted data poorly, so the targets leave it out.
"""

import random
from collections.abc import Iterator

from datasets import load_from_disk

from benchmarks.contenders.batching import Tokens
from benchmarks.contenders.hf_arrow import write
from benchmarks.harness.columns import token_arrays
from benchmarks.harness.task import Task

__all__ = ["samples", "write"]

_STRETCH = 1000  # The samples in a stored record batch, which is read without a copy.


def samples(task: Task) -> Iterator[Tokens]:
    dataset = load_from_disk(task.location).with_format("arrow")
    shuffler = random.Random(task.seed)
    starts = range(0, len(dataset), _STRETCH)
    for start in shuffler.sample(starts, len(starts)):
        stretch = token_arrays(dataset[start : start + _STRETCH])
        shuffler.shuffle(stretch)
        yield from stretch
