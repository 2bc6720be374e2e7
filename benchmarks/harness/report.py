"""What a section has found, and the report that is made of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

Figures = dict[str, list[float]]
"""For each thing that was measured, its value in each repeat."""


@dataclass(frozen=True)
class Target:
    work: str
    result: str
    target: str
    is_met: bool

    @property
    def verdict(self) -> str:
        return "met" if self.is_met else "**missed**"


@dataclass(frozen=True)
class Ratio:
    """shardfmt's figure over that of `other`: by the medians, and the range in single repeats."""

    work: str
    other: str
    value: float
    low: float
    high: float
    target: float | None = None

    @classmethod
    def of(
        cls,
        work: str,
        other: object,
        over: Sequence[float],
        under: Sequence[float],
        target: float | None = None,
    ) -> "Ratio":
        each = [a / b for a, b in zip(over, under, strict=True)]
        return cls(work, str(other), median(over) / median(under), min(each), max(each), target)


@dataclass
class Result:
    """`text` holds paragraphs and tables of Markdown, and `figures` every single measurement."""

    title: str
    text: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    bars: list[Ratio] = field(default_factory=list)
    figures: dict[str, dict[str, Figures]] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    repeats: int = 0
    seconds: float = 0

    def judge(self, work: str, result: str, target: str, is_met: bool) -> None:
        self.targets.append(Target(work, result, target, is_met))

    def at_least(self, ratio: Ratio) -> None:
        self._judge_ratio(ratio, "at least", ratio.value >= ratio.target)

    def at_most(self, ratio: Ratio) -> None:
        self._judge_ratio(ratio, "at most", ratio.value <= ratio.target)

    def draw(self, ratio: Ratio) -> None:
        """Put a ratio to a peer on the chart, where more is better, and judge it by any target."""
        self.bars.append(ratio)
        if ratio.target:
            self.at_least(ratio)

    def tabulate(
        self, caption: str, rows: Mapping[Any, Figures], columns: Mapping[str, tuple[str, float]]
    ) -> None:
        """Add a table of medians. `columns` gives a heading and a unit for each figure to show."""
        self.figures[caption] = {str(label): figures for label, figures in rows.items()}
        cells = (
            [str(label), *(spread(figures[name], unit) for name, (_, unit) in columns.items())]
            for label, figures in rows.items()
        )
        self.text += [caption, table(["", *(heading for heading, _ in columns.values())], cells)]

    def _judge_ratio(self, ratio: Ratio, bound: str, is_met: bool) -> None:
        shown = times(ratio.value)
        if ratio.low < ratio.high:
            shown += f" ({times(ratio.low)} to {times(ratio.high)})"
        self.judge(ratio.work, f"{shown} over {ratio.other}", f"{bound} {ratio.target:g}x", is_met)


def markdown(results: Mapping[str, Result]) -> str:
    targets = [
        [each.work, each.result, each.target, each.verdict]
        for result in results.values()
        for each in result.targets
    ]
    parts = ["# Benchmarks", "Figures are medians, with the range of the repeats in brackets."]
    parts.append(table(["Work", "shardfmt", "Target", "Outcome"], targets))
    for result in results.values():
        parts += [f"## {result.title}", *result.text]
    setup = list(dict.fromkeys(line for result in results.values() for line in result.setup))
    costs = (f"{name} {each.repeats}, {each.seconds:.0f} s" for name, each in results.items())
    setup.append(f"Repeats and time: {'; '.join(costs)}")
    return "\n\n".join([*parts, "## Set-up", "\n".join(f"- {line}" for line in setup)])


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def spread(found: Iterable[float], unit: float = 1) -> str:
    """The median and the range, in multiples of `unit`."""
    scaled = [value / unit for value in found]
    middle = number(median(scaled))
    if min(scaled) == max(scaled):
        return middle
    return f"{middle} ({number(min(scaled))} to {number(max(scaled))})"


def number(value: float) -> str:
    """With three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 or value % 1 == 0 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{number(ratio)}x"
