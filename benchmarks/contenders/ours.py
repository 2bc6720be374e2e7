"""shardfmt, with its defaults, on the dataset as converted: compressed, with all its columns.

Unlike the peers, it decompresses and checks every block in every epoch.
"""

from collections.abc import Iterable
from typing import Any

from benchmarks.packer import Batch
from benchmarks.task import BATCH_SIZE, SEQ_LEN, Task
from shardfmt import Pack, StreamingDataLoader, StreamingDataset


def batches(task: Task) -> Iterable[Batch]:
    return StreamingDataLoader(dataset(task, cache=task.cache))


def dataset(task: Task, **options: Any) -> StreamingDataset:
    layout = Pack(SEQ_LEN, pad_id=task.pad_id)
    return StreamingDataset(
        task.location, batch_size=BATCH_SIZE, layout=layout, shuffle=True, seed=task.seed, **options
    )
