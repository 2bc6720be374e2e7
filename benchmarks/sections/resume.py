"""The first batch after resuming at 90% of an epoch, against a fresh start, by the wall clock.

The data is the short corpus 16 times over, on local disk. The state comes from really reading 90%
of the epoch, and each resumed batch must equal the one that followed it then. The time runs from
loading the state to the first batch. Building the dataset object comes before and is the same on
both sides, so it is left out of the ratio, which it would pull towards 1.
"""

import threading
import time
from collections import deque
from itertools import islice
from types import ModuleType
from typing import Any

from benchmarks.contenders import OURS
from benchmarks.harness import note
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.report import Figures, Ratio, Result
from benchmarks.harness.task import Task
from benchmarks.sections.loader import COPIES

CONTENDERS = (OURS,)
_MOST_RATIO = 1.5
_FRESH, _RESUMED = "a fresh start", "resumed at 90%"


def prepare(bench: Bench) -> None:
    bench.write(bench.tokens("short", COPIES), [OURS])


def measure(bench: Bench) -> Result:
    data, result, rows = bench.tokens("short", COPIES), Result("Resuming"), {}
    note(result.title)
    bench.cache_pages(data, OURS)
    for layout, form in {"Best-fit": "packed", "Plain": "groups"}.items():
        task = bench.task(data, OURS, form=form)
        found = bench.sessions.call(OURS, first_batches, task, bench.repeats)
        resumed, fresh = found[_RESUMED]["batch"], found[_FRESH]["batch"]
        result.at_most(Ratio.of(f"{layout}, {_RESUMED}", _FRESH, resumed, fresh, _MOST_RATIO))
        rows |= {f"{layout}, {start}": figures for start, figures in found.items()}
    columns = {"build": ("Building the dataset", 1e-3), "batch": ("The first batch", 1e-3)}
    result.tabulate(f"Milliseconds, on {data.samples:,} short samples.", rows, columns)
    return result


def first_batches(library: ModuleType, task: Task, repeats: int) -> dict[str, Figures]:
    """The seconds to build the dataset, and from there to a fresh and to a resumed first batch."""
    loader = library.loader(task)
    batches = iter(loader)
    deque(islice(batches, len(loader) * 9 // 10), 0)
    state, expected = loader.state_dict(), _tokens(next(batches))
    deque(batches, 0)

    def time_start(start: str, repeat: int) -> dict[str, float]:
        _wait_for_threads()
        began = time.perf_counter()
        loader = library.loader(task)
        built = time.perf_counter()
        if start == _RESUMED:
            loader.load_state_dict(state)
        batches = iter(loader)
        batch = next(batches)
        ended = time.perf_counter()
        if start == _RESUMED and _tokens(batch) != expected:
            raise ValueError("The resumed batch is not the one that followed the state.")
        return {"build": built - began, "batch": ended - built}

    return in_turn([_FRESH, _RESUMED], repeats, time_start)


def _tokens(batch: dict[str, Any]) -> list[list[int]]:
    return [row.tolist() for row in batch["input_ids"]]


def _wait_for_threads() -> None:
    """What an earlier loader was decoding ahead must not slow this one."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(0.5)
