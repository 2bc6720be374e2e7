"""LitData, which memory-maps local chunks and has no checksums.

A sample is the bare bytes of its tokens, which reads faster than an array or a dict. The shuffle
is the default one, in groups of 256 adjacent samples. `TokensLoader` is not used: it cuts a stream
of tokens anywhere and keeps no sample boundaries, so it does another job.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from litdata import StreamingDataset
from litdata.streaming import Cache

from benchmarks.columns import token_arrays
from benchmarks.packer import Batch, Tokens, pack
from benchmarks.task import Task


def write(table: pa.Table, out: str, compress: bool) -> None:
    write_all([table], out, compress)


def write_all(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    """Stores the tokens alone, with the writer that `litdata.optimize` runs in its workers."""
    Path(out).mkdir(parents=True)
    cache = Cache(out, chunk_bytes="64MB", compression="zstd" if compress else None)
    for index, tokens in enumerate(chain.from_iterable(map(token_arrays, tables))):
        cache[index] = tokens.tobytes()
    cache.done()
    cache.merge()


def samples(task: Task) -> Iterator[Tokens]:
    dataset = StreamingDataset(task.location, cache_dir=task.cache, shuffle=True, seed=task.seed)
    dtype = np.dtype(task.dtype)
    return (np.frombuffer(sample, dtype) for sample in dataset)


def batches(task: Task) -> Iterator[Batch]:
    return pack(samples(task), task)
