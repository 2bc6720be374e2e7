"""A reader's peak memory on ten times the data, and over twenty epochs.

One process reads whole shuffled epochs of best-fit batches, without workers. The smaller dataset is
the short corpus 4 times over, which is several windows. Memory is the peak of the process's own
pages above its imports, read every 2 ms from outside. Counting the imports would flatter the ratio.
The peak must not exceed that of a --baseline, with 5% allowed for noise.
"""

from types import ModuleType

from benchmarks.contenders import BASELINE, OURS, Contender
from benchmarks.harness import BenchmarkError, note
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.report import Ratio, Result
from benchmarks.harness.task import Task
from benchmarks.harness.verify import real_tokens

CONTENDERS = (OURS,)
REPEATS = 3
_MOST_GROWTH, _MOST_OVER_BASELINE = 1.2, 1.05
_BASE = "One epoch"
_COPIES_AND_EPOCHS = {_BASE: (4, 1), "Ten times the data": (40, 1), "Twenty epochs": (4, 20)}


def prepare(bench: Bench) -> None:
    for copies, _ in _COPIES_AND_EPOCHS.values():
        bench.write(bench.tokens("short", copies), [OURS, *bench.references])


def measure(bench: Bench) -> Result:
    result = Result("Reader memory")
    note(result.title)

    def peaks(each: Contender, repeat: int) -> dict[str, float]:
        cases = _COPIES_AND_EPOCHS.items()
        return {name: _peak(bench, each, *case, seed=repeat) for name, case in cases}

    found = in_turn([OURS, *bench.references], bench.repeats, peaks)
    for name, ours in found[OURS].items():
        work = f"Memory, {name.lower()}"
        if name != _BASE:
            result.at_most(Ratio.of(work, _BASE.lower(), ours, found[OURS][_BASE], _MOST_GROWTH))
        if BASELINE in found:
            earlier = found[BASELINE][name]
            result.at_most(Ratio.of(work, BASELINE, ours, earlier, _MOST_OVER_BASELINE))
    tokens = bench.tally(bench.tokens("short", _COPIES_AND_EPOCHS[_BASE][0])).tokens
    caption = f"Peak MB above the imports. One epoch has {tokens / 1e6:,.0f}M tokens."
    result.tabulate(caption, found, {name: (name, 1) for name in _COPIES_AND_EPOCHS})
    return result


def _peak(bench: Bench, each: Contender, copies: int, epochs: int, seed: int) -> float:
    data = bench.tokens("short", copies)
    with bench.sessions.open(each) as session:
        tokens, peak = session.watch(read_epochs, bench.task(data, each, seed=seed), epochs)
    if tokens != (expected := epochs * bench.tally(data).tokens):
        raise BenchmarkError(f"{epochs} epochs of {each} gave {tokens:,} tokens, not {expected:,}.")
    return peak


def read_epochs(library: ModuleType, task: Task, epochs: int) -> int:
    """The number of tokens in these epochs of one loader."""
    loader = library.loader(task)
    return sum(real_tokens(batch, task.pad_id) for _ in range(epochs) for batch in loader)
