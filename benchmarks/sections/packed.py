"""Best-fit 8 x 2,048 batches of three int64 tensors, in real tokens a CPU second, without workers.

Each file is tokenised once, and every contender stores those very ids. The peers read the tokens
alone, uncompressed, as they would from a warm cache of their own, and share one greedy NumPy
packer. Fill is real tokens over all places in the rows. Size is that of all files, against MDS
with zstd and the same columns, and against a --baseline.
"""

from statistics import median

from benchmarks.contenders import (
    BASELINE,
    DECODE,
    FLOOR,
    HF_CUSTOM,
    MDS_ZSTD,
    OURS,
    OURS_UNCOMPRESSED,
    PEERS,
)
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, run_all
from benchmarks.harness.report import Ratio, Result, table, times
from benchmarks.harness.task import SEQ_LEN

CONTENDERS = (*PEERS, HF_CUSTOM, FLOOR, DECODE)
_TARGETS = {"short": 6, "long": 1.4}
_UNCOMPRESSED_TARGETS = {"short": 9, "long": 3}
_MOST_OVER_BASELINE = 1.05
_LEAST_FILL = 0.995
_MOST_EXTRA_BYTES = 20


def prepare(bench: Bench) -> None:
    for race in _races(bench):
        race.prepare(bench)
        bench.write(race.entries[OURS], [MDS_ZSTD], all_columns=True)


def measure(bench: Bench) -> Result:
    races = _races(bench)
    result = run_all(bench, races, "Packed batches", "Millions of tokens a CPU second.", 1e6)
    for race in races:
        target = _UNCOMPRESSED_TARGETS[race.entries[OURS].name]
        best = max(PEERS, key=lambda each, speeds=race.speeds: median(speeds[each]))
        speeds = race.speeds[OURS_UNCOMPRESSED], race.speeds[best]
        result.draw(Ratio.of(f"{race.work}, uncompressed", best, *speeds, target))
    columns = [_fill_and_size(bench, race, result) for race in races]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    result.text.append(table(["", *(race.heading for race in races)], rows))
    return result


def _races(bench: Bench) -> list[Race]:
    return [
        Race(
            f"Packed, {corpus} rows",
            f"{corpus.title()} rows",
            "packed",
            dict.fromkeys(
                [OURS, OURS_UNCOMPRESSED, *bench.references, *CONTENDERS], bench.tokens(corpus)
            ),
            target,
        )
        for corpus, target in _TARGETS.items()
    ]


def _fill_and_size(bench: Bench, race: Race, result: Result) -> dict[str, str]:
    """Judge a race's fill and stored size, and return its column of the second table."""
    data = race.entries[OURS]
    tokens, speeds = bench.tally(data).tokens, {e: median(s) for e, s in race.speeds.items()}
    fills = {each: tokens / (race.counts[each]["rows"] * SEQ_LEN) for each in (OURS, *PEERS)}
    fill, greedy = fills.pop(OURS), max(fills.values())
    result.judge(
        f"Fill, {data.name} rows", f"{fill:.2%}", f"{_LEAST_FILL:.1%}", fill >= _LEAST_FILL
    )
    ours, theirs = (bench.stored_bytes(data, each) for each in (OURS, MDS_ZSTD))
    extra = (ours - theirs) / data.samples
    work = f"Bytes a sample over MDS with zstd, {data.name} rows"
    result.judge(work, f"{extra:+.1f}", f"at most +{_MOST_EXTRA_BYTES}", extra <= _MOST_EXTRA_BYTES)
    if BASELINE in speeds:
        sizes, work = ([ours], [bench.stored_bytes(data, BASELINE)]), f"Size, {data.name} rows"
        result.at_most(Ratio.of(work, BASELINE, *sizes, _MOST_OVER_BASELINE))
    return {
        "Samples, and their mean tokens": f"{data.samples:,}, {tokens / data.samples:,.0f}",
        "shardfmt's share of the floor": f"{speeds[OURS] / speeds[FLOOR]:.0%}",
        "The floor over the fastest peer": times(speeds[FLOOR] / max(map(speeds.get, PEERS))),
        "Fill with best-fit, and with the greedy packer": f"{fill:.2%}, {greedy:.0%}",
        "MB stored, and by MDS with zstd": f"{ours / 1e6:.1f}, {theirs / 1e6:.1f}",
    }
