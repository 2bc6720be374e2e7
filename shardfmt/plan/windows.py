"""Grouping runs into windows, which are read and shuffled together."""

from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.plan.randomness import Random

WINDOW_SIZE = "32MiB"


@dataclass(frozen=True)
class Windows:
    """Window `w` holds the runs `members[bounds[w] : bounds[w + 1]]`, in stored order."""

    members: Ints
    bounds: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def runs(self, window: int) -> Ints:
        return self.members[self.bounds[window] : self.bounds[window + 1]]

    def totals(self, by_run: Array) -> Ints:
        return np.diff(offsets_of(by_run[self.members])[self.bounds])


def group(raw_sizes: Ints, window_size: int, random: Random | None) -> Windows:
    """Windows of adjacent runs, or with `random`, of runs from all over the dataset.

    Sizes are taken before compression, which a dataset's fingerprint does not cover.
    """
    runs, offsets = len(raw_sizes), offsets_of(raw_sizes)
    count = min(runs, -(-int(offsets[-1]) // window_size))
    if not runs:
        return Windows(np.arange(0), offsets)
    if random is None:
        window = offsets[:-1] // -(-int(offsets[-1]) // count)
    else:
        # Each stretch of `count` runs gives one to every window, which mixes sorted data best.
        draws = random.random_sample((-(-runs // count), count))
        window = np.argsort(draws, axis=1, kind="stable").ravel()[:runs]
    sizes = np.bincount(window)
    return Windows(np.argsort(window, kind="stable"), offsets_of(sizes[sizes > 0]))
