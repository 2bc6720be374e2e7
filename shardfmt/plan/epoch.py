"""`Epoch`: the list of an epoch's rows. A run by steps is one epoch without an end."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Ints, divided, offsets_of
from shardfmt.plan.balance import Balance
from shardfmt.plan.draws import Draws
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.history import ENDLESS, Leg, Progress, rows_taken
from shardfmt.plan.lanes import Lanes
from shardfmt.plan.passes import Slot
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.series import Series


class Epoch:
    """An epoch's list of rows, in which the row at any position is found by arithmetic.

    1. If the rules ask for it, a `Balance` moves the position within its lane.
    2. `Draws` says whose turn it is, and which of that source's turns.
    3. The source's `Series` finds that turn's window and row.
    """

    def __init__(self, leg: Leg, number: int, epoch: int, series: Sequence[Series]) -> None:
        self.leg, self.series, self.draws = leg, series, Draws(leg, number, epoch)
        self._lanes = Lanes(leg.rows_in(epoch), leg.lanes, by_turns=leg.goes_by_turns)
        group_counts = np.array([each.fresh_group + 1 for each in series])
        self._first_groups = offsets_of(group_counts)
        self._balance = None
        if leg.balance:
            self._balance = Balance(*leg.balance, leg.setup.shuffle, (leg.setup.seed, epoch))

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """For each position, a number that names its slot, and its row in that slot."""
        sources, turns = self.find(positions)
        slots, rows = np.empty_like(turns), np.empty_like(turns)
        for source, here in groups_of(sources):
            own, rows[here] = self.series[source].locate(turns[here])
            slots[here] = own * len(self.series) + source
        return slots, rows

    def slot(self, number: int) -> tuple[int, Slot]:
        """The slot that `locate` has named, after the number of its source."""
        own, source = divmod(number, len(self.series))
        return source, self.series[source].slot(own)

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The source of each position, and its turn in that source's series."""
        return self.draws.find(self.origins(positions))

    def origins(self, positions: Ints) -> Ints:
        """Where the rows at these positions would be without balance, on any number of lanes."""
        if not self._balance:
            return positions
        turns = self._lanes.turns_of(positions)
        wanted: Container[int] = range(self._first_groups[-1])
        if self._first_groups[-1] > len(self.series):
            # The data of a carried group that is through may be gone, so only these are looked at.
            wanted = set(self._groups(*self._draw(self._balanced(turns, ()))).tolist())
        return self._lanes.positions(self._balanced(turns, wanted))

    def positions_of(self, source: int, turns: Ints) -> Ints:
        """The reverse of `find`, for turns that this epoch has."""
        positions = self.draws.positions_of(source, turns)
        if not self._balance or not len(turns):
            return positions
        own, size = self._lanes.turns_of(positions), self._balance.group
        near = np.unique(own[:, None] + np.arange(1 - size, size) * self._lanes.count)
        near = near[(near >= 0) & (near < min(self._lanes.turns, self.draws.end))]
        wanted = set(self._groups(np.full_like(turns, source), turns).tolist())
        moved = self._balanced(near, wanted)
        order = moved.argsort()
        return self._lanes.positions(near[order[moved.searchsorted(own, sorter=order)]])

    def taken(self, source: int, group: int, progress: Progress, exact: bool = True) -> Ranges:
        """The turns of a group of a source's series that the leg has taken after some progress.

        Without `exact`, only their number is sure to be right, but no data is needed.
        """
        ours, done = self.series[source].turns_in(group), rows_taken(progress)
        if not self._balance or not done:
            return self.draws.taken(source, progress) & ours
        whole, lanes = self._settled(done), self._lanes.count
        wanted = {int(self._first_groups[source]) + group} if exact else ()
        sources, turns = self._draw(self._balanced(np.arange(whole, done), wanted))
        late = Ranges.of_numbers(turns[sources == source])
        return (self.draws.taken(source, ((lanes, whole),)) + late) & ours

    def given(self, rows: int) -> list[int]:
        """The rows that each source gives among the first so many of a run by steps."""
        if not self._balance or self.leg.per_batch:  # No row then takes another source's place.
            return self.draws.given(rows)
        whole = self._settled(rows)
        sources, _ = self._draw(self._balanced(np.arange(whole, rows), ()))
        late = np.bincount(sources, minlength=len(self.series)).tolist()
        return [before + after for before, after in zip(self.draws.given(whole), late, strict=True)]

    def _settled(self, done: int) -> int:
        """Where the balance's last round of groups starts. Up to there, it changes no count."""
        assert self._balance
        start, rounds = [each for each in self._sections if each[0] <= done][-1]
        if done >= start + rounds * self._lanes.count:
            return done
        return done - (done - start) % (self._balance.group * self._lanes.count)

    def _draw(self, turns: Ints) -> tuple[Ints, Ints]:
        return self.draws.find(self._lanes.positions(turns))

    def _groups(self, sources: Ints, turns: Ints) -> Ints:
        """Each turn's group, numbered through all the sources."""
        groups = self._first_groups[sources]
        for source, here in groups_of(sources):
            groups[here] += self.series[source].group_of(turns[here])
        return groups

    @cached_property
    def _sections(self) -> list[tuple[int, int]]:
        """The first turn and the rounds of each stretch that is balanced by itself: each stage."""
        starts = [stage.start for stage in self.leg.stages] or [0]
        stops = [*(stage.planned for stage in self.leg.stages[1:]), ENDLESS]
        end = min(self._lanes.turns, self.draws.end)
        return [
            (start, max(0, min(stop, end) - start) // self._lanes.count)
            for start, stop in zip(starts, stops, strict=True)
        ]

    def _balanced(self, turns: Ints, wanted: Container[int]) -> Ints:
        """The turns whose rows are given at these. They are right for the `wanted` groups.

        For the others, only the group is right, which does not depend on any data.
        """
        assert self._balance
        moved, count = turns.copy(), self._lanes.count
        starts = np.array([start for start, _ in self._sections])
        for section, here in groups_of(starts.searchsorted(turns, side="right") - 1):
            start, rounds = self._sections[section]

            def find(lanes: Ints, offsets: Ints, start: int = start) -> tuple[Ints, Ints, Ints]:
                return self._described(start + offsets * count + lanes, wanted)

            offsets, lanes = divided(turns[here] - start, count)
            moved[here] = (
                start + self._balance.offsets(lanes, offsets, rounds, find) * count + lanes
            )
        return moved

    def _described(self, turns: Ints, wanted: Container[int]) -> tuple[Ints, Ints, Ints]:
        """What a balance needs to know of each row: its source, pass and number in its window.

        A group that is not `wanted` counts as one pass. Under `per_batch`, each stretch of turns
        that may change places counts as a source.
        """
        sources, own = self._draw(turns)
        kinds = own * len(self.series) + sources if self.leg.per_batch else sources
        passes, rows = np.empty_like(own), np.zeros_like(own)
        for source, here in groups_of(sources):
            passes[here] = self.series[source].group_starts(own[here])
        for source, here in self._by_source(self._groups(sources, own), wanted):
            series, ours = self.series[source], own[here]
            passes[here], rows[here] = series.passes_of(ours)[0], series.locate(ours)[1]
            if self.leg.per_batch:
                kinds[here] = self._without_repeats(series, ours) * len(self.series) + source
        return kinds, passes, rows

    def _by_source(
        self, groups: Ints, wanted: Container[int]
    ) -> Iterator[tuple[int, Ints | slice]]:
        for group, here in groups_of(groups):
            if group in wanted:
                yield int(self._first_groups.searchsorted(group, side="right")) - 1, here

    def _without_repeats(self, series: Series, turns: Ints) -> Ints:
        """Equal numbers for turns that may change places: those in whole steps of one pass."""
        size, (starts, rows) = self.leg.batch, series.passes_of(turns)
        steps = turns // size * size
        is_whole = (steps >= starts) & (steps + size <= starts + rows)
        return np.where(is_whole, -(-starts // size) * size, np.maximum(steps, starts))
