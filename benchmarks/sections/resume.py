"""The first batch after resuming at 90% of an epoch, against a fresh start, by the wall clock.

The data is the short corpus 16 times over, on local disk. The state comes from really reading 90%
of the epoch, and each resumed batch must equal the one that followed it then. The time runs from
loading the state to the first batch. Building the dataset object comes before and is the same on
both sides, so it is left out of the ratio, which it would pull towards 1.
"""

from statistics import median

from benchmarks.contenders import OURS
from benchmarks.harness import note
from benchmarks.report import table
from benchmarks.sections.loader import COPIES
from benchmarks.suite.bench import Bench, cache_pages
from benchmarks.suite.results import Result, Target, spread, times

_MOST_RATIO = 1.5
_COLUMNS = {"build": "Building the dataset", "fresh": "A fresh start", "resumed": "Resumed at 90%"}


def prepare(bench: Bench) -> None:
    bench.write(bench.tokens("short", COPIES), [OURS])


def measure(bench: Bench) -> Result:
    note("Resuming")
    data, result, rows = bench.tokens("short", COPIES), Result("Resuming"), []
    cache_pages(bench.folder(data, OURS))
    for layout in ("best-fit", "plain"):
        with bench.sessions.open(OURS) as session:
            task = bench.task(data, OURS)
            found = session.call("probes.resume", task=task, layout=layout, repeats=bench.repeats)
        ratio = median(found["resumed"]) / median(found["fresh"])
        work, target = f"Resume at 90%, {layout}", f"at most {_MOST_RATIO}x"
        result.targets.append(
            Target(work, f"{times(ratio)} a fresh start", target, ratio <= _MOST_RATIO)
        )
        result.figures[work] = found
        rows.append([layout, *(spread(found[name], 1e-3) for name in _COLUMNS)])
    caption = f"Milliseconds to the first batch, on {data.samples:,} short samples."
    result.text += [caption, table(["", *_COLUMNS.values()], rows)]
    return result
