"""shardfmt, with its defaults: compressed, with ids, and with all the columns of the corpus.

Unlike the peers, it decompresses and checks every block in every epoch. On local files it gets no
cache, so it never reuses a plan.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import pyarrow as pa

import shardfmt
from benchmarks.packer import Batch
from benchmarks.task import BATCH_SIZE, SEQ_LEN, Task
from shardfmt import Pack, StreamingDataLoader, StreamingDataset


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    with shardfmt.Writer(out) as writer:
        for table in tables:
            writer.write_batch(table)


def batches(task: Task) -> Iterable[Batch]:
    return StreamingDataLoader(dataset(task), num_workers=task.workers)


def concat(task: Task) -> Iterable[Batch]:
    layout = Pack(SEQ_LEN, strategy="concat", keys=["input_ids"], pad_id=task.pad_id)
    return StreamingDataLoader(dataset(task, layout=layout))


def samples(task: Task) -> Iterator[Any]:
    return map(itemgetter(task.column), plain(task))


def groups(task: Task) -> Iterator[list[Any]]:
    return map(itemgetter(task.column), StreamingDataLoader(plain(task), num_workers=task.workers))


def by_index(task: Task) -> Callable[[int], Any]:
    data = shardfmt.open(task.location, cache=task.cache)
    return lambda index: data[index][task.column]


def plain(task: Task) -> StreamingDataset:
    return dataset(task, layout=None, batch_size=task.group, columns=[task.column])


def dataset(task: Task, **options: Any) -> StreamingDataset:
    """Best-fit rows, unless `options` say otherwise."""
    usual = {
        "batch_size": BATCH_SIZE,
        "layout": Pack(SEQ_LEN, pad_id=task.pad_id),
        "cache": task.cache or False,
        "rank": task.rank,
        "world_size": task.ranks,
    }
    if task.window_size:
        usual["window_size"] = task.window_size
    return StreamingDataset(task.location, shuffle=True, seed=task.seed, **usual | options)
