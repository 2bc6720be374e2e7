"""`Survey`: the bounded part of a dataset that a report reads."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardfmt.format.arrays import Ints
from shardfmt.plan.randomness import Random, random_for
from shardfmt.read.finding import BlockFinder
from shardfmt.read.reader import Reader
from shardfmt.read.spans import Spans

_DRAWS = 64
_BYTES_A_DRAW = 2**19
"""Before compression. Usual blocks are smaller, so this binds only where samples are huge."""
_READ_WHOLE = 2**23
_MOST_RUNS = 256


@dataclass(frozen=True)
class Stretch:
    """Consecutive samples, whose large values are not read."""

    first: int
    table: pa.Table
    weight: float
    """In proportion to how many samples of the dataset each of these stands for."""


@dataclass(frozen=True)
class Survey:
    """A small dataset is read whole. Of a large one, only the blocks of some drawn samples are.

    A block of many small samples is drawn more often than one of a few large ones. Its weight makes
    up for that, so that histograms do not lean towards short samples.
    """

    stretches: list[Stretch]
    drawn: list[int]
    """The positions of the samples to show, in order. Each lies in one of the stretches."""

    @classmethod
    def of(cls, reader: Reader, shown: int, seed: int) -> "Survey":
        if not len(reader):
            return cls([], [])
        positions = _draw(len(reader), max(_DRAWS, shown), random_for("report", seed))
        if _is_small(reader):
            spans, weights = reader.runs, np.ones(len(reader.runs))
        else:
            spans, positions = _affordable_blocks(reader, positions)
            weights = np.bincount(_holders(spans, positions)) / spans.samples
        stretches = [
            Stretch(int(spans.first_sample[n]), reader.decode(spans, n, data), float(weights[n]))
            for n, data in enumerate(reader.fetch_each(spans, range(len(spans))))
        ]
        return cls(stretches, sorted(positions[:shown].tolist()))

    @property
    def samples(self) -> int:
        return sum(len(each.table) for each in self.stretches)

    def stored_sample(self, position: int) -> pa.Table:
        """One of the drawn samples, as a table of one row."""
        stretch = [each for each in self.stretches if each.first <= position][-1]
        return stretch.table.slice(position - stretch.first, 1)


def _is_small(reader: Reader) -> bool:
    return len(reader.runs) <= _MOST_RUNS and int(reader.runs.raw_size.sum()) <= _READ_WHOLE


def _draw(samples: int, count: int, random: Random) -> Ints:
    """One position from each of `count` equal parts, in random order. Sorted data is covered."""
    count = min(count, samples)
    edges = np.array([samples * part // count for part in range(count + 1)])
    return random.permutation(random.randint(edges[:-1], edges[1:], dtype=np.int64))


def _affordable_blocks(reader: Reader, positions: Ints) -> tuple[Spans, Ints]:
    """The blocks of as many of the first positions as the budget allows, and those positions."""
    blocks, _ = BlockFinder(reader).find(np.sort(positions))
    holders = _holders(blocks, positions)
    costs = np.zeros(len(positions), np.int64)
    costs[np.unique(holders, return_index=True)[1]] = blocks.raw_size  # Each block is paid once.
    budget = max(_DRAWS, len(positions)) * _BYTES_A_DRAW
    count = max(1, int(np.count_nonzero(costs.cumsum() <= budget)))
    return blocks.take(np.unique(holders[:count])), positions[:count]


def _holders(blocks: Spans, positions: Ints) -> Ints:
    return blocks.first_sample.searchsorted(positions, side="right") - 1
