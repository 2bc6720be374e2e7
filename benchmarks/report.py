"""Results and targets, as Markdown."""

import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.harness import Measured
from benchmarks.task import BATCH_SIZE, SEQ_LEN

_SHORT_BELOW = 512
_SPEED_TARGETS = {"short": 5.0, "long": 1.5}
_FILL_TARGET = 0.995
_EXTRA_BYTES_PER_SAMPLE = 20


@dataclass(frozen=True)
class Result:
    name: str
    samples: int
    tokens: int
    our_bytes: int
    mds_bytes: int
    measured: list[Measured]

    @property
    def kind(self) -> str:
        return "short" if self.tokens < _SHORT_BELOW * self.samples else "long"

    def speed(self, each: Measured) -> float:
        return median(self.tokens / seconds for seconds in each.cpu)

    def fill(self, each: Measured) -> float:
        return self.tokens / (each.rows * SEQ_LEN)

    def having(self, role: str) -> list[Measured]:
        return [each for each in self.measured if each.contender.role == role]


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    model = next(models, platform.processor() or platform.machine())
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}"


def markdown(results: Sequence[Result], tokenizer: str) -> str:
    sections = [f"# Packed {BATCH_SIZE} x {SEQ_LEN} batches from local disk"]
    for result in results:
        sections += [
            f"## {result.name}",
            f"{result.samples:,} samples and {result.tokens:,} tokens: {result.kind} rows, "
            f"of {result.tokens / result.samples:,.0f} tokens on average.",
            _speeds(result),
            _targets(result),
        ]
    measured = results[0].measured
    versions = {
        ", ".join(map(" ".join, each.versions.items())): None for each in measured if each.versions
    }
    facts = [machine(), f"Tokeniser {tokenizer}, {len(measured[0].cpu)} repeats", *versions]
    return "\n\n".join([*sections, "## Setup", "\n".join(f"- {fact}" for fact in facts)])


def _speeds(result: Result) -> str:
    [ours] = result.having("ours")
    rows = [
        [
            each.contender.label + (" (reference)" if each.contender.role == "reference" else ""),
            millions(result.speed(each)),
            " to ".join(millions(result.tokens / pick(each.cpu)) for pick in (max, min)),
            f"{result.speed(ours) / result.speed(each):.2f}x",
            f"{result.fill(each):.2%}" if each.rows else "",
        ]
        for each in result.measured
    ]
    return table(["Contender", "Median tokens / CPU s", "Range", "shardfmt is", "Fill"], rows)


def _targets(result: Result) -> str:
    [ours], peers = result.having("ours"), result.having("peer")
    fastest = max(peers, key=result.speed)
    ratio, least = result.speed(ours) / result.speed(fastest), _SPEED_TARGETS[result.kind]
    extra = (result.our_bytes - result.mds_bytes) / result.samples
    rows = [
        [
            "Speed over the fastest peer",
            f"{ratio:.2f}x ({fastest.contender.label})",
            f"at least {least:g}x",
            verdict(ratio >= least),
        ],
        [
            "Fill",
            f"{result.fill(ours):.2%} (greedy: at best {max(map(result.fill, peers)):.2%})",
            f"at least {_FILL_TARGET:.1%}",
            verdict(result.fill(ours) >= _FILL_TARGET),
        ],
        [
            "Size over MDS with zstd",
            f"{extra:+.1f} bytes a sample ({result.our_bytes:,} against {result.mds_bytes:,})",
            f"at most +{_EXTRA_BYTES_PER_SAMPLE}",
            verdict(extra <= _EXTRA_BYTES_PER_SAMPLE),
        ],
    ]
    return table(["Measure", "shardfmt", "Target", "Outcome"], rows)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def millions(value: float) -> str:
    return f"{value / 1e6:,.1f}M"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
