"""Decoded JPEGs through 2 and 8 workers, in images a CPU second of all processes.

The pictures are made up, with 500 x 375 pixels in about 100 KB. In every contender's workers, the
same function decodes and crops them, and 32 make a tensor of bytes. The peers stack theirs with
torch's `default_collate`, straight into shared memory. The main process copies each batch once, as
it would for a GPU. Decoding is most of the work, so all contenders are close.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = (OURS, *PEERS)
REPEATS = 3


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    caption = f"Images a CPU second, of {bench.jpegs().samples:,} in all."
    return run_all(bench, _races(bench), "Decoded JPEGs", caption, 1)


def _races(bench: Bench) -> list[Race]:
    entries = dict.fromkeys(CONTENDERS, bench.jpegs())
    return [
        Race(f"Decoded JPEGs, {n} workers", f"{n} workers", "images", entries, 1, workers=n)
        for n in (2, 8)
    ]
