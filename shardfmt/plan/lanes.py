"""The global order: how an epoch's rows are interleaved before the ranks take them."""

from collections.abc import Sequence

import numpy as np

from shardfmt.format.arrays import Ints, divided, offsets_of
from shardfmt.plan.history import Progress
from shardfmt.plan.ranges import Ranges


class Lanes:
    """Maps an epoch's turns to positions in its list of rows.

    The list is cut into `count` equal stretches, the lanes, which each give one row in turn. With
    12 rows in 4 lanes, the turns go to the positions 0, 3, 6, 9, 1, 4, 7, 10 and so on. A rank that
    gets whole lanes thus reads adjacent rows, and so only its own windows.

    `progress` says what was taken before. With as many lanes as then, the turns go on from `taken`.
    Otherwise the rests of the old lanes are put end to end and cut anew. With `by_turns`, the list
    is in the order of delivery already, so each turn is its own position.
    """

    def __init__(
        self,
        rows: int,
        count: int,
        progress: Sequence[tuple[int, int]] = (),
        by_turns: bool = False,
    ) -> None:
        stages = list(progress)
        self.count, self._by_turns = count, by_turns
        self.taken = stages.pop()[1] if stages and stages[-1][0] == count else 0
        self._before = tuple(stages)
        self._stages = []
        for lanes, taken in stages:
            self._stages.append(_Stage(rows, lanes, taken))
            rows -= taken
        self.turns = rows
        self._starts = lane_starts(rows, count)

    def progress(self, taken: int) -> Progress:
        """The progress once the turns up to `taken` are done."""
        return (*self._before, (self.count, taken)) if taken else self._before

    def positions(self, turns: Ints) -> Ints:
        if self._by_turns:
            return turns
        offsets, lanes = divided(turns, self.count)
        positions: Ints = self._starts[lanes] + offsets
        for stage in reversed(self._stages):
            positions = stage.before(positions)
        return positions

    def turns_of(self, positions: Ints) -> Ints:
        """The reverse of `positions`. A row that has been taken gets -1."""
        if self._by_turns:
            return np.where(positions >= self.taken, positions, -1)
        left = np.ones(len(positions), bool)
        for stage in self._stages:
            positions = stage.after(positions)
            left &= positions >= 0
        lanes = _lanes_of(self._starts, positions)
        turns = (positions - self._starts[lanes]) * self.count + lanes
        return np.where(left & (turns >= self.taken), turns, -1)


class _Stage:
    """A list of rows before and after the first rows of each lane were taken out."""

    def __init__(self, rows: int, lanes: int, taken: int) -> None:
        self._starts = lane_starts(rows, lanes)
        used = np.diff(lane_starts(taken, lanes))
        self._resumes = self._starts[:-1] + used
        self._left_starts = offsets_of(np.diff(self._starts) - used)

    def before(self, positions: Ints) -> Ints:
        lanes = _lanes_of(self._left_starts, positions)
        return self._resumes[lanes] + positions - self._left_starts[lanes]

    def after(self, positions: Ints) -> Ints:
        lanes = _lanes_of(self._starts, positions)
        offsets = positions - self._resumes[lanes]
        return np.where(offsets >= 0, self._left_starts[lanes] + offsets, -1)


def taken_positions(rows: int, progress: Progress) -> Ranges:
    """The positions in a list of this many rows that have been taken."""
    left = whole = Ranges.between(0, rows)
    for lanes, taken in progress:
        starts = lane_starts(left.count, lanes)[:-1]
        left -= left.pick(Ranges.of(starts, starts + np.diff(lane_starts(taken, lanes))))
    return whole - left


def lane_starts(rows: int, lanes: int) -> Ints:
    """Where equal lanes start. The first ones hold the odd rows, so that no turn is missing."""
    size, odd = divmod(rows, lanes)
    numbers = np.arange(lanes + 1)
    return numbers * size + np.minimum(numbers, odd)


def _lanes_of(starts: Ints, positions: Ints) -> Ints:
    return np.searchsorted(starts, positions, side="right") - 1
