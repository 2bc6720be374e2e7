"""`Draws`: which source gives the row at each position. It needs a leg's numbers, but no data."""

from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Ints, divided
from shardfmt.plan.history import ENDLESS, Leg, Progress, Stage, rows_taken
from shardfmt.plan.interleave import Interleave
from shardfmt.plan.lanes import taken_positions
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.rota import Rota


class Draws:
    """Maps positions to sources, and to turns in each source's series, counted through the leg.

    A draw is one row, or under `per_batch` a whole step. By epochs, an `Interleave` orders the
    draws. By steps, a `Rota` does.
    """

    def __init__(self, leg: Leg, number: int, epoch: int) -> None:
        self._size = size = leg.batch
        self._is_by_turns = leg.goes_by_turns
        self._order: Rota | Interleave
        self._before = np.zeros(len(leg.sources), np.int64)
        """The rows of each source that the leg's earlier epochs have taken."""
        if leg.stages:
            stages = [Stage(each.planned, each.start // size, each.weights) for each in leg.stages]
            caps = [None if each.cap is None else each.cap // size for each in leg.sources]
            lanes = 1 if leg.per_batch else leg.lanes
            self._order = Rota(stages, caps, lanes, (leg.setup.seed, number))
        else:
            self._order = Interleave([quota // size for quota in leg.quotas_in(epoch)])
            if epoch > leg.epoch:
                self._before += leg.quotas_in(leg.epoch)
                self._before += np.array(leg.quotas_in(epoch)) * (epoch - leg.epoch - 1)

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The source of each position, and its turn in that source's series."""
        draws, rows = divided(positions, self._size) if self._size > 1 else (positions, 0)
        sources, own = self._order.find(draws)
        return sources, own * self._size + rows + self._before[sources]

    def positions_of(self, source: int, turns: Ints) -> Ints:
        """The reverse of `find`, for turns that this epoch has."""
        own, rows = divided(turns - self._before[source], self._size)
        return self._order.positions_of(source, own) * self._size + rows

    def taken(self, source: int, progress: Progress) -> Ranges:
        """The turns of a source that the leg has taken after some progress in this epoch."""
        draws, odd = divmod(rows_taken(progress), self._size)
        if isinstance(self._order, Rota):
            own = self._order.taken(source, draws)
        elif self._is_by_turns:
            own = self._order.taken(source, Ranges.between(0, draws))
        else:
            own = self._order.taken(source, taken_positions(self._order.rows, progress))
        before = int(self._before[source])
        rows = Ranges(own.starts * self._size, own.stops * self._size)
        taken = Ranges.between(0, before) + rows.shifted(before)
        if not odd:
            return taken
        # A balance asks about the end of one of its groups, which may lie within a step.
        sources, turns = self.find(draws * self._size + np.arange(odd))
        return taken + Ranges.of_numbers(turns[sources == source])

    def given(self, rows: int) -> list[int]:
        """The rows that each source gives among the first so many of a run by steps."""
        assert isinstance(self._order, Rota)
        return [int(each) * self._size for each in self._order.given(rows // self._size)[:-1]]

    @cached_property
    def end(self) -> int:
        """The first position for which, because of the caps, no source has a row."""
        end = self._order.end() if isinstance(self._order, Rota) else None
        return ENDLESS if end is None else end * self._size
