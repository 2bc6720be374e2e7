"""The datasets, as recipes from which each contender's process makes the same tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from benchmarks.harness import pictures
from benchmarks.harness.columns import BYTES, TEXT
from benchmarks.harness.corpus import Corpus

_BLOB_SIZE, _NUMBERED_SIZE = 100_000, 1000


@dataclass(frozen=True)
class Data:
    """A dataset of `samples` samples, of which the contenders read one `column`.

    "blobs" are random bytes, which compress no better than "jpegs" do. "numbered" samples are
    pieces of the corpus's text. They and blobs start with their position.
    Any other is `copies` of the corpus.
    """

    name: str
    column: str
    samples: int
    corpus: Corpus
    copies: int = 1

    def tables(self, all_columns: bool = False) -> Iterator[pa.Table]:
        """The samples in two or more tables: each becomes a Parquet file, and workers need one."""
        if self.name == "blobs":
            return _blobs(self._split(16))
        if self.name == "jpegs":
            return (pa.table({BYTES: [*map(pictures.jpeg, n.tolist())]}) for n in self._split(16))
        if self.name == "numbered":
            return _numbered(self._split(32), self.corpus)
        table = self.corpus.read(None if all_columns and self.column != TEXT else self.column)
        if self.copies == 1:
            return map(table.take, self._split(2))
        # Each copy has an order of its own, so that no two blocks are alike. NumPy keeps
        # `RandomState` stable, so the orders are the same in the peers' venv.
        orders = (np.random.RandomState(n).permutation(len(table)) for n in range(self.copies))
        return map(table.take, orders)

    def _split(self, count: int) -> list[np.ndarray]:
        return np.array_split(np.arange(self.samples), count)


def _blobs(parts: list[np.ndarray]) -> Iterator[pa.Table]:
    for seed, numbers in enumerate(parts):
        words = np.random.PCG64(seed).random_raw((len(numbers), _BLOB_SIZE // 8))
        words[:, 0] = numbers
        yield _table(words.view(np.uint8))


def _numbered(parts: list[np.ndarray], corpus: Corpus) -> Iterator[pa.Table]:
    text = "".join(corpus.read(TEXT)[TEXT].to_pylist()).encode()
    pieces = np.frombuffer(text, np.uint8, len(text) // _NUMBERED_SIZE * _NUMBERED_SIZE)
    for numbers in parts:
        rows = pieces.reshape(-1, _NUMBERED_SIZE).take(numbers, axis=0, mode="wrap")
        rows[:, :8] = numbers.astype("<u8").view(np.uint8).reshape(-1, 8)
        yield _table(rows)


def _table(rows: np.ndarray) -> pa.Table:
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rows)]
    return pa.table({BYTES: pa.Array.from_buffers(pa.binary(), len(rows), buffers)})
