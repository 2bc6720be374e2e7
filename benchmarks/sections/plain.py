"""The short samples one at a time, in samples a CPU second: as a string, and as an array of tokens.

Every contender reads that one column, and the consumer takes its value. shardfmt also builds a
dict with each sample's id and index. The peers hand over the bare value where that is faster, and
HF datasets is read in batches that are then taken apart.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = PEERS


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    caption = "Thousands of samples a CPU second."
    return run_all(bench, _races(bench), "Plain short samples", caption, 1e3)


def _races(bench: Bench) -> list[Race]:
    contenders = [OURS, *bench.references, *CONTENDERS]
    return [
        Race(f"Plain samples, {kind}", kind.title(), "samples", dict.fromkeys(contenders, data), 2)
        for kind, data in {"text": bench.text(), "tokens": bench.tokens("short")}.items()
    ]
