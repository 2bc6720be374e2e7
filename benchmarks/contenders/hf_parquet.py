"""Hugging Face datasets, streaming Parquet with page checksums.

The Arrow format with batched iteration avoids Python lists of tokens. The shuffle has the default
buffer, filled from one file at a time: interleaving files, the default, is three times as slow.
"""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import IterableDataset
from pyarrow.dataset import ParquetFragmentScanOptions

from benchmarks.columns import token_arrays
from benchmarks.packer import Batch, Tokens, pack
from benchmarks.task import Task

_FILE = "train.parquet"


def write(table: pa.Table, out: str, compress: bool) -> None:
    Path(out).mkdir(parents=True)
    pq.write_table(
        table,
        Path(out, _FILE),
        row_group_size=1000,
        compression="zstd" if compress else "none",
        write_page_checksum=True,
    )


def samples(task: Task) -> Iterator[Tokens]:
    checked = ParquetFragmentScanOptions(page_checksum_verification=True)
    dataset = IterableDataset.from_parquet(
        f"{task.location}/{_FILE}", fragment_scan_options=checked
    )
    shuffled = dataset.with_format("arrow").shuffle(seed=task.seed, max_buffer_input_shards=1)
    for table in shuffled.iter(256):
        yield from token_arrays(table)


def batches(task: Task) -> Iterator[Batch]:
    return pack(samples(task), task)
