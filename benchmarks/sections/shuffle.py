"""The distinct classes in a global batch of 256, as a share of a perfect shuffle's.

The data is 2 GB of 1 KB samples, sorted into 100 equal classes. The ranks run one after another,
without workers. The share is the mean of 8 global batches at each of 10 places spread over an
epoch, and the range is that of the places. No sample may come twice. A perfect shuffle has 92.4
classes on average, and chance moves a mean of 80 batches by about 0.3%.

shardfmt and LitData read their way from place to place. For MDS, WebDataset and HF Arrow, the
library's own code works out the order, and the samples between are skipped. Streaming Parquet can
do neither in time, so its places lie in the first 2% of the epoch. See `at` in their modules.

Memory is the largest rank's peak of its own pages above its imports. It leaves out mapped files and
the page cache, on which MDS, LitData and HF Arrow depend: their shuffles read at random from files
that must be whole and uncompressed on local disk.
"""

from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.contenders import LITDATA, OURS, PEERS, WEBDATASET, Contender
from benchmarks.harness import BenchmarkError, note, trials
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Ratio, Result, table

CONTENDERS = (OURS, *PEERS)
REPEATS = 1  # The shuffles are seeded, so it never repeats.
_CLASSES, _GLOBAL_BATCH, _PLACES, _BATCHES = 100, 256, 10, 8
_PERFECT = _CLASSES * (1 - (1 - 1 / _CLASSES) ** _GLOBAL_BATCH)
_RANKS = {1: "1 rank", 8: "8 ranks"}
_WINDOWS = ("64MiB", "128MiB")
_BUFFER = 100_000  # With it, WebDataset takes about as much memory as shardfmt's default.
_LEAST_SHARE, _MOST_MB = 0.95, 512


@dataclass(frozen=True)
class Mixing:
    """A shuffle's share of perfect at each place, and the most memory that a rank took."""

    shares: list[float]
    megabytes: float

    @property
    def share(self) -> float:
        return mean(self.shares)


def prepare(bench: Bench) -> None:
    bench.write(bench.numbered(), CONTENDERS)


def measure(bench: Bench) -> Result:
    data, result, rows = bench.numbered(), Result("Shuffle quality"), []
    found: dict[str, dict[int, Mixing]] = {}
    entries: list[tuple[Contender, dict[str, Any]]] = [
        (OURS, {}),
        *((OURS, {"window_size": window}) for window in _WINDOWS),
        *((peer, {}) for peer in PEERS),
        (WEBDATASET, {"buffer": bench.scaled(_BUFFER)}),
    ]
    for each, options in entries:
        label = _label(each, **options)
        note(f"Shuffle quality: {label}")
        bench.cache_pages(data, each)
        found[label] = {ranks: _mixing(bench, each, ranks, options) for ranks in _RANKS}
        result.figures[label] = {_RANKS[n]: {"share": m.shares} for n, m in found[label].items()}
        cells = [cell for mixing in found[label].values() for cell in _cells(mixing)]
        rows.append([label, *cells, f"{bench.stored_bytes(data, each) / 1e9:.2f}"])
    header = [cell for name in _RANKS.values() for cell in (name, "MB a rank")]
    caption = f"Classes in a global batch, as a share of perfect, on {data.samples:,} samples."
    result.text += [caption, table(["", *header, "GB on disk"], rows)]
    _judge(found, result)
    return result


def shares(by_rank: list[list[list[int]]], samples: int) -> list[float]:
    """`by_rank[rank][place]` has the numbers of the samples in some consecutive batches."""
    numbers = np.array(by_rank).reshape(len(by_rank), -1, _GLOBAL_BATCH // len(by_rank))
    if len(np.unique(numbers)) != numbers.size:
        raise BenchmarkError("A sample came twice in an epoch.")
    batches = np.concatenate(numbers, axis=1) * _CLASSES // samples
    distinct = np.array([len(np.unique(batch)) for batch in batches])
    return (distinct.reshape(len(by_rank[0]), -1).mean(axis=1) / _PERFECT).tolist()


def _mixing(bench: Bench, each: Contender, ranks: int, options: dict[str, Any]) -> Mixing:
    data, size = bench.numbered(), _GLOBAL_BATCH // ranks
    steps = data.samples // _GLOBAL_BATCH
    starts = [size * int(steps * (place + 0.5) / _PLACES) for place in range(_PLACES)]
    fields, replies = {"form": "samples", "ranks": ranks, "group": size, **options}, []
    for rank in range(ranks):
        task = bench.task(data, each, rank=rank, **fields)
        with bench.sessions.open(each) as session:
            replies.append(session.watch(trials.numbers_at, task, starts, size * _BATCHES))
    numbers, peaks = zip(*replies, strict=True)
    return Mixing(shares(list(numbers), data.samples), max(peaks))


def _label(each: Contender, **options: Any) -> str:
    return ", ".join([each.label, *(f"`{name}={value!r}`" for name, value in options.items())])


def _cells(mixing: Mixing) -> list[str]:
    share = f"{mixing.share:.1%} ({min(mixing.shares):.0%} to {max(mixing.shares):.0%})"
    return [share, f"{mixing.megabytes:,.0f}"]


def _judge(found: dict[str, dict[int, Mixing]], result: Result) -> None:
    for ranks, name in _RANKS.items():
        by_label = {label: each[ranks].share for label, each in found.items()}
        ours, work = by_label[OURS.label], f"Shuffle at defaults, {name}"
        rival = max((LITDATA.label, WEBDATASET.label), key=by_label.__getitem__)
        best = max((each.label for each in PEERS), key=by_label.__getitem__)
        shown = f"{ours:.1%} of perfect; {rival} {by_label[rival]:.1%}"
        target = "above LitData and WebDataset"
        result.judge(work, shown, target, ours > by_label[rival])
        result.draw(Ratio.of(work, best, [ours], [by_label[best]]))
    options = {window: found[_label(OURS, window_size=window)][8] for window in _WINDOWS}
    is_met = {w: m.share >= _LEAST_SHARE and m.megabytes <= _MOST_MB for w, m in options.items()}
    window = max(options, key=lambda each: (is_met[each], options[each].share))
    shown = f"{options[window].share:.1%} of perfect, in {options[window].megabytes:,.0f} MB"
    work, target = f"Shuffle, {window} windows, 8 ranks", f"{_LEAST_SHARE:.0%} in {_MOST_MB} MB"
    result.judge(work, shown, target, is_met[window])
    result.draw(Ratio.of(work, best, [options[window].share], [by_label[best]]))
