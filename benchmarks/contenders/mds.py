"""MDS (mosaicml-streaming).

Tokens are stored as `bytes`, which is smaller and faster than `ndarray`. MDS checks hashes only as
it downloads or unpacks a shard, so there are none to check on unpacked local shards.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from streaming import MDSWriter, StreamingDataset

from benchmarks.columns import TOKENS, token_arrays
from benchmarks.packer import Batch, Tokens, pack
from benchmarks.task import BATCH_SIZE, Task

_ENCODINGS = {"string": "str", "large_string": "str", "int64": "int", "double": "float64"}
# MDS reads ahead eight batches of samples. With few, its threads sleep and poll all the time.
# From S3 only the first batch is timed, which comes sooner with the batch size its docs advise.
_SAMPLES_PER_BATCH = 1024


def write(table: pa.Table, out: str, compress: bool) -> None:
    write_all([table], out, compress)


def write_all(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    rest = iter(tables)
    first = next(rest)
    others = first.drop_columns(TOKENS)
    columns = {name: _encoding(others[name]) for name in others.column_names} | {TOKENS: "bytes"}
    with MDSWriter(out=out, columns=columns, compression="zstd" if compress else None) as writer:
        for table in chain([first], rest):
            values = table.drop_columns(TOKENS).to_pydict()
            for index, tokens in enumerate(token_arrays(table)):
                sample = {name: column[index] for name, column in values.items()}
                writer.write(sample | {TOKENS: tokens.tobytes()})


def samples(task: Task) -> Iterator[Tokens]:
    dataset = StreamingDataset(
        remote=task.location if task.cache else None,
        local=task.cache or task.location,
        shuffle=True,
        shuffle_seed=task.seed,
        batch_size=BATCH_SIZE if task.cache else _SAMPLES_PER_BATCH,
    )
    dtype = np.dtype(task.dtype)
    return (np.frombuffer(sample[TOKENS], dtype) for sample in dataset)


def batches(task: Task) -> Iterator[Batch]:
    return pack(samples(task), task)


def _encoding(column: pa.ChunkedArray) -> str:
    return "json" if column.null_count else _ENCODINGS.get(str(column.type), "json")
