"""The short samples one at a time, in samples a CPU second: as a string, and as an array of tokens.

Every contender reads that one column, and the consumer takes its value. shardfmt also builds a
dict with each sample's id and index. The peers hand over the bare value where that is faster, and
HF datasets is read in batches that are then taken apart.
"""

from benchmarks.contenders import OURS, PEERS
from benchmarks.suite.bench import Bench
from benchmarks.suite.race import Race, run_all
from benchmarks.suite.results import Result


def prepare(bench: Bench) -> None:
    for race in _races(bench):
        race.prepare(bench)


def measure(bench: Bench) -> Result:
    caption = "Thousands of samples a CPU second."
    return run_all(bench, _races(bench), "Plain short samples", caption, 1e3)


def _races(bench: Bench) -> list[Race]:
    return [
        Race(
            f"Plain samples, {kind}",
            kind.title(),
            "samples",
            dict.fromkeys([OURS, *PEERS], data),
            target=3,
        )
        for kind, data in {"text": bench.text(), "tokens": bench.tokens("short")}.items()
    ]
