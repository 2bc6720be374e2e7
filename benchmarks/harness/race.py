"""Races: timing the contenders at the same epoch, in turn, so that drift hits all alike.

Each is first verified on a whole epoch: shardfmt in every run, and a peer when its copy of the
dataset is made. The time covers building the dataset object and a shuffled epoch, but no imports.
Files are in the page cache. A fast epoch is repeated for half a second. A peer that is still going
1.5 seconds after its first item is stopped, and the rest of its epoch is taken to go on at the rate
of the second half of that time; so its start counts once, as in a whole epoch.

Some races also show shardfmt on its NumPy path, and from the checkout that --baseline names, which
writes its own files. The NumPy path must keep 80% of the baseline's speed.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from benchmarks.contenders import BASELINE, NUMPY, OURS, Contender
from benchmarks.harness import BenchmarkError, note, trials
from benchmarks.harness.bench import Bench, in_turn, side_by_side
from benchmarks.harness.data import Data
from benchmarks.harness.report import Ratio, Result
from benchmarks.harness.sessions import Session
from benchmarks.harness.task import Form, Task

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 1.5
_LEAST_NUMPY_SPEED = 0.8


@dataclass
class Race:
    """One column of a table of speeds. They count samples of plain forms, and else real tokens.

    `entries` gives each contender's dataset. `target` is for shardfmt over the fastest peer.
    `run` fills in `speeds`, and `counts` with the items and rows of each contender's epoch.
    """

    work: str
    heading: str
    form: Form
    entries: dict[Contender, Data]
    target: float | None
    clock: str = "cpu"
    workers: int = 0
    speeds: dict[Contender, list[float]] = field(default_factory=dict)
    counts: dict[Contender, dict[str, int]] = field(default_factory=dict)

    def prepare(self, bench: Bench) -> None:
        for data in dict.fromkeys(self.entries.values()):
            bench.write(data, [each for each, its in self.entries.items() if its == data])
            bench.tally(data)
        peers = [each for each in self.entries if not each.is_ours]
        side_by_side(partial(self._verified_once, bench), peers)

    def run(self, bench: Bench) -> None:
        note(self.work)
        with ExitStack() as stack:
            sessions = {}
            for each, data in self.entries.items():
                bench.cache_pages(data, each)
                if not each.is_ours:
                    self.counts[each] = self._verified_once(bench, each)
                sessions[each] = session = stack.enter_context(bench.sessions.open(each))
                if each.is_ours and each.role != "floor":
                    self.counts[each] = self._verify(bench, each, session)
                else:  # To warm it up, as the verifying does.
                    self._speed(bench, each, session, seed=0, length=0.1)

            def measure(each: Contender, repeat: int) -> dict[str, float]:
                seed, length = 1000 * (repeat + 1), bench.options.scale**0.5
                return {"speed": self._speed(bench, each, sessions[each], seed, length)}

            found = in_turn(self.entries, bench.repeats, measure)
        self.speeds = {each: figures["speed"] for each, figures in found.items()}

    def judge(self, result: Result) -> None:
        peers, speeds = [each for each in self.entries if each.role == "peer"], self.speeds
        best = max(peers, key=lambda each: median(speeds[each]))
        result.draw(Ratio.of(self.work, best, speeds[OURS], speeds[best], self.target))
        if BASELINE in speeds:
            work, compared = f"{self.work}: the NumPy path", (speeds[NUMPY], speeds[BASELINE])
            result.at_least(Ratio.of(work, BASELINE, *compared, _LEAST_NUMPY_SPEED))

    def _task(self, bench: Bench, each: Contender, seed: int = 0) -> Task:
        return bench.task(self.entries[each], each, form=self.form, workers=self.workers, seed=seed)

    def _speed(
        self, bench: Bench, each: Contender, session: Session, seed: int, length: float
    ) -> float:
        # Workers' CPU time is known only when they have ended, so a part cannot be scaled up.
        is_whole = each.is_ours or (self.workers and self.clock == "cpu")
        seconds = session.call(
            trials.epoch_seconds,
            self._task(bench, each, seed),
            self.clock,
            least=_LEAST_SECONDS * length,
            most=None if is_whole else _MOST_SECONDS * length,
            items=0 if is_whole else self.counts[each]["items"],
        )
        data, is_plain = self.entries[each], self.form in ("samples", "groups", "images")
        return (data.samples if is_plain else bench.tally(data).tokens) / seconds

    def _verified_once(self, bench: Bench, each: Contender) -> dict[str, int]:
        def verify() -> dict[str, int]:
            with bench.sessions.open(each) as session:
                return self._verify(bench, each, session)

        name = f"verified-{each.module}-{self.form}-{self.workers}"
        return bench.remembered(self.entries[each], name, verify)

    def _verify(self, bench: Bench, each: Contender, session: Session) -> dict[str, int]:
        note(f"Verifying {each}: {self.work}")
        data, task = self.entries[each], self._task(bench, each)
        if self.form == "concat":
            return session.call(trials.check_concat, task, data.corpus)
        if self.form == "images":
            return session.call(trials.check_images, task, data)
        found, counts = session.call(trials.tally, task)
        if found != (expected := bench.tally(data)):
            raise BenchmarkError(f"{each} delivered {found}, but the data has {expected}.")
        return counts


def prepare_all(bench: Bench, races: Sequence[Race]) -> None:
    for race in races:
        race.prepare(bench)


def run_all(bench: Bench, races: Sequence[Race], title: str, caption: str, unit: float) -> Result:
    """A table with a column for each race, in multiples of `unit`."""
    result = Result(title)
    for race in races:
        race.run(bench)
        race.judge(result)
    rows = {each: {race.work: race.speeds[each] for race in races} for each in races[0].entries}
    result.tabulate(caption, rows, {race.work: (race.heading, unit) for race in races})
    return result
