"""What only shardfmt does in its process. Arguments and results are JSON."""

import sys
import threading
import time
from collections import defaultdict, deque
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.task import SEQ_LEN, Task
from shardfmt import Pack, ShardfmtError, StreamingDataLoader, StreamingDataset
from shardfmt.plan.state import Position

Fields = dict[str, Any]


def resume(task: Fields, layout: str, repeats: int) -> dict[str, list[float]]:
    """The seconds to build the dataset, and from there to a fresh and to a resumed first batch."""
    wanted, seconds = Task(**task), defaultdict(list)
    loader = StreamingDataLoader(_dataset(wanted, layout))
    batches = iter(loader)
    deque(islice(batches, len(loader) * 9 // 10), 0)
    state, expected = loader.state_dict(), _tokens(next(batches))
    deque(batches, 0)
    for repeat in range(repeats):
        for turn in sorted(["fresh", "resumed"], reverse=repeat % 2 == 1):
            began = time.perf_counter()
            loader = StreamingDataLoader(_dataset(wanted, layout))
            built = time.perf_counter()
            if turn == "resumed":
                loader.load_state_dict(state)
            batch = next(batches := iter(loader))
            seconds[turn].append(time.perf_counter() - built)
            seconds["build"].append(built - began)
            if turn == "resumed" and _tokens(batch) != expected:
                raise ValueError("The resumed batch is not the one that followed the state.")
            del batches
            _wait_for_threads()
    return seconds


def read_epochs(task: Fields, epochs: int) -> int:
    """The number of tokens in these epochs of one loader."""
    wanted = Task(**task)
    loader = ours.batches(wanted)
    return sum(
        int(np.count_nonzero(batch["input_ids"].numpy() != wanted.pad_id))
        for _ in range(epochs)
        for batch in loader
    )


def first_plan(task: Fields, layout: str) -> dict[str, float]:
    """What it costs until a dataset without shards opens its first one. A process calls it once."""
    wanted, opened, reached = Task(**task), [], []

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(wanted.location):
            if "/shards/" in str(arguments[0]):
                reached.append((time.perf_counter(), time.process_time(), len(opened)))
            opened.append(arguments[0])

    sys.addaudithook(audit)
    wall, cpu = time.perf_counter(), time.process_time()
    loader = StreamingDataLoader(_dataset(wanted, layout))
    try:
        next(iter(loader))
    except ShardfmtError:
        if not reached:
            raise
    ended, used, requests = reached[0]
    return {"wall": ended - wall, "cpu": used - cpu, "requests": requests, "batches": len(loader)}


def batches_by_rank(task: Fields) -> list[int]:
    """Deals every rank's best-fit rows, and raises unless each row is dealt once."""
    wanted = Task(**task)
    dataset = ours.dataset(wanted)
    blend, batches = dataset._pipeline.blend, []
    dealt = np.zeros(blend.rows, np.int64)
    for rank in range(wanted.ranks):
        share = dataset._cluster.share(blend, Position(), rank, wanted.ranks)
        batches.append(0)
        for steps in share.steps(2**16):
            turns, filler = share.deal.turns(rank, steps)
            np.add.at(dealt, share.lanes.positions(turns)[~filler], 1)
            batches[-1] += int(np.count_nonzero(share.deal.sizes(steps)))
    if (dealt != 1).any():
        raise ValueError(f"{np.count_nonzero(dealt != 1):,} rows were not dealt exactly once.")
    return batches


def _dataset(task: Task, layout: str) -> StreamingDataset:
    if layout == "plain":
        return ours.plain(task)
    return ours.dataset(task, layout=Pack(SEQ_LEN, strategy=layout, pad_id=task.pad_id))


def _tokens(batch: dict[str, Any]) -> list[list[int]]:
    return [row.tolist() for row in batch["input_ids"]]


def _wait_for_threads() -> None:
    """What a loader was decoding ahead must not slow the next trial."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(0.5)
