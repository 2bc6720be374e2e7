"""1 GB of 100 KB binary samples, in samples a CPU second of all processes, with 0 to 8 workers.

The bytes are random, so they compress no better than images do. A batch is a list of 32 `bytes`.
Workers are forked for each epoch, and send their batches through torch's DataLoader.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.suite.bench import Bench
from benchmarks.suite.race import Race, run_all
from benchmarks.suite.results import Result


def prepare(bench: Bench) -> None:
    for race in _races(bench):
        race.prepare(bench)


def measure(bench: Bench) -> Result:
    caption = f"Thousands of samples a CPU second, of {bench.blobs().samples:,} in all."
    return run_all(bench, _races(bench), "100 KB binary samples", caption, 1e3)


def _races(bench: Bench) -> list[Race]:
    return [
        Race(
            f"100 KB samples, {workers} workers",
            f"{workers} workers",
            "groups",
            dict.fromkeys([OURS, *PEERS], bench.blobs()),
            target=1 if workers < 8 else None,
            workers=workers,
        )
        for workers in (0, 2, 8)
    ]
