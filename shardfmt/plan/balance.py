"""Ordering each lane's rows so that all ranks get equally costly ones in the same step."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Array, Ints, divided
from shardfmt.plan import costs
from shardfmt.plan.planner import Plan
from shardfmt.plan.randomness import random_for

_GROUP = 64
_LEAST_GROUP = 16
# Without shuffling there is one lane, whose groups all the ranks share.
_SORTED_GROUP = 512
_PATTERNS = 251

Find = Callable[[Ints, Ints], tuple[Ints, Ints, Ints]]
"""Gives, for lanes and offsets in them, each row's source, its pass and its number in its window.

Any numbers may stand for a source's passes, if they ascend.
"""


class Balance:
    """A permutation of each lane's rows, within groups of a few dozen.

    No row leaves its lane, so nothing more is read, and no cost is looked up, so ranks agree
    without talking. The price is that a step's rows are alike in cost, and no random sample.

    1. A row's number in its window tells about what it costs (see `costs.py`).
    2. Each lane sorts a group of its rows by that cost.
    3. All lanes give them in one pattern: say the 17th cheapest first, then the 3rd, and so on.
       The patterns are seeded. Without shuffling, groups go down and up in turn.
    4. Where a group holds several passes over a source, each is sorted and given before the next.

    Args:
        group: The rows in a group. A rank holds all the windows that a group reaches into.
        typical: For each source of a mix, `costs.typical` of its rows. Without, a row takes only
            the place of one from its own source.
    """

    def __init__(
        self,
        group: int,
        typical: Sequence[Sequence[float]] | None,
        shuffle: bool,
        labels: Sequence[int | str],
    ) -> None:
        self.group = group
        self.typical = None if typical is None else tuple(map(tuple, typical))
        self._labels = labels if shuffle else None

    @classmethod
    def of(
        cls, plans: Sequence[Plan], labels: Sequence[int | str], per_batch: bool = False
    ) -> "Balance | None":
        """The balance for a dataset or a mix; None unless its rules ask for one."""
        return cls.of_plans(plans, labels, per_batch) if plans[0].rules.is_balanced else None

    @classmethod
    def of_plans(
        cls, plans: Sequence[Plan], labels: Sequence[int | str], per_batch: bool = False
    ) -> "Balance":
        """The same, whatever the rules ask for."""
        shuffle = plans[0].order.shuffle
        in_window = min((_rows_in_a_window(plan) for plan in plans if plan.rows), default=0)
        group = min(_GROUP if shuffle else _SORTED_GROUP, max(_LEAST_GROUP, in_window))
        typical = None if per_batch or len(plans) == 1 else list(map(_typical_costs, plans))
        return cls(group, typical, shuffle, labels)

    def offsets(self, lanes: Ints, offsets: Ints, length: int | None, find: Find) -> Ints:
        """For places in lanes, the offset in the same lane whose row is given there.

        `length` is the rows in the shortest lane, if the lanes end. Rows beyond it stay in place.
        """
        inside = np.ones(len(offsets), bool) if length is None else offsets < length
        if not inside.any():
            return offsets
        groups, places = divided(offsets[inside], self.group)
        lane_count = int(lanes.max()) + 1
        wanted, which = np.unique(groups * lane_count + lanes[inside], return_inverse=True)
        groups, lanes = divided(wanted, lane_count)
        members = groups[:, None] * self.group + np.arange(self.group)
        exists = np.ones(members.shape, bool) if length is None else members < length
        found = np.full((3, *members.shape), -1)
        found[:, exists] = find(lanes.repeat(exists.sum(axis=1)), members[exists])
        moved = offsets.copy()
        moved[inside] += self._order(groups, *found)[which, places] - places
        return moved

    def _order(self, groups: Ints, sources: Ints, passes: Ints, numbers: Ints) -> Ints:
        """For each place in some groups, the place whose row it takes. A source of -1 is no row."""
        patterns = self._patterns[groups % len(self._patterns)]
        by_cost = np.lexsort((costs.quantiles(numbers), passes, sources))
        # Each place gets a source, then the earliest pass that is left, and then a row of that.
        new_sources = self._sources_by_pattern(sources, patterns)
        in_turn = new_sources.argsort(axis=1, kind="stable")
        new_passes = _placed(np.take_along_axis(passes, by_cost, axis=1), in_turn)
        return _placed(by_cost, np.lexsort((patterns, new_passes, new_sources)))

    def _sources_by_pattern(self, sources: Ints, patterns: Ints) -> Ints:
        """The source for each place: the costlier its rows, the higher the pattern's number."""
        if self.typical is None:
            return sources
        ascending = np.sort(sources, axis=1)
        by_cost = self._estimates(ascending).argsort(axis=1, kind="stable")
        # Both orders start with the places that have no row, so those stay among themselves.
        by_pattern = np.lexsort((patterns, sources >= 0))
        return _placed(np.take_along_axis(ascending, by_cost, axis=1), by_pattern)

    @cached_property
    def _patterns(self) -> Ints:
        if self._labels is None:
            return np.stack([np.arange(self.group)[::-1], np.arange(self.group)])
        draws = random_for("balance", *self._labels).random_sample((_PATTERNS, self.group))
        return draws.argsort(axis=1, kind="stable")

    def _estimates(self, sources: Ints) -> Array:
        """The costs of groups of rows that are sorted by source, and within each by cost.

        They follow from the sources alone, so a state can tell which source took each place even
        after a source is gone.
        """
        starts = np.flatnonzero(np.diff(sources, prepend=-2))
        counts = np.diff(starts, append=sources.size)
        shares = (np.arange(sources.size) - starts.repeat(counts) + 0.5) / counts.repeat(counts)
        # Not `np.interp`, whose rounding may differ between the ranks' machines.
        typical = np.array(self.typical)
        steps, rest = np.divmod(shares.reshape(sources.shape) * (typical.shape[1] - 1), 1)
        below, above = (typical[sources, steps.astype(np.int64) + n] for n in (0, 1))
        return np.where(sources < 0, -1, below + (above - below) * rest)


def _placed(values: Ints, places: Ints) -> Ints:
    """In each line, the values moved to these places."""
    moved = np.empty_like(values)
    np.put_along_axis(moved, places, values, axis=1)
    return moved


def _rows_in_a_window(plan: Plan) -> int:
    return plan.rows * plan.order.window_size // max(1, int(plan.metadata.runs.raw_sizes.sum()))


def _typical_costs(plan: Plan) -> list[float]:
    """Where rows are counted from totals, no length is read, and the mean length has to do."""
    if plan.counts is not None and plan.counts.costs:
        return plan.counts.costs
    mean = max(1, plan.tokens // max(1, plan.samples))
    return costs.guessed(mean, plan.rules.width or 1)
