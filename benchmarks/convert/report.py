"""Results and targets, as Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.report import table, verdict

OURS, ONE, TWO = "shardfmt", "1 worker", "2 workers"
FAST, SLOW = "shardfmt with fastokens", "shardfmt without fastokens"
SMALL, LARGE = "The input", "Ten times the input"

TITLES = {
    "records": "JSONL to shards",
    "cores": "Two cores against one",
    "memory": "Peak memory",
    "chats": "Chats",
}
_UNITS = {"records": "MB / CPU s", "cores": "MB / s", "memory": "MB", "chats": "M tokens / CPU s"}
_LEAST = {OURS: 1.5, TWO: 1.7, FAST: 8.0, SLOW: 1.3}
_MOST = {LARGE: 1.2}


@dataclass(frozen=True)
class Run:
    cpu: float
    wall: float
    count: int
    """The records of the output, or for chats its tokens."""
    memory: int
    digest: str | None = None


@dataclass(frozen=True)
class Race:
    kind: str
    name: str
    size: int
    runs: dict[str, list[Run]]
    """By label. The others are measured against the last."""

    def figures(self, label: str) -> list[float]:
        return [self._figure(run) / 1e6 for run in self.runs[label]]

    def _figure(self, run: Run) -> float:
        if self.kind == "memory":
            return run.memory
        work = run.count if self.kind == "chats" else self.size
        return work / (run.wall if self.kind == "cores" else run.cpu)


def markdown(
    races: list[Race], machine: str, tokenizer: str, versions: dict[str, dict[str, str]]
) -> str:
    targets = [row for race in races for row in _targets(race)]
    sections = ["# Conversion", table(["Measure", "Ratio", "Target", "Outcome"], targets)]
    for race in races:
        rows = [
            [label, *(f"{pick(race.figures(label)):,.2f}" for pick in (median, min, max))]
            for label in race.runs
        ]
        header = ["", f"Median {_UNITS[race.kind]}", "Lowest", "Highest"]
        sections += [f"## {TITLES[race.kind]}: {race.name}", _input(race), table(header, rows)]
    repeats = len(races[0].runs[OURS])
    used = (", ".join(map(" ".join, each.items())) for each in versions.values())
    facts = [machine, f"Tokeniser {tokenizer}, {repeats} repeats", *used]
    return "\n\n".join([*sections, "## Setup", "\n".join(f"- {fact}" for fact in facts)])


def _input(race: Race) -> str:
    count = list(race.runs.values())[-1][0].count
    held = "tokens, with equal ids in every run" if race.kind == "chats" else "records"
    return f"{race.size / 1e6:,.1f} MB of input, {count:,} {held}."


def _targets(race: Race) -> Iterator[list[str]]:
    *labels, base = race.runs
    if race.kind == "chats" and FAST not in labels:
        yield [f"Chats: {FAST}", "", f"at least {_LEAST[FAST]:g}x", "not installed"]
    for label in labels:
        ratio = median(race.figures(label)) / median(race.figures(base))
        if label in _MOST:
            target, is_met = f"at most {_MOST[label]:g}x", ratio <= _MOST[label]
        else:
            target, is_met = f"at least {_LEAST[label]:g}x", ratio >= _LEAST[label]
        measure = f"{TITLES[race.kind]} ({race.name}): {label} / {base}"
        yield [measure, f"{ratio:.2f}x", target, verdict(is_met)]
