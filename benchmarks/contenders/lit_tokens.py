"""LitData's `TokensLoader`: uncompressed tokens, cut into rows anywhere, with no checksums.

The rows are NumPy arrays in the narrow stored type, and are widened a batch at a time, without a
DataLoader. It leaves out the end of each chunk that fills no row.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch
from litdata import StreamingDataset, TokensLoader

from benchmarks.contenders.batching import Batch
from benchmarks.contenders.lit import store
from benchmarks.harness.columns import token_arrays
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task

CHUNK_TOKENS = SEQ_LEN * 8012  # As in its README.


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    found = (tokens for table in tables for tokens in token_arrays(table))
    store(found, out, chunk_size=CHUNK_TOKENS, item_loader=TokensLoader())


def concat(task: Task) -> Iterator[Batch]:
    loader, rows = TokensLoader(block_size=SEQ_LEN), []
    for row in StreamingDataset(task.location, item_loader=loader, shuffle=True, seed=task.seed):
        rows.append(row)
        if len(rows) == BATCH_SIZE:
            yield _batch(rows)
            rows = []
    if rows:
        yield _batch(rows)


def _batch(rows: list[np.ndarray]) -> Batch:
    wide = np.concatenate(rows).astype(np.int64)
    return {"input_ids": torch.from_numpy(wide.reshape(-1, SEQ_LEN))}
