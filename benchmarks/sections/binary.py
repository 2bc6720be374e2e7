"""1 GB of 100 KB binary samples, in samples a CPU second of all processes, with 0 to 8 workers.

The bytes are random, so they compress no better than images do. A batch is a list of 32 `bytes`.
Workers are forked for each epoch, and send their batches through torch's DataLoader.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = (OURS, *PEERS)


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    caption = f"Thousands of samples a CPU second, of {bench.blobs().samples:,} in all."
    return run_all(bench, _races(bench), "100 KB binary samples", caption, 1e3)


def _races(bench: Bench) -> list[Race]:
    entries = dict.fromkeys(CONTENDERS, bench.blobs())
    return [
        Race(f"100 KB samples, {n} workers", f"{n} workers", "groups", entries, target, workers=n)
        for n, target in {0: 1, 2: 1, 8: None}.items()
    ]
