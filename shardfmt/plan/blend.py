"""The list of an epoch's rows, drawn from one or more datasets by fixed quotas.

Each dataset's plan gives an endless series of passes over it. Each epoch takes the next `quota`
rows of that series, so samples are used equally often to within one. A single dataset is the case
where the quota is one pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.plan.planner import Pass, Plan
from shardfmt.plan.rows import Arrangement


class Blend:
    def __init__(self, plans: Sequence[Plan], quotas: Sequence[int]) -> None:
        self.plans, self.quotas = list(plans), list(quotas)
        self.layout, self.order, self.rows = plans[0].layout, plans[0].order, sum(quotas)

    def epoch(self, epoch: int) -> "Epoch":
        return Epoch(self, epoch)

    def repeats(self) -> list[float]:
        """The passes over each dataset in an epoch."""
        return [
            q / plan.rows if plan.rows else 1
            for q, plan in zip(self.quotas, self.plans, strict=True)
        ]

    def total(self, of_each: Sequence[int]) -> int:
        """An epoch's total of something that is known for a pass over each dataset."""
        return round(sum(n * amount for n, amount in zip(self.repeats(), of_each, strict=True)))

    def counts_before(self, positions: Ints) -> Iterator[Ints]:
        """For each dataset, how many of its rows come before each position.

        The first dataset's rows are spread evenly over the list, the second's over the places that
        are left, and so on. So the shares hold over any stretch, and so in every lane.
        """
        left = self.rows
        for quota in self.quotas:
            counts = _scaled(positions, quota, left)
            yield counts
            positions, left = positions - counts, left - quota

    def positions(self, source: int, numbers: Ints) -> Ints:
        """Where the rows of a dataset lie, by their numbers within its quota."""
        left = sum(self.quotas[source:])
        positions = -_scaled(-numbers - 1, left, self.quotas[source]) - 1
        for quota in reversed(self.quotas[:source]):
            positions, left = _scaled(positions, left + quota, left), left + quota
        return positions


@dataclass(frozen=True)
class Slot:
    """A window in its place in an epoch."""

    source: int
    plan: Plan
    within: Pass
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
        self.bases = offsets_of(np.array(blend.quotas))
        """Where each dataset starts if the quotas are put end to end."""
        self._passes: list[tuple[int, Pass, int]] = []  # The last is its first row's number.
        starts = [np.zeros(0, np.int64)]
        for source, (plan, quota) in enumerate(zip(blend.plans, blend.quotas, strict=True)):
            first, end = epoch * quota, (epoch + 1) * quota
            for number in range(first // plan.rows, -(-end // plan.rows)) if quota else ():
                within, shift = plan.one_pass(number), number * plan.rows - first
                self._passes.append((source, within, shift))
                starts.append(self.bases[source] + (within.starts[:-1] + shift).clip(0, quota))
        self._starts = np.concatenate([*starts, self.bases[-1:]])
        self._first_slots = offsets_of(np.array([len(each) for each in starts[1:]], np.int64))

    def slots(self, positions: Ints) -> Ints:
        if len(self.blend.plans) == 1:
            return self.slots_by_number(positions)
        numbers, blend = np.zeros_like(positions), self.blend
        pairs = zip(blend.counts_before(positions), blend.counts_before(positions + 1), strict=True)
        for base, (before, after) in zip(self.bases, pairs, strict=False):
            numbers += (after - before) * (base + before)
        return self.slots_by_number(numbers)

    def slots_by_number(self, numbers: Ints) -> Ints:
        """The slots of rows that are counted from `bases`."""
        return self._starts.searchsorted(numbers, side="right") - 1

    def slot(self, slot: int) -> Slot:
        (source, within, _), place = self._find(slot)
        return Slot(source, self.blend.plans[source], within, place)

    def rows_in(self, slot: int) -> tuple[Ints, Ints]:
        """Which of a window's rows belong to this epoch, and their positions in it."""
        (source, within, shift), place = self._find(slot)
        numbers = np.arange(self._starts[slot], self._starts[slot + 1]) - self.bases[source]
        return numbers - shift - within.starts[place], self.blend.positions(source, numbers)

    def sizes(self, raw: bool) -> Ints:
        """The bytes of each slot's window; 0 if it has no row in this epoch."""
        sizes = [np.zeros(0, np.int64)]
        for source, within, _ in self._passes:
            metadata = self.blend.plans[source].metadata
            sizes.append(
                within.windows.totals(metadata.raw_sizes if raw else metadata.sizes)[within.order]
            )
        return np.where(np.diff(self._starts) > 0, np.concatenate(sizes), 0)

    def _find(self, slot: int) -> tuple[tuple[int, Pass, int], int]:
        number = int(self._first_slots.searchsorted(slot, side="right")) - 1
        return self._passes[number], slot - int(self._first_slots[number])


def _scaled(values: Ints, times: int, over: int) -> Ints:
    """`values * times // over`, even where the product is beyond 64 bits."""
    if times == over:
        return values
    guess = (values * (times / over)).astype(np.int64)
    # Both products may wrap around, but their difference is small, and so comes out right.
    exact: Ints = guess + (values * times - guess * over) // over
    return exact
