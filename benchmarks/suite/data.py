"""The suite's datasets, as recipes from which each contender's process makes the same tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.columns import BYTES, TEXT
from benchmarks.copies import shuffled_copies

BLOB_SIZE = 100_000
NUMBERED_SIZE = 1000
_TABLES = {"blobs": 16, "numbered": 32}


@dataclass(frozen=True)
class Data:
    """One `column` of `samples` samples. `parquet` has the text or the tokens to make it from.

    "blobs" are random bytes, which compress no better than images do. "numbered" samples are pieces
    of the text that start with their position. Any other is `copies` of the Parquet file.
    """

    name: str
    column: str
    samples: int
    parquet: str
    copies: int = 1


def tables(data: Data, all_columns: bool = False) -> Iterator[pa.Table]:
    """At least two, since a table becomes a Parquet file, and each worker needs one."""
    if data.name in _TABLES:
        parts = np.array_split(np.arange(data.samples), _TABLES[data.name])
        return _blobs(parts) if data.name == "blobs" else _numbered(parts, data.parquet)
    table = pq.read_table(data.parquet, columns=None if all_columns else [data.column])
    if data.copies > 1:
        return shuffled_copies(table, data.copies)
    return (table.take(half) for half in np.array_split(np.arange(len(table)), 2))


def _blobs(parts: list[np.ndarray]) -> Iterator[pa.Table]:
    for seed, numbers in enumerate(parts):
        words = np.random.PCG64(seed).random_raw((len(numbers), BLOB_SIZE // 8))
        yield _table(words.view(np.uint8))


def _numbered(parts: list[np.ndarray], parquet: str) -> Iterator[pa.Table]:
    text = "".join(pq.read_table(parquet)[TEXT].to_pylist()).encode()
    pieces = np.frombuffer(text, np.uint8, len(text) // NUMBERED_SIZE * NUMBERED_SIZE)
    for numbers in parts:
        rows = pieces.reshape(-1, NUMBERED_SIZE).take(numbers, axis=0, mode="wrap")
        rows[:, :8] = numbers.astype("<u8").view(np.uint8).reshape(-1, 8)
        yield _table(rows)


def _table(rows: np.ndarray) -> pa.Table:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rows)]
    return pa.table({BYTES: pa.Array.from_buffers(pa.binary(), len(rows), buffers)})
