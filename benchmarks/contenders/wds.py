"""WebDataset: plain tar files, which have no checksums of their contents.

A sample is one file, with the short USTAR header, and is decoded without the library's decoder.
Shards hold 10,000 samples or 64 MB. They are shuffled, and so are the samples, in the buffer of
1,000 that its README advises, unless the task has another.
"""

import os
import tarfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import webdataset

from benchmarks.harness.columns import TEXT, TOKENS, storable
from benchmarks.harness.task import Task
from benchmarks.harness.verify import number_of, stretches

_SHARD_SAMPLES = 10_000
_TAR_STAGES = slice(4, 7)  # Opening, expanding and grouping.


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    Path(out).mkdir(parents=True)
    found = (value for table in tables for value in storable(table, table.column_names[0]))
    options = {"verbose": 0, "encoder": False, "mtime": 1, "format": tarfile.USTAR_FORMAT}
    with webdataset.ShardWriter(f"{out}/%06d.tar", _SHARD_SAMPLES, 64e6, **options) as writer:
        for index, value in enumerate(found):
            data = value.encode() if isinstance(value, str) else value
            writer.write({"__key__": str(index), "bin": data})


def samples(task: Task) -> Iterator[Any]:
    found, dtype = (sample["bin"] for sample in _dataset(task)), np.dtype(task.dtype)
    if task.column == TOKENS:
        return (np.frombuffer(data, dtype) for data in found)
    return map(bytes.decode, found) if task.column == TEXT else found


def at(task: Task, starts: list[int], count: int) -> list[list[int]]:
    """Its own pipeline runs over the samples' numbers, checked against a real epoch's start.

    That start fills the buffer, so the memory is that of a real epoch.
    """

    def numbers(shards: Iterable[dict[str, str]]) -> Iterator[int]:
        for shard in shards:
            first = int(Path(shard["url"]).stem) * _SHARD_SAMPLES
            yield from range(first, first + _SHARD_SAMPLES)

    dataset = _dataset(task)
    real = [number_of(sample["bin"]) for sample in islice(dataset, task.buffer + 2000)]
    dataset.pipeline[_TAR_STAGES] = [numbers]
    if real != list(islice(dataset, len(real))):
        raise ValueError("The numbers do not come in the order of the real samples.")
    return stretches(iter(dataset), starts, count, int)


def _dataset(task: Task) -> webdataset.WebDataset:
    os.environ.update(WORLD_SIZE=str(task.ranks), RANK=str(task.rank))
    shards = [str(path) for path in sorted(Path(task.location).iterdir())]
    seed = task.seed * task.ranks + task.rank
    dataset = webdataset.WebDataset(
        shards,
        shardshuffle=len(shards),
        nodesplitter=webdataset.split_by_node,
        empty_check=False,
        seed=seed,
    )
    return dataset.shuffle(task.buffer, seed=seed)
