"""The distinct classes in a global batch of 256, as a share of a perfect shuffle's.

The data is 2 GB of 1 KB samples, sorted into 100 equal classes. The ranks run one after another,
without workers. The share is the mean of 8 global batches at each of 10 places spread over an
epoch, and the range is that of the places. No sample may come twice. A perfect shuffle has 92.4
classes on average, and chance moves a mean of 80 batches by about 0.3%. The second table is for
1 GB of 100 KB samples in 1,000 classes, with 2 batches at each place.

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

from benchmarks.contenders import HF_ARROW, LITDATA, MDS, OURS, PEERS, WEBDATASET, Contender
from benchmarks.harness import BenchmarkError, note, trials
from benchmarks.harness.bench import Bench
from benchmarks.harness.data import Data
from benchmarks.harness.report import Ratio, Result, table

CONTENDERS = (OURS, *PEERS)
REPEATS = 1  # The shuffles are seeded, so it never repeats.
_GLOBAL_BATCH, _PLACES = 256, 10
_BUFFER = 100_000  # With it, WebDataset takes about as much memory as shardfmt's default.
_MOST_MB = 300

Entry = tuple[Contender, dict[str, Any]]


@dataclass(frozen=True)
class Case:
    """Sorted data, who shuffles it with what options, and the target for each number of ranks."""

    name: str
    data: Data
    classes: int
    batch: int
    batches_a_place: int
    entries: list[Entry]
    targets: dict[int, float]


@dataclass(frozen=True)
class Mixing:
    """A shuffle's share of perfect at each place, and the most memory that a rank took."""

    shares: list[float]
    megabytes: float

    @property
    def share(self) -> float:
        return mean(self.shares)


def prepare(bench: Bench) -> None:
    for case in _cases(bench):
        bench.write(case.data, [each for each, _ in case.entries])


def measure(bench: Bench) -> Result:
    result = Result("Shuffle quality")
    for case in _cases(bench):
        found: dict[str, dict[int, Mixing]] = {}
        rows, figures = [], {}
        for each, options in case.entries:
            note(f"Shuffle quality, {case.name}: {(label := _label(each, **options))}")
            bench.cache_pages(case.data, each)
            found[label] = {n: _mixing(bench, case, each, n, options) for n in case.targets}
            figures[label] = {_ranks(n): mixing.shares for n, mixing in found[label].items()}
            cells = [cell for mixing in found[label].values() for cell in _cells(mixing)]
            rows.append([label, *cells, f"{bench.stored_bytes(case.data, each) / 1e9:.2f}"])
        header = [cell for ranks in case.targets for cell in (_ranks(ranks), "MB a rank")]
        caption = f"{case.data.samples:,} {case.name} in {case.classes:,} classes."
        result.text += [caption, table(["", *header, "GB on disk"], rows)]
        result.figures[caption] = figures
        _judge(case, found, result)
    return result


def shares(
    by_rank: list[list[list[int]]], samples: int, classes: int = 100, batch: int = _GLOBAL_BATCH
) -> list[float]:
    """`by_rank[rank][place]` has the numbers of the samples in some consecutive batches."""
    numbers = np.array(by_rank).reshape(len(by_rank), -1, batch // len(by_rank))
    if len(np.unique(numbers)) != numbers.size:
        raise BenchmarkError("A sample came twice in an epoch.")
    batches = np.concatenate(numbers, axis=1) * classes // samples
    distinct = np.array([len(np.unique(each)) for each in batches])
    left = samples - np.arange(batch)
    perfect = classes * (1 - np.prod(1 - samples / classes / left))
    return (distinct.reshape(len(by_rank[0]), -1).mean(axis=1) / perfect).tolist()


def _cases(bench: Bench) -> list[Case]:
    small: list[Entry] = [(OURS, {}), (OURS, {"window_size": "128MiB"})]
    small += [*((peer, {}) for peer in PEERS), (WEBDATASET, {"buffer": bench.scaled(_BUFFER)})]
    large: list[Entry] = [(each, {}) for each in (OURS, MDS, LITDATA, HF_ARROW)]
    blobs = bench.blobs()
    batch = min(_GLOBAL_BATCH, blobs.samples // 39)  # So that the places fit in a scaled epoch.
    return [
        Case("1 KB samples", bench.numbered(), 100, _GLOBAL_BATCH, 8, small, {1: 0.9, 8: 0.97}),
        Case("100 KB samples", blobs, blobs.samples // 10, batch, 2, large, {1: 0.95}),
    ]


def _mixing(
    bench: Bench, case: Case, each: Contender, ranks: int, options: dict[str, Any]
) -> Mixing:
    size, steps = case.batch // ranks, case.data.samples // case.batch
    starts = [size * int(steps * (place + 0.5) / _PLACES) for place in range(_PLACES)]
    fields, replies = {"form": "samples", "ranks": ranks, "group": size, **options}, []
    for rank in range(ranks):
        task, count = bench.task(case.data, each, rank=rank, **fields), size * case.batches_a_place
        with bench.sessions.open(each) as session:
            replies.append(session.watch(trials.numbers_at, task, starts, count))
    numbers, peaks = zip(*replies, strict=True)
    return Mixing(shares(list(numbers), case.data.samples, case.classes, case.batch), max(peaks))


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def _label(each: Contender, **options: Any) -> str:
    return ", ".join([each.label, *(f"`{name}={value!r}`" for name, value in options.items())])


def _cells(mixing: Mixing) -> list[str]:
    share = f"{mixing.share:.1%} ({min(mixing.shares):.0%} to {max(mixing.shares):.0%})"
    return [share, f"{mixing.megabytes:,.0f}"]


def _judge(case: Case, found: dict[str, dict[int, Mixing]], result: Result) -> None:
    peers = [each.label for each, options in case.entries if not each.is_ours and not options]
    for ranks, least in case.targets.items():
        ours, work = found[OURS.label][ranks], f"Shuffle, {case.name}, {_ranks(ranks)}"
        shown = f"{ours.share:.1%} of perfect, in {ours.megabytes:,.0f} MB"
        is_met = ours.share >= least and ours.megabytes <= _MOST_MB
        result.judge(work, shown, f"{least:.0%} in {_MOST_MB} MB", is_met)
        share, best = max((found[label][ranks].share, label) for label in peers)
        result.draw(Ratio.of(work, best, [ours.share], [share]))
