"""Packed batches of short rows through a DataLoader with 2 workers, by the wall clock.

The peers pack in their workers, which build and send only narrow integers. The main process widens
them, as shardfmt's does. Starting the workers is timed too, so the corpus is repeated 16 times,
each in a new order. MDS, WebDataset and streaming Parquet take seconds over one copy and read that.
"""

from benchmarks.contenders import HF_ARROW, LITDATA, OURS, PEERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = (OURS, *PEERS)
COPIES = 16


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    caption = "Millions of tokens a second, by the wall clock."
    return run_all(bench, _races(bench), "Packed batches through 2 workers", caption, 1e6)


def _races(bench: Bench) -> list[Race]:
    entries = {
        each: bench.tokens("short", COPIES if each in (OURS, LITDATA, HF_ARROW) else 1)
        for each in CONTENDERS
    }
    work = "Packed, 2 workers, wall clock"
    return [Race(work, "Short rows", "packed", entries, target=3, clock="wall", workers=2)]
