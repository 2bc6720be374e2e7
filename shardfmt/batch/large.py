"""Batches of plain samples that are large, such as images.

Copying is all that they cost. So each run becomes Python values at once, while it is in the CPU's
cache, and only references are shuffled.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardfmt.batch.assembly import Window, spans
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample, compact_type, sample_type, to_samples

_LARGE = 16 * 1024


def has_large_samples(reader: Reader, columns: Sequence[str]) -> bool:
    """Not if they hold lists that are stored narrow, which a window must keep so."""
    kind = sample_type(reader, columns)
    narrowed = (a.type for a, b in zip(kind, compact_type(reader, kind), strict=True) if a != b)
    is_large = int(reader.runs.raw_size.sum()) > _LARGE * len(reader)
    return is_large and all(map(types.is_number, narrowed))


@dataclass(frozen=True)
class LargeRows:
    samples: Array

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: Ints) -> "LargeRows":
        return LargeRows(self.samples[rows])

    def compact(self) -> "LargeRows":
        return self

    def followed_by(self, others: list["LargeRows"]) -> "LargeRows":
        return LargeRows(np.concatenate([part.samples for part in (self, *others)]))


class LargeAssembler:
    def __init__(self, reader: Reader, columns: Sequence[str]) -> None:
        self._kind = sample_type(reader, columns)

    def rows(self, window: Window) -> LargeRows:
        picks = window.arrange(np.zeros_like(window.indices)).order
        is_needed, samples, end = np.zeros(len(picks), bool), np.empty(len(picks), object), 0
        is_needed[picks[window.needed]] = True
        for run in window.runs:
            start, end = end, end + len(run)
            here = is_needed[start:end]
            if len(places := start + here.nonzero()[0]):
                ours = run if here.all() else run.filter(arrays.from_numpy(here))
                samples[places] = to_samples(ours, window.indices[places].tolist(), self._kind)
        return LargeRows(samples[picks])

    def batches(
        self, rows: LargeRows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[list[Sample]]:
        samples = rows.samples.tolist()
        for row in filler.nonzero()[0]:
            samples[row] = copy.deepcopy(samples[row]) | {types.INDEX: -1}
        return (samples[span] for span in spans(sizes))
