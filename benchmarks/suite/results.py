"""What a section has found, and the report that is made of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmarks.report import table, verdict


@dataclass(frozen=True)
class Target:
    work: str
    result: str
    target: str
    is_met: bool


@dataclass(frozen=True)
class Bar:
    """How many times as good as `peer` shardfmt is: by the medians, and in single repeats."""

    work: str
    peer: str
    ratio: float
    low: float
    high: float
    target: float | None = None

    @classmethod
    def of(
        cls,
        work: str,
        peer: str,
        over: Sequence[float],
        under: Sequence[float],
        target: float | None = None,
    ) -> "Bar":
        ratios = [a / b for a, b in zip(over, under, strict=True)]
        return cls(work, peer, median(over) / median(under), min(ratios), max(ratios), target)


@dataclass
class Result:
    """`text` holds paragraphs and tables of Markdown, and `figures` every single measurement."""

    title: str
    text: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    seconds: float = 0

    def compare(self, bar: Bar) -> None:
        self.bars.append(bar)
        if bar.target:
            found = f"{times(bar.ratio)} ({times(bar.low)} to {times(bar.high)}) over {bar.peer}"
            self.targets.append(
                Target(bar.work, found, f"{bar.target:g}x", bar.ratio >= bar.target)
            )


def markdown(results: Mapping[str, Result]) -> str:
    targets = [
        [each.work, each.result, each.target, verdict(each.is_met)]
        for result in results.values()
        for each in result.targets
    ]
    parts = ["# Benchmarks", "Figures are medians, with the range of the repeats in brackets."]
    parts.append(table(["Work", "shardfmt", "Target", "Outcome"], targets))
    for result in results.values():
        parts += [f"## {result.title}", *result.text]
    facts = list(dict.fromkeys(fact for result in results.values() for fact in result.setup))
    facts.append("Seconds: " + ", ".join(f"{n} {r.seconds:.0f}" for n, r in results.items()))
    return "\n\n".join([*parts, "## Set-up", "\n".join(f"- {fact}" for fact in facts)])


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
