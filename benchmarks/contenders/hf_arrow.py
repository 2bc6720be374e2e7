"""Hugging Face datasets, as a map-style dataset of memory-mapped Arrow, which has no checksums.

It is fully shuffled by `Dataset.shuffle`, and read in batches in the Arrow format, also where
samples are wanted one at a time. While the files fit in the page cache, this is many times as fast
as iterating over its rows, or shuffling `to_iterable_dataset`.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from datasets import Dataset, load_from_disk

from benchmarks.contenders.batching import reader_of
from benchmarks.harness.columns import values
from benchmarks.harness.task import Task
from benchmarks.harness.verify import number_of

_BATCH_BYTES = 2**20  # Larger batches of large samples fall out of the CPU's cache.


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    if compress:
        raise ValueError("Memory-mapped Arrow cannot be compressed. Use hf_parquet.")
    # Without a fingerprint, it would hash all the data to make one.
    Dataset(pa.concat_tables(tables), fingerprint="benchmark").save_to_disk(out)


def samples(task: Task) -> Iterator[object]:
    dataset = _shuffled(task)
    size = min(256, max(8, _BATCH_BYTES * len(dataset.data) // dataset.data.nbytes))
    for table in dataset.iter(size):
        yield from values(table, task.column)


def at(task: Task, starts: list[int], count: int) -> list[list[int]]:
    dataset = _shuffled(task)
    found = (values(dataset[start : start + count], task.column) for start in starts)
    return [list(map(number_of, each)) for each in found]


def _shuffled(task: Task) -> Dataset:
    dataset = load_from_disk(task.location).shuffle(seed=task.seed, keep_in_memory=True)
    reader, readers = reader_of(task)
    if readers > 1:
        dataset = dataset.shard(readers, reader, keep_in_memory=True)
    return dataset.with_format("arrow")
