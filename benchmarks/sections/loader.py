"""Packed batches of short rows through a DataLoader with 2 workers, by the wall clock.

The peers pack in their workers, and send narrow integers, as shardfmt does. Starting the workers is
timed too, so the corpus is repeated 16 times, each in a new order. MDS, WebDataset and streaming
Parquet take seconds over one copy, and read that.
"""

from benchmarks.contenders import HF_ARROW, LITDATA, OURS, PEERS
from benchmarks.suite.bench import Bench
from benchmarks.suite.race import Race, run_all
from benchmarks.suite.results import Result

COPIES = 16


def prepare(bench: Bench) -> None:
    _race(bench).prepare(bench)


def measure(bench: Bench) -> Result:
    caption = "Millions of tokens a second, by the wall clock."
    return run_all(bench, [_race(bench)], "Packed batches through 2 workers", caption, 1e6)


def _race(bench: Bench) -> Race:
    entries = {
        each: bench.tokens("short", COPIES if each in (OURS, LITDATA, HF_ARROW) else 1)
        for each in (OURS, *PEERS)
    }
    work = "Packed, 2 workers, wall clock"
    return Race(work, "Short rows", "batches", entries, target=3, clock="wall", workers=2)
