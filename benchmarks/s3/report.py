"""Results and targets, as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.contenders import LITDATA, MDS, OURS
from benchmarks.report import millions, table, verdict
from benchmarks.s3.disk import Peak
from benchmarks.s3.measures import RANKS, TOKENS_PER_SECOND, WORKERS, Epoch, FirstBatch, Pair
from benchmarks.s3.proxy import DELAY
from benchmarks.task import BATCH_SIZE, SEQ_LEN

_LEAST_SHARE = 0.9
_MOST_FIRST_BATCH = 0.5
_MOST_FETCHED = 1.3
_LEAST_REQUEST_KIB = 512


@dataclass(frozen=True)
class Result:
    machine: str
    tokenizer: str
    versions: list[dict[str, str]]
    copies: int
    samples: int
    tokens: int
    stored_bytes: dict[str, int]
    pause: float
    paced: list[Pair]
    unthrottled: list[Pair]
    first_batches: dict[str, list[FirstBatch]]
    ranks: list[Epoch]
    two_epochs: list[Epoch]
    cache_limit: int
    peak: Peak


def markdown(result: Result) -> str:
    facts = [
        result.machine,
        f"Tokeniser {result.tokenizer}; {len(result.paced)} repeats of the cold epochs, and "
        f"{len(result.first_batches[OURS.label])} trials of the first batch",
        f"The consumer asks to sleep {result.pause * 1e6:.0f} microseconds a batch",
        *(", ".join(map(" ".join, versions.items())) for versions in result.versions),
    ]
    sections = [
        f"# Packed {BATCH_SIZE} x {SEQ_LEN} batches from S3, with {DELAY * 1000:.0f} ms a request",
        f"{result.samples:,} samples and {result.tokens:,} tokens, in {result.copies} copies.",
        _targets(result),
        "## Cold epochs",
        _epochs(result),
        "## The first batch",
        _first_batches(result),
        "## Setup",
        "\n".join(f"- {fact}" for fact in facts),
    ]
    return "\n\n".join(sections)


def _targets(result: Result) -> str:
    share = median(_shares(result.paced))
    first = {
        label: median(trial.seconds for trial in trials)
        for label, trials in result.first_batches.items()
    }
    ratios = {peer.label: first[OURS.label] / first[peer.label] for peer in (MDS, LITDATA)}
    fetched = sum(epoch.traffic.bytes for epoch in result.ranks)
    requests = sum(epoch.traffic.requests for epoch in result.ranks)
    times, kib = fetched / result.stored_bytes[OURS.label], fetched / requests / 1024
    cold, warm = (epoch.traffic for epoch in result.two_epochs)
    rows = [
        (
            f"Speed of a cold epoch at {TOKENS_PER_SECOND / 1e6:g}M tokens/s, over local disk's",
            f"{share:.1%} (unthrottled: {median(_shares(result.unthrottled)):.1%})",
            f"at least {_LEAST_SHARE:.0%}",
            share >= _LEAST_SHARE,
        ),
        *(
            (
                f"Time to the first batch, over {label}'s",
                f"{ratio:.2f}x ({first[OURS.label]:.2f} s against {first[label]:.2f} s)",
                f"at most {_MOST_FIRST_BATCH}x",
                ratio <= _MOST_FIRST_BATCH,
            )
            for label, ratio in ratios.items()
        ),
        (
            f"Bytes that {RANKS} ranks of {WORKERS} workers fetch, over the dataset's",
            f"{times:.2f}x ({_megabytes(fetched)}, of which "
            f"{_megabytes(sum(epoch.traffic.other_bytes for epoch in result.ranks))} metadata)",
            f"at most {_MOST_FETCHED}x",
            times <= _MOST_FETCHED,
        ),
        (
            "Their mean request, metadata included",
            f"{kib:,.0f} KiB ({requests:,} requests, of which "
            f"{sum(epoch.traffic.other_requests for epoch in result.ranks):,} for metadata)",
            f"at least {_LEAST_REQUEST_KIB} KiB",
            kib >= _LEAST_REQUEST_KIB,
        ),
        (
            "Data requests in a second epoch",
            f"{warm.data_requests:,} ({warm.other_requests} for metadata; "
            f"{cold.data_requests:,} in the first epoch)",
            "0",
            warm.data_requests == 0,
        ),
        (
            "Peak size of a cache limited to a tenth",
            f"{result.peak.bytes:,} bytes ({result.peak.looks:,} looks)",
            f"at most {result.cache_limit:,}",
            result.peak.bytes <= result.cache_limit,
        ),
    ]
    cells = ([measure, found, target, verdict(is_met)] for measure, found, target, is_met in rows)
    return table(["Measure", "shardfmt", "Target", "Outcome"], cells)


def _epochs(result: Result) -> str:
    rows = [
        [
            f"{consumer}, from {source}",
            _spread([epoch.seconds for epoch in epochs]),
            millions(result.tokens / median(epoch.seconds for epoch in epochs)),
            f"{median(epoch.wait_seconds for epoch in epochs):.1f}",
            f"{median(epoch.cpu_seconds for epoch in epochs):.1f}",
            f"{median(epoch.traffic.proxy_cpu_seconds for epoch in epochs):.1f}",
        ]
        for consumer, pairs in {"Paced": result.paced, "Unthrottled": result.unthrottled}.items()
        for source, epochs in {
            "local disk": [pair.local for pair in pairs],
            "S3": [pair.s3 for pair in pairs],
        }.items()
    ]
    header = ["Epoch", "Median s (range)", "Tokens / s", "Waiting, s", "CPU s", "Proxy's CPU s"]
    return table(header, rows)


def _first_batches(result: Result) -> str:
    rows = [
        [
            label,
            _spread([trial.seconds for trial in trials]),
            f"{median(trial.traffic.requests for trial in trials):.0f}",
            _megabytes(median(trial.traffic.bytes for trial in trials)),
            _megabytes(result.stored_bytes[label]),
        ]
        for label, trials in result.first_batches.items()
    ]
    return table(["Contender", "Median s (range)", "Requests by then", "Fetched", "Stored"], rows)


def _shares(pairs: Sequence[Pair]) -> list[float]:
    return [pair.local.seconds / pair.s3.seconds for pair in pairs]


def _spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
