"""Timing the contenders at the same job, in turn, so that drift hits all alike.

Each is first verified on a whole epoch: shardfmt in every run, and a peer when its copy of the
dataset is made. The time covers building the dataset object and a shuffled epoch, but no imports.
Files are in the page cache. A fast epoch is repeated for half a second. A peer that is still going
1.5 seconds after its first item is stopped, and the rest of its epoch is taken to go on at the rate
of the second half of that time; so its start counts once, as in a whole epoch.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from benchmarks.contenders import OURS, Contender
from benchmarks.harness import BenchmarkError, note
from benchmarks.report import table
from benchmarks.suite.bench import Bench, cache_pages
from benchmarks.suite.data import Data
from benchmarks.suite.results import Bar, Result, spread
from benchmarks.suite.sessions import Session
from benchmarks.verify import Tally

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 1.5


@dataclass
class Race:
    """`job` is one of `benchmarks.jobs`. Speeds count tokens if it packs, and else samples."""

    work: str
    heading: str
    job: str
    entries: dict[Contender, Data]
    target: float | None
    clock: str = "cpu"
    workers: int = 0
    speeds: dict[Contender, list[float]] = field(default_factory=dict)
    verified: dict[Contender, dict[str, int]] = field(default_factory=dict)

    def prepare(self, bench: Bench) -> None:
        for data in dict.fromkeys(self.entries.values()):
            bench.write(data, [each for each, its in self.entries.items() if its == data])
            bench.tally(data)
        unverified = [
            each
            for each, data in self.entries.items()
            if not each.is_ours and not bench.record(data, self._record(each)).exists()
        ]
        bench.side_by_side(unverified, partial(self._verified, bench))

    def run(self, bench: Bench) -> None:
        note(self.work)
        with ExitStack() as stack:
            libraries = {each.package: each for each in reversed(self.entries)}
            opened = {n: stack.enter_context(bench.sessions.open(e)) for n, e in libraries.items()}
            for each, data in self.entries.items():
                cache_pages(bench.folder(data, each))
                self.verified[each] = self._verified(bench, opened[each.package], each)
                if each != OURS:  # It has just been verified.
                    self._seconds(bench, opened[each.package], each, seed=0, length=0.1)
            for each, seed in _turns(list(self.entries), bench.repeats):
                seconds = self._seconds(bench, opened[each.package], each, seed, bench.scale**0.5)
                data = self.entries[each]
                size = bench.tally(data).tokens if self.job in _PACKING else data.samples
                self.speeds.setdefault(each, []).append(size / seconds)

    def bar(self) -> Bar:
        peers = [each for each in self.entries if each.role == "peer"]
        best = max(peers, key=lambda each: median(self.speeds[each]))
        return Bar.of(self.work, best.label, self.speeds[OURS], self.speeds[best], self.target)

    def _seconds(
        self, bench: Bench, session: Session, each: Contender, seed: int, length: float
    ) -> float:
        # Workers' CPU time is known only when they have ended, so a part cannot be scaled up.
        is_whole = each.is_ours or (self.workers and self.clock == "cpu")
        return session.call(
            "trials.epoch_seconds",
            module=each.module,
            job=self.job,
            task=bench.task(self.entries[each], each, seed=seed, workers=self.workers),
            clock=self.clock,
            least=_LEAST_SECONDS * length,
            most=None if is_whole else _MOST_SECONDS * length,
            items=self.verified[each]["items"],
        )

    def _record(self, each: Contender) -> str:
        return f"verified-{each.module}-{self.job}-{self.workers}"

    def _verified(self, bench: Bench, session: Session, each: Contender) -> dict[str, int]:
        if each.role == "floor":
            return {"rows": 0, "items": 0}
        verify = partial(self._verify, bench, session, each)
        if each.is_ours:
            return verify()
        return bench.kept(self.entries[each], self._record(each), verify)

    def _verify(self, bench: Bench, session: Session, each: Contender) -> dict[str, Any]:
        note(f"Verifying {each.label}: {self.work}")
        data = self.entries[each]
        asked = {"module": each.module, "task": bench.task(data, each, workers=self.workers)}
        if self.job == "concat":
            return session.call("trials.check_concat", parquet=data.parquet, **asked)
        reply = session.call("trials.tally", job=self.job, **asked)
        if (found := Tally(**reply.pop("tally"))) != (expected := bench.tally(data)):
            raise BenchmarkError(f"{each.label} delivered {found}, but the data has {expected}.")
        return reply


_PACKING = ("batches", "concat")


def run_all(bench: Bench, races: Sequence[Race], title: str, caption: str, unit: float) -> Result:
    """A table with a column for each race, in multiples of `unit`."""
    result = Result(title)
    for race in races:
        race.run(bench)
        result.compare(race.bar())
        result.figures[race.work] = {each.label: found for each, found in race.speeds.items()}
    rows = [
        [
            each.label + " (no peer)" * (each.role == "reference"),
            *(spread(race.speeds[each], unit) for race in races),
        ]
        for each in races[0].entries
    ]
    result.text += [caption, table(["", *(race.heading for race in races)], rows)]
    return result


def _turns(contenders: list[Contender], repeats: int) -> Iterator[tuple[Contender, int]]:
    """Another one goes first in each repeat. The seeds of two repeats are far apart."""
    for repeat in range(repeats):
        first = repeat % len(contenders)
        for each in contenders[first:] + contenders[:first]:
            yield each, 1000 * (repeat + 1)
