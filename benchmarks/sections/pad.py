"""Batches of 32 short samples, padded to the longest, in real tokens a CPU second, without workers.

shardfmt has `Pad()` at its defaults, and the peers share one NumPy padder. All deliver `input_ids`
and `attention_mask` as int64 tensors, which are verified to hold every sample.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = PEERS


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    return run_all(bench, _races(bench), "Padded batches", "Millions of tokens a CPU second.", 1e6)


def _races(bench: Bench) -> list[Race]:
    entries = dict.fromkeys([OURS, *bench.references, *CONTENDERS], bench.tokens("short"))
    return [Race("Padded, short rows", "Short rows", "padded", entries, target=4)]
