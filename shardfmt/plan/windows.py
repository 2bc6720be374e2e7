"""Grouping runs into pools, and dealing a pool's blocks into windows.

A window is read and shuffled together. How well it mixes sorted data depends on the number of
places that it is drawn from, not on its size. So a pool takes runs from all over the dataset, which
needs only the run table, and each of its windows takes a stretch of every run.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
from shardfmt.plan.randomness import Random

WINDOW_SIZE = "32MiB"

# Batches depend on both numbers. Together they make a run, so a default window has 128 places.
WINDOWS_A_POOL = 8
_STRETCH = 256 * 2**10


@dataclass(frozen=True)
class Blocks:
    """Some blocks in stored order. Where a plan deals whole runs, each run counts as one block."""

    stored: Any
    """The reader's table, of which these are the lines `numbers`. A plan never looks into it."""
    numbers: Ints
    runs: Ints
    sizes: Ints
    raw_sizes: Ints
    first_samples: Ints
    samples: Ints
    tokens: Ints

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, chosen: Array | slice) -> "Blocks":
        arrays = {name: each[chosen] for name, each in vars(self).items() if name != "stored"}
        return replace(self, **arrays)

    def indices(self) -> Ints:
        """The positions in the dataset of all their samples."""
        return ranges(self.first_samples, self.samples)


@dataclass(frozen=True)
class Pools:
    """A dataset's runs in groups, each of which supplies a few windows.

    Pool `p` holds the runs `members[bounds[p] : bounds[p + 1]]`, in stored order.
    """

    members: Ints
    bounds: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def runs(self, pool: int) -> Ints:
        return self.members[self.bounds[pool] : self.bounds[pool + 1]]

    def totals(self, by_run: Array) -> Ints:
        return np.diff(offsets_of(by_run[self.members])[self.bounds])


def group(raw_sizes: Ints, pool_size: int, random: Random | None) -> Pools:
    """Pools of adjacent runs, or with `random`, of runs from all over the dataset.

    Sizes are taken before compression, which a dataset's fingerprint does not cover.
    """
    runs, offsets = len(raw_sizes), offsets_of(raw_sizes)
    count = min(runs, -(-int(offsets[-1]) // pool_size))
    if not runs:
        return Pools(np.arange(0), offsets)
    if random is None:
        pool = offsets[:-1] // -(-int(offsets[-1]) // count)
    else:
        pool = _one_each(runs, count, random)
    sizes = np.bincount(pool)
    return Pools(np.argsort(pool, kind="stable"), offsets_of(sizes[sizes > 0]))


def deal(blocks: Blocks, windows: int, random: Random) -> Ints:
    """The window of each of a pool's blocks.

    A run's stretches go to the windows in turn, from a random one on. So windows that follow each
    other have neighbouring blocks, which one request can fetch.
    """
    _, firsts, run = np.unique(blocks.runs, return_index=True, return_inverse=True)
    offsets = offsets_of(blocks.raw_sizes)[:-1]
    stretch = (offsets - offsets[firsts][run] + blocks.raw_sizes // 2) // _STRETCH
    # Blocks that are larger than a stretch must not skip windows.
    is_next = np.diff(stretch, prepend=0) > 0
    is_next[firsts] = False
    turn = is_next.cumsum()
    dealt: Ints = (
        turn - turn[firsts][run] + _one_each(len(firsts), windows, random)[run]
    ) % windows
    return dealt


def _one_each(items: int, groups: int, random: Random) -> Ints:
    """A group for each item. Every `groups` neighbours give one to each, which mixes them best."""
    draws = random.random_sample((-(-items // groups), groups))
    return np.argsort(draws, axis=1, kind="stable").ravel()[:items]
