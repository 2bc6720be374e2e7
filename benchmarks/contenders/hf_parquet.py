"""Hugging Face datasets, streaming Parquet with page checksums.

The Arrow format with batched iteration avoids Python lists of tokens. The shuffle has the default
buffer. For speed it is filled from one file at a time: interleaving files, the default, is three
times as slow. For the quality of the shuffle, the default is kept.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import IterableDataset
from pyarrow.dataset import ParquetFragmentScanOptions

from benchmarks.contenders.batching import reader_of
from benchmarks.harness.columns import values
from benchmarks.harness.task import Task
from benchmarks.harness.verify import stretches

_LARGE_SAMPLE = 50_000
_REACH = 0.02


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    Path(out).mkdir(parents=True)
    for number, table in enumerate(tables):
        pq.write_table(
            table,
            Path(out, f"{number:05d}.parquet"),
            row_group_size=100 if table.nbytes > _LARGE_SAMPLE * len(table) else 1000,
            compression="zstd" if compress else "none",
            write_page_checksum=True,
        )


def samples(task: Task) -> Iterator[object]:
    yield from _shuffled(task, max_buffer_input_shards=1)


def at(task: Task, starts: list[int], count: int) -> list[list[int]]:
    """It cannot skip, so the places are moved into the first 2% of the epoch."""
    near = [int(start * _REACH) + n * count for n, start in enumerate(starts)]
    return stretches(_shuffled(task), near, count)


def _shuffled(task: Task, **options: int) -> Iterator[object]:
    reader, readers = reader_of(task)
    files = [str(path) for path in sorted(Path(task.location).iterdir())][reader::readers]
    checked = ParquetFragmentScanOptions(page_checksum_verification=True)
    dataset = IterableDataset.from_parquet(files, fragment_scan_options=checked)
    shuffled = dataset.with_format("arrow").shuffle(seed=task.seed, **options)
    return chain.from_iterable(values(table, task.column) for table in shuffled.iter(256))
