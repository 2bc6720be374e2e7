"""LitData, which memory-maps local chunks and has no checksums.

A sample is a bare string or bytes, which reads faster than an array or a dict. The shuffle is the
default one, in groups of 256 adjacent samples. `TokensLoader` cuts a stream of tokens anywhere and
keeps no sample boundaries, so it does another job: see `lit_tokens`.

By default it decodes samples in batches. That is turned off for bytes and in workers, where it is
about three times as fast without.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from litdata import StreamingDataset
from litdata.streaming import Cache

from benchmarks.harness.columns import BYTES, TOKENS, storable
from benchmarks.harness.task import Task


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    found = (value for table in tables for value in storable(table, table.column_names[0]))
    store(found, out, chunk_bytes="64MB", compression="zstd" if compress else None)


def store(found: Iterable[Any], out: str, **options: Any) -> None:
    """With the writer that `litdata.optimize` runs in its workers."""
    Path(out).mkdir(parents=True)
    cache = Cache(out, **options)
    for index, value in enumerate(found):
        cache[index] = value
    cache.done()
    cache.merge()


def samples(task: Task) -> Iterator[Any]:
    os.environ.update(WORLD_SIZE=str(task.ranks), GLOBAL_RANK=str(task.rank))
    batch_decode = 0 if task.workers or task.column == BYTES else "auto"
    dataset = StreamingDataset(
        task.location, cache_dir=task.cache, shuffle=True, seed=task.seed, batch_decode=batch_decode
    )
    if task.column == TOKENS:
        dtype = np.dtype(task.dtype)
        for sample in dataset:
            yield np.frombuffer(sample, dtype)
    elif task.column == BYTES:
        # It may give a view of the mapped file, which has not been read and cannot leave a worker.
        yield from map(bytes, dataset)
    else:
        yield from dataset


def by_index(task: Task) -> Callable[[int], Any]:
    return StreamingDataset(task.location, cache_dir=task.cache).__getitem__
