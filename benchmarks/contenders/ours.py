"""shardfmt, with its defaults: compressed, with ids, and with all the columns of the corpus.

Unlike the peers, it decompresses and checks every block in every epoch. On local files it gets no
cache, so it never reuses a plan. This uses only the public API, so that it runs on a baseline too.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import pyarrow as pa

import shardfmt
from benchmarks.contenders.batching import consumed
from benchmarks.harness import pictures
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task
from shardfmt import Pack, Pad, StreamingDataLoader, StreamingDataset


def write(tables: Iterable[pa.Table], out: str, compress: bool) -> None:
    options: dict[str, Any] = {} if compress else {"compression": "none"}
    with shardfmt.Writer(out, **options) as writer:
        for table in tables:
            writer.write_batch(table)


def dataset(task: Task, cache_limit: int | None = None, **options: Any) -> StreamingDataset:
    options |= {"batch_size": BATCH_SIZE, "cache": task.cache or False}
    if task.form == "packed":
        options["layout"] = Pack(SEQ_LEN, pad_id=task.pad_id)
    elif task.form == "concat":
        options["layout"] = Pack(SEQ_LEN, strategy="concat", keys=["input_ids"], pad_id=task.pad_id)
    elif task.form == "padded":
        options |= {"layout": Pad(pad_id=task.pad_id), "batch_size": task.group}
    else:
        options |= {"layout": None, "batch_size": task.group, "columns": [task.column]}
    if task.window_size:
        options["window_size"] = task.window_size
    if cache_limit:
        options["cache"] = shardfmt.Cache(task.cache, limit=cache_limit)
    place = {"rank": task.rank, "world_size": task.ranks}
    return StreamingDataset(task.location, shuffle=True, seed=task.seed, **place, **options)


def loader(task: Task, cache_limit: int | None = None) -> StreamingDataLoader:
    return StreamingDataLoader(dataset(task, cache_limit), num_workers=task.workers)


packed = concat = padded = loader


def samples(task: Task) -> Iterator[Any]:
    return map(itemgetter(task.column), dataset(task))


def groups(task: Task) -> Iterator[list[Any]]:
    return map(itemgetter(task.column), loader(task))


def images(task: Task) -> Iterator[Any]:
    decoding = dataset(task, transform=lambda sample: pictures.decoded(sample[task.column]))
    return consumed(StreamingDataLoader(decoding, num_workers=task.workers))


def by_index(task: Task) -> Callable[[int], Any]:
    data = shardfmt.open(task.location, cache=task.cache)
    return lambda index: data[index][task.column]
