"""Hugging Face datasets, as a map-style dataset of memory-mapped Arrow, which has no checksums.

It is fully shuffled by `Dataset.shuffle`, and read in batches in the Arrow format. While the files
fit in the page cache, this is many times as fast as shuffling `to_iterable_dataset`.
"""

from collections.abc import Iterator

import pyarrow as pa
from datasets import Dataset, load_from_disk

from benchmarks.columns import token_arrays
from benchmarks.packer import Batch, Tokens, pack
from benchmarks.task import Task


def write(table: pa.Table, out: str, compress: bool) -> None:
    if compress:
        raise ValueError("Memory-mapped Arrow cannot be compressed. Use hf_parquet.")
    Dataset(table).save_to_disk(out)


def samples(task: Task) -> Iterator[Tokens]:
    shuffled = load_from_disk(task.location).shuffle(seed=task.seed, keep_in_memory=True)
    for table in shuffled.with_format("arrow").iter(256):
        yield from token_arrays(table)


def batches(task: Task) -> Iterator[Batch]:
    return pack(samples(task), task)
