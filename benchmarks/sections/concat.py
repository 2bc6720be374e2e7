"""`concat` 8 x 2,048 batches of int64 `input_ids` alone, in tokens a CPU second.

LitData's `TokensLoader` shuffles rows that were cut once, when it was written. shardfmt shuffles
the samples and cuts them anew. Each token must come as often as the corpus has it, but LitData may
leave out the end of each chunk.
"""

from benchmarks.contenders import OURS, TOKENS_LOADER
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Result

CONTENDERS = (TOKENS_LOADER,)
_TARGETS = {"short": 1, "long": 1.5}


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))


def measure(bench: Bench) -> Result:
    return run_all(bench, _races(bench), "Concat", "Millions of tokens a CPU second.", 1e6)


def _races(bench: Bench) -> list[Race]:
    return [
        Race(
            f"Concat, {corpus} rows",
            f"{corpus.title()} rows",
            "concat",
            dict.fromkeys([OURS, *bench.references, *CONTENDERS], bench.tokens(corpus)),
            target,
        )
        for corpus, target in _TARGETS.items()
    ]
