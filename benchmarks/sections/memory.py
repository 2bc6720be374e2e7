"""A reader's peak memory on ten times the data, and over twenty epochs.

One process reads whole shuffled epochs of best-fit batches, without workers. The smaller dataset is
the short corpus 4 times over, which is several windows. Memory is the peak of the process's own
pages above its imports, read every 2 ms from outside. Counting the imports would flatter the ratio.
"""

from statistics import median

from benchmarks.contenders import OURS
from benchmarks.harness import BenchmarkError, note
from benchmarks.report import table
from benchmarks.suite.bench import Bench
from benchmarks.suite.results import Result, Target, spread

_COPIES, _MOST_REPEATS, _MOST_GROWTH = 4, 3, 0.2
_BASE = "One epoch"
_CASES = {_BASE: (1, 1), "Ten times the data": (10, 1), "Twenty epochs": (1, 20)}


def prepare(bench: Bench) -> None:
    for factor, _ in _CASES.values():
        bench.write(bench.tokens("short", factor * _COPIES), [OURS])


def measure(bench: Bench) -> Result:
    note("Reader memory")
    peaks: dict[str, list[float]] = {name: [] for name in _CASES}
    for repeat in range(min(bench.repeats, _MOST_REPEATS)):
        for name, (factor, epochs) in _CASES.items():
            peaks[name].append(_peak(bench, factor * _COPIES, epochs, repeat))
    result, rows = Result("Reader memory", figures={"Peak MB": peaks}), []
    for name, (factor, epochs) in _CASES.items():
        tokens = bench.tally(bench.tokens("short", factor * _COPIES)).tokens
        rows.append([name, f"{epochs} x {tokens / 1e6:,.0f}M", spread(peaks[name])])
        if name != _BASE:
            growth = median(peaks[name]) / median(peaks[_BASE]) - 1
            found = f"{growth:+.0%} ({median(peaks[_BASE]):.0f} to {median(peaks[name]):.0f} MB)"
            work, target = f"Memory, {name.lower()}", f"within {_MOST_GROWTH:.0%}"
            result.targets.append(Target(work, found, target, growth <= _MOST_GROWTH))
    result.text.append(table(["", "Tokens read", "Peak MB above the imports"], rows))
    return result


def _peak(bench: Bench, copies: int, epochs: int, seed: int) -> float:
    data = bench.tokens("short", copies)
    with bench.sessions.open(OURS) as session:
        task = bench.task(data, OURS, seed=seed)
        tokens, peak = session.watch("probes.read_epochs", task=task, epochs=epochs)
    if tokens != (expected := epochs * bench.tally(data).tokens):
        raise BenchmarkError(f"{epochs} epochs gave {tokens:,} tokens, not {expected:,}.")
    return peak
