"""MDS (mosaicml-streaming).

Tokens are stored as `bytes`, which is smaller and faster than `ndarray`. MDS checks hashes only as
it downloads or unpacks a shard, so there are none to check on unpacked local shards.

For speed, those are read through `LocalDataset` in a random order, which spares them the threads
and locks of `StreamingDataset`. That is used for S3, and for the quality of the shuffle.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from streaming import LocalDataset, MDSWriter, StreamingDataset
from streaming.base.world import World

from benchmarks.contenders.batching import reader_of
from benchmarks.harness.columns import TOKENS, storable
from benchmarks.harness.task import BATCH_SIZE, Task
from benchmarks.harness.verify import number_of

_ENCODINGS = {
    "binary": "bytes",
    "double": "float64",
    "int64": "int",
    "large_string": "str",
    "string": "str",
}


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    rest = iter(tables)
    first = next(rest)
    columns = {name: _encoding(first, name) for name in first.column_names}
    with MDSWriter(out=out, columns=columns, compression="zstd" if compress else None) as writer:
        for table in chain([first], rest):
            found = [
                table[name].to_pylist() if encoding == "json" else storable(table, name)
                for name, encoding in columns.items()
            ]
            for sample in zip(*found, strict=True):
                writer.write(dict(zip(columns, sample, strict=True)))


def samples(task: Task) -> Iterator[Any]:
    found = _dataset(task, BATCH_SIZE) if task.cache else _shuffled(task)
    if task.column == TOKENS:
        dtype = np.dtype(task.dtype)
        return (np.frombuffer(sample[TOKENS], dtype) for sample in found)
    return (sample[task.column] for sample in found)


def by_index(task: Task) -> Callable[[int], Any]:
    dataset = _dataset(task, BATCH_SIZE)
    return lambda index: dataset[index][task.column]


def at(task: Task, starts: list[int], count: int) -> list[list[int]]:
    """It works out the order of a whole epoch, for ranks on one node, and reads these parts."""
    dataset = _dataset(task, task.group)
    # Its own way to set a rank needs all the ranks at once, in a process group.
    dataset._parallel_rank_world = World(1, task.ranks, 1, task.rank)
    dataset._parallel_worker_world = dataset._parallel_rank_world
    dataset._unique_worker_world = dataset._unique_rank_world
    order = dataset._get_work(*dataset._resume_incr_epoch())
    parts = (order[start : start + count] for start in starts)
    return [[number_of(dataset[index][task.column]) for index in part] for part in parts]


def _dataset(task: Task, batch_size: int) -> StreamingDataset:
    return StreamingDataset(
        remote=task.location if task.cache else None,
        local=task.cache or task.location,
        shuffle=True,
        shuffle_seed=task.seed,
        batch_size=batch_size,
    )


def _shuffled(task: Task) -> Iterator[dict[str, Any]]:
    dataset, (reader, readers) = LocalDataset(task.location), reader_of(task)
    order = np.random.default_rng(task.seed).permutation(len(dataset))
    yield from map(dataset.get_item, order[reader::readers].tolist())


def _encoding(table: pa.Table, name: str) -> str:
    if name == TOKENS:
        return "bytes"
    return "json" if table[name].null_count else _ENCODINGS.get(str(table[name].type), "json")
