"""`Series`: all the rows that one source has for a leg, pass after pass."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from shardfmt.format.arrays import Ints, divided, offsets_of, ranges
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.history import ENDLESS, Leg, Source
from shardfmt.plan.passes import Slot
from shardfmt.plan.planned import Planned
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.rests import OpenPass

_KEPT_PASSES = 64
_STEPS_SEARCHED = 8  # Batches depend on it.


class Series:
    """An endless list of turns, in which any row is found without looking at those before it.

    It has a group for each earlier leg whose passes are unfinished, and a last group of fresh
    passes. A group's data is needed only when one of its rows is.

    Where the leg goes by turns, each pass is cut into lanes, which give a row each in turn. Under
    `per_batch`, a step in which one pass ends and the next begins could have a sample twice. So the
    new pass swaps such rows with some that follow.

    Args:
        carried: Gives the open passes that began in the leg of some number.
    """

    def __init__(
        self,
        leg: Leg,
        source: Source,
        planned: Callable[[], Planned],
        carried: Callable[[int], list[OpenPass]],
    ) -> None:
        self.source, self.planned, self._carried = source, planned, carried
        self._lanes, self._batch = leg.lanes if leg.goes_by_turns else 1, leg.batch
        # A budget's row has many samples, so it takes a wider search to find one with no repeat.
        self._most_swapped = leg.batch * (_STEPS_SEARCHED if leg.per_batch and leg.balance else 1)
        self.fresh_group = len(source.carried)
        self._bounds = offsets_of(np.array([rows for _, rows in source.carried], np.int64))
        self._pass_at = functools.lru_cache(_KEPT_PASSES)(self._find_pass)
        self._groups: dict[int, tuple[list[OpenPass], Ints]] = {}
        self._swaps: dict[int, Ints] = {}

    @functools.cached_property
    def pass_rows(self) -> int:
        """The rows of a fresh pass."""
        return self.planned().plan.rows if self.source.rows is None else self.source.rows

    def group_of(self, turns: Ints) -> Ints:
        return self._bounds.searchsorted(turns, side="right") - 1

    def group_starts(self, turns: Ints) -> Ints:
        """The first turn of each turn's group."""
        return self._bounds[self.group_of(turns)]

    def turns_in(self, group: int) -> Ranges:
        stop = ENDLESS if group == self.fresh_group else int(self._bounds[group + 1])
        return Ranges.between(int(self._bounds[group]), stop)

    def passes_of(self, turns: Ints) -> tuple[Ints, Ints]:
        """The first turn of each turn's pass, and the rows of that pass."""
        starts, sizes = np.empty_like(turns), np.empty_like(turns)
        for group, here in groups_of(self.group_of(turns)):
            if group == self.fresh_group:
                first, size = self._bounds[-1], self.pass_rows
                starts[here], sizes[here] = first + (turns[here] - first) // size * size, size
            else:
                edges = self._group(group)[1]
                found = edges.searchsorted(turns[here], side="right") - 1
                starts[here], sizes[here] = edges[found], np.diff(edges)[found]
        return starts, sizes

    def locate(self, turns: Ints) -> tuple[Ints, Ints]:
        """For each turn, a number that names its slot, and its row in that slot."""
        slots, rows = np.empty_like(turns), np.empty_like(turns)
        for start, here in groups_of(self.passes_of(turns)[0]):
            own = self._swapped(start, turns[here] - start)
            slots[here], rows[here] = self._locate_in(start, own)
        return slots, rows

    def slot(self, number: int) -> Slot:
        start = int(self.passes_of(np.array([number]))[0][0])
        return self._pass_at(start).slot(number - start)

    def begun(self, taken: Ranges) -> Ranges:
        """The fresh passes, counted from 0, from which turns have been taken."""
        own = taken.inside(int(self._bounds[-1]), ENDLESS)
        if not own.count:
            return own
        firsts, stops = own.starts // self.pass_rows, -(-own.stops // self.pass_rows)
        return Ranges.of(np.maximum(firsts, np.append(0, stops[:-1])), stops)

    def left(self, group: int, taken: Ranges) -> list[OpenPass]:
        """What is left of a group's passes that have been begun, once these turns are taken."""
        turns = self.turns_in(group)
        if group == self.fresh_group:
            begun, first = self.begun(taken), int(self._bounds[-1])
            size = self.pass_rows if begun.count else 0
            turns = Ranges(first + begun.starts * size, first + begun.stops * size)
        left = turns - taken
        return [
            self._pass_at(start).keeping(self._rows_of(start, left.inside(start, stop)))
            for start, stop in self._passes_in(left)
        ]

    def turns_with(self, index: int, turns: Ranges) -> Iterator[Ints]:
        """Those of some turns whose rows hold the sample at a stored position, pass by pass."""
        for start, stop in self._passes_in(turns):
            rows = self._pass_at(start).rows_with(index)
            size, odd = divmod(stop - start, self._lanes)
            lanes = np.maximum(rows // (size + 1), (rows - odd) // max(1, size) * bool(size))
            own = (rows - lanes * size - np.minimum(lanes, odd)) * self._lanes + lanes
            yield (Ranges.of_numbers(start + self._swapped(start, own)) & turns).numbers()

    def forget(self) -> None:
        """Let go of the passes that have been found."""
        self._pass_at.cache_clear()
        self._groups.clear()

    def _passes_in(self, turns: Ranges) -> Iterator[tuple[int, int]]:
        """The first turn and the end of each pass that has any of these turns."""
        stop = 0
        while (done := int(turns.below(np.array([stop]))[0])) < turns.count:
            starts, sizes = self.passes_of(turns.at(np.array([done])))
            start, stop = int(starts[0]), int(starts[0] + sizes[0])
            yield start, stop

    def _group(self, group: int) -> tuple[list[OpenPass], Ints]:
        """A carried group's passes, and their first turns and end."""
        if group not in self._groups:
            passes = self._carried(self.source.carried[group][0])
            sizes = np.array([each.rows for each in passes], np.int64)
            self._groups[group] = passes, self._bounds[group] + offsets_of(sizes)
        return self._groups[group]

    def _find_pass(self, start: int) -> OpenPass:
        if (group := int(self.group_of(np.array(start)))) == self.fresh_group:
            number = self.source.first_pass + (start - int(self._bounds[-1])) // self.pass_rows
            return OpenPass.fresh(self.planned(), number)
        passes, edges = self._group(group)
        return passes[int(edges.searchsorted(start))]

    def _locate_in(self, start: int, turns: Ints) -> tuple[Ints, Ints]:
        """`locate` for turns of one pass, counted from its start, without swapping."""
        found = self._pass_at(start)
        slots, rows = found.locate(self._along_lanes(turns, found.rows))
        return start + slots, rows

    def _along_lanes(self, turns: Ints, rows: int) -> Ints:
        if self._lanes == 1:
            return turns
        (size, odd), (offsets, lanes) = divmod(rows, self._lanes), divided(turns, self._lanes)
        found: Ints = lanes * size + np.minimum(lanes, odd) + offsets
        return found

    def _rows_of(self, start: int, turns: Ranges) -> Ranges:
        """The rows of a pass that some of its turns give."""
        head = turns & Ranges.between(0, reach := self._reach(start))
        if 0 < head.count < reach:
            turns = turns - head + Ranges.of_numbers(self._swapped(start, head.numbers()))
        lanes = np.minimum(turns.stops - turns.starts, self._lanes)
        firsts = ranges(turns.starts, lanes)
        counts = -((firsts - turns.stops.repeat(lanes)) // self._lanes)
        rows = self._along_lanes(firsts, self._pass_at(start).rows)
        return Ranges.of(rows, rows + counts)

    def _swapped(self, start: int, turns: Ints) -> Ints:
        """Turns of a pass after its swaps. Swapping again undoes them."""
        if not (reach := self._reach(start)) or not (is_early := turns < reach).any():
            return turns
        # A pass's swaps depend on those of the one before, if that is little longer than a step.
        pending = [start]
        while pending[-1] not in self._swaps:
            before = int(self.passes_of(np.array([pending[-1] - 1]))[0][0])
            step = pending[-1] // self._batch * self._batch
            if step >= before + self._reach(before) or not self._reach(before):
                break
            pending.append(before)
        for each in reversed(pending):
            if each not in self._swaps:
                self._swaps[each] = self._find_swaps(each)
                if len(self._swaps) > _KEPT_PASSES:
                    del self._swaps[next(iter(self._swaps))]
        swapped = turns.copy()
        swapped[is_early] = self._swaps[start][turns[is_early]]
        return swapped

    def _reach(self, start: int) -> int:
        """How many of a pass's first turns may be swapped. They spare its last step if they can."""
        if not start % self._batch or (rows := self._pass_at(start).rows) < self._batch:
            return 0
        return max(self._batch, min(self._most_swapped, rows - (start + rows) % self._batch))

    def _find_swaps(self, start: int) -> Ints:
        """A new order for the first turns of a pass that begins in the middle of a step."""
        order, done = np.arange(self._reach(start)), start % self._batch
        seen = self._samples(*self.locate(start - done + order[:done]))[1]
        rows, samples = self._samples(*self._locate_in(start, order))
        is_clash = np.isin(order, rows[np.isin(samples, seen)])
        is_early = order < self._batch - done
        clashes, free = order[is_clash & is_early], order[~is_clash & ~is_early]
        clashes, free = clashes[: len(free)], free[: len(clashes)]
        order[clashes], order[free] = free, clashes
        return order

    def _samples(self, slots: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """For each piece of some rows: its row's place among them, and its stored position."""
        places, samples, planned = [], [], self.planned()
        for number, here in groups_of(slots):
            slot = self.slot(number)
            # A carried pass may have been cut by another layout, which only the lengths can show.
            is_fresh = number >= self._bounds[-1]
            if is_fresh and planned.plan.counts is None and not planned.plan.rules.reorders:
                arranged = slot.arrange(np.zeros_like(slot.indices))
            else:
                arranged = slot.arrange(planned.lengths_of(slot.blocks))
            places.append(np.arange(len(rows))[here].repeat(arranged.count[rows[here]]))
            samples.append(slot.indices[arranged.samples_in(rows[here])])
        return np.concatenate(places), np.concatenate(samples)
