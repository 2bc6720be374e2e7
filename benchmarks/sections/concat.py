"""`concat` 8 x 2,048 batches of int64 `input_ids` alone, in tokens a CPU second.

LitData's `TokensLoader` shuffles rows that were cut once, when it was written. shardfmt shuffles
the samples and cuts them anew. Each token must come as often as the corpus has it, but LitData may
leave out the end of each chunk.
"""

from benchmarks.contenders import OURS, TOKENS_LOADER
from benchmarks.suite.bench import Bench
from benchmarks.suite.race import Race, run_all
from benchmarks.suite.results import Result


def prepare(bench: Bench) -> None:
    for race in _races(bench):
        race.prepare(bench)


def measure(bench: Bench) -> Result:
    return run_all(bench, _races(bench), "Concat", "Millions of tokens a CPU second.", 1e6)


def _races(bench: Bench) -> list[Race]:
    return [
        Race(
            f"Concat, {kind} rows",
            f"{kind.title()} rows",
            "concat",
            dict.fromkeys([OURS, TOKENS_LOADER], bench.tokens(kind)),
            target=1,
        )
        for kind in ("short", "long")
    ]
