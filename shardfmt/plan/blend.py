"""The list of an epoch's rows, drawn from one or more datasets by fixed quotas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.planner import PassOrder, Plan

_STRETCH = 16


class Blend:
    """The rows of every epoch, as a list in which any row can be found by arithmetic.

    Each dataset's plan gives an endless series of passes over it. Each epoch takes the next `quota`
    rows of that series, so samples are used equally often to within one. A single dataset is the
    case where the quota is one pass.
    """

    def __init__(self, plans: Sequence[Plan], quotas: Sequence[int]) -> None:
        self.plans, self.quotas = list(plans), list(quotas)
        self.rules, self.order, self.rows = plans[0].rules, plans[0].order, sum(quotas)
        self.bases = offsets_of(np.array(quotas))
        """Where each dataset starts if the quotas are put end to end."""

    def epoch(self, epoch: int) -> "Epoch":
        return Epoch(self, epoch)

    def repeats(self) -> list[float]:
        """The passes over each dataset in an epoch."""
        return [
            q / plan.rows if plan.rows else 1
            for q, plan in zip(self.quotas, self.plans, strict=True)
        ]

    def total(self, of_each: Sequence[float]) -> int:
        """An epoch's total of something that is known for a pass over each dataset."""
        return round(sum(n * amount for n, amount in zip(self.repeats(), of_each, strict=True)))

    def counts_before(self, positions: Ints) -> Iterator[Ints]:
        """For each dataset, how many of its rows come before each position, but for scrambling.

        The first dataset's rows are spread evenly over the list, the second's over the places that
        are left, and so on. So the shares hold over any stretch, and so in every lane.
        """
        left = self.rows
        for quota in self.quotas:
            counts = _scaled(positions, quota, left)
            yield counts
            positions, left = positions - counts, left - quota

    def numbers(self, positions: Ints) -> Ints:
        """The row at each position, counted through the quotas end to end."""
        if len(self.plans) == 1:
            return positions
        stretches, which = np.unique(positions // _STRETCH, return_inverse=True)
        numbers: Ints = self._stretches(stretches)[which, positions % _STRETCH]
        return numbers

    def positions(self, source: int, start: int, stop: int) -> Ints:
        """The reverse of `numbers`, for a range of one dataset's rows."""
        if len(self.plans) == 1:
            return np.arange(start, stop)
        left = sum(self.quotas[source:])
        even = (
            -_scaled(self.bases[source] - np.arange(start, stop) - 1, left, self.quotas[source]) - 1
        )
        for quota in reversed(self.quotas[:source]):
            even, left = _scaled(even, left + quota, left), left + quota
        stretches = np.unique(even // _STRETCH)
        numbers = self._stretches(stretches)
        which, places = np.nonzero((start <= numbers) & (numbers < stop))
        positions: Ints = stretches[which] * _STRETCH + places
        return positions

    def _stretches(self, stretches: Ints) -> Ints:
        """The numbers in some stretches of the list; -1 past its end.

        Within each, the datasets take their turns in a scrambled order. A regular one could be in
        step with the ranks, and give one rank nothing but one dataset.
        """
        places = stretches[:, None] * _STRETCH + np.arange(_STRETCH)
        keys = np.where(places < self.rows, _scrambled(places), 2**63 - 1)
        even = np.take_along_axis(places, keys.argsort(axis=1, kind="stable"), axis=1)
        numbers = np.full(places.shape, -1)
        pairs = zip(self.counts_before(even), self.counts_before(even + 1), strict=True)
        for base, (before, after) in zip(self.bases, pairs, strict=False):
            ours = (after > before) & (even < self.rows)
            in_order = base + before.min(axis=1, keepdims=True) + ours.cumsum(axis=1) - 1
            numbers[ours] = in_order[ours]
        return numbers


@dataclass(frozen=True)
class Slot:
    """A window in its place in an epoch."""

    source: int
    plan: Plan
    within: PassOrder
    place: int

    @property
    def runs(self) -> Ints:
        return self.within.runs(self.place)

    @property
    def rows(self) -> int:
        return int(self.within.starts[self.place + 1] - self.within.starts[self.place])

    def arrange(self, lengths: Ints) -> Arrangement:
        return self.plan.arrange(self.within, self.place, lengths)


class Epoch:
    """Its slots are numbered dataset by dataset, and within each in the order of their rows."""

    def __init__(self, blend: Blend, epoch: int) -> None:
        self.blend = blend
        self._passes: list[tuple[int, PassOrder, int]] = []  # The last is its first row's number.
        starts = [np.zeros(0, np.int64)]
        for source, (plan, quota) in enumerate(zip(blend.plans, blend.quotas, strict=True)):
            first, end = epoch * quota, (epoch + 1) * quota
            for number in range(first // plan.rows, -(-end // plan.rows)) if quota else ():
                within, shift = plan.one_pass(number), number * plan.rows - first
                self._passes.append((source, within, shift))
                starts.append(blend.bases[source] + (within.starts[:-1] + shift).clip(0, quota))
        self._starts = np.concatenate([*starts, blend.bases[-1:]])
        self._first_slots = offsets_of(np.array([len(each) for each in starts[1:]], np.int64))

    def slots(self, positions: Ints) -> Ints:
        return self.slots_by_number(self.blend.numbers(positions))

    def slots_by_number(self, numbers: Ints) -> Ints:
        """The slots of rows that are counted from `bases`."""
        return self._starts.searchsorted(numbers, side="right") - 1

    def slot(self, slot: int) -> Slot:
        (source, within, _), place = self._find(slot)
        return Slot(source, self.blend.plans[source], within, place)

    def rows_in(self, slot: int) -> tuple[Ints, Ints]:
        """Which of a window's rows belong to this epoch, and their positions in it."""
        (source, within, shift), place = self._find(slot)
        start, stop = self._starts[slot : slot + 2].tolist()
        rows = np.arange(start, stop) - self.blend.bases[source] - shift - within.starts[place]
        return rows, self.blend.positions(source, start, stop)

    def sizes(self, raw: bool) -> Ints:
        """The bytes of each slot's window; 0 if it has no row in this epoch."""
        sizes = [np.zeros(0, np.int64)]
        for source, within, _ in self._passes:
            metadata = self.blend.plans[source].metadata
            sizes.append(
                within.windows.totals(metadata.raw_sizes if raw else metadata.sizes)[within.order]
            )
        return np.where(np.diff(self._starts) > 0, np.concatenate(sizes), 0)

    def _find(self, slot: int) -> tuple[tuple[int, PassOrder, int], int]:
        number = int(self._first_slots.searchsorted(slot, side="right")) - 1
        return self._passes[number], slot - int(self._first_slots[number])


def _scrambled(values: Ints) -> Ints:
    """A fixed hash of each value: SplitMix64's mixing, without its lowest two bits."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(2)).astype(np.int64)


def _scaled(values: Ints, times: int, over: int) -> Ints:
    """`values * times // over`, even where the product is beyond 64 bits."""
    if times in (0, over):
        return values * bool(times)
    guess = (values * (times / over)).astype(np.int64)
    # Both products may wrap around, but their difference is small, and so comes out right.
    exact: Ints = guess + (values * times - guess * over) // over
    return exact
