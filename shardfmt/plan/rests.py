"""What is left of a pass over a source, and how that is laid out after a change of recipe.

Nothing here is saved. It follows from the old plans and from the rows that were taken.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.format.checksums import digest
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.passes import Slot
from shardfmt.plan.planned import Planned
from shardfmt.plan.planner import Plan
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.relayout import Layer, relaid


@dataclass(frozen=True, eq=False)
class Rest:
    """The undelivered rows of a pass over some runs: the first version's, or an append's."""

    layers: tuple[Layer, ...]
    """One for each recipe that has delivered from it. The rows are the last one's."""
    first_plan: Plan
    """The plan that made the windows, which every layer keeps."""
    name: str
    """Stands for all that decides the last layer's rows."""

    @classmethod
    def whole(cls, planned: Planned, plan: Plan, number: int) -> "Rest":
        order = plan.one_pass(number)
        name = f"{plan.metadata.fingerprint} {planned.key} {plan.order} {number}"
        return cls((Layer(planned, order, Ranges.between(0, order.rows)),), plan, name)

    @property
    def rows(self) -> int:
        return self.layers[-1].left.count

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each row, the first row here of its window, and its number in the whole window."""
        order, left = self.layers[-1].order, self.layers[-1].left
        if left.count == order.rows:
            in_window = order.locate(rows)[1]
            return rows - in_window, in_window
        in_order = left.at(rows)
        in_window = order.locate(in_order)[1]
        return left.below(in_order - in_window), in_window

    def slot(self, row: int) -> Slot:
        last = self.layers[-1]
        return last.order.slot(int(last.order.locate(last.left.at(np.array([row])))[0][0]))

    def rows_with(self, index: int) -> Ints:
        """The rows that hold a part of the sample at this stored position."""
        last, runs = self.layers[-1], self.first_plan.metadata.runs
        run = int(runs.first_samples.searchsorted(index, side="right")) - 1
        if run < 0 or index >= runs.first_samples[run] + runs.samples[run]:
            return np.zeros(0, np.int64)
        first, slot = last.order.slot_with(run, index)
        if not (last.left & Ranges.between(first, first + slot.rows)).count:
            return np.zeros(0, np.int64)
        arranged = slot.arrange(last.planned.lengths_of(slot.blocks))
        rows = np.arange(slot.rows)
        holds = slot.indices[arranged.samples_in(rows)] == index
        found = Ranges.of_numbers(first + np.unique(rows.repeat(arranged.count)[holds]))
        return last.left.below((found & last.left).numbers())

    def keeping(self, rows: Ranges) -> "Rest":
        last = self.layers[-1]
        return replace(self, layers=(*self.layers[:-1], replace(last, left=last.left.pick(rows))))

    def under(self, planned: Planned) -> "Rest":
        """The same tokens as rows of another recipe. Equal rules and selections keep the rows."""
        last = self.layers[-1]
        if last.planned.key == planned.key:
            return self
        left = last.left.starts.tobytes() + last.left.stops.tobytes()
        name = digest(f"{self.name} {planned.key} ".encode() + left)
        order = relaid(self.layers, self.first_plan, planned, name)
        layer = Layer(planned, order, Ranges.between(0, order.rows))
        return Rest((*self.layers, layer), self.first_plan, name)


@dataclass(frozen=True, eq=False)
class OpenPass:
    """The undelivered rows of one pass over a source: its rests, end to end."""

    number: int
    rests: tuple[Rest, ...]

    @classmethod
    def fresh(cls, planned: Planned, number: int) -> "OpenPass":
        return cls(number, (Rest.whole(planned, planned.plan, number),))

    @property
    def rows(self) -> int:
        return int(self._starts[-1])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """As `Rest.locate`."""
        if len(self.rests) == 1:
            return self.rests[0].locate(rows)
        firsts, in_window = np.empty_like(rows), np.empty_like(rows)
        for number, here in groups_of(self._rest_of(rows)):
            start = self._starts[number]
            first, in_window[here] = self.rests[number].locate(rows[here] - start)
            firsts[here] = first + start
        return firsts, in_window

    def slot(self, row: int) -> Slot:
        number = int(self._rest_of(np.array(row)))
        return self.rests[number].slot(row - int(self._starts[number]))

    def rows_with(self, index: int) -> Ints:
        pairs = zip(self.rests, self._starts, strict=False)
        return np.concatenate([rest.rows_with(index) + start for rest, start in pairs])

    def keeping(self, rows: Ranges) -> "OpenPass":
        bounds = zip(self.rests, self._starts.tolist(), self._starts[1:].tolist(), strict=False)
        rests = (rest.keeping(rows.inside(start, stop)) for rest, start, stop in bounds)
        return OpenPass(self.number, tuple(rests))

    def under(self, planned: Planned) -> "OpenPass":
        """The pass under another recipe, with all that has been appended to the source."""
        rests, plan = [rest.under(planned) for rest in self.rests], planned.plan
        known = sum(len(rest.first_plan.metadata.runs) for rest in rests)
        if known < len(plan.metadata.runs):
            rests.append(Rest.whole(planned, planned.plan_from(known), self.number))
        return OpenPass(self.number, tuple(rests))

    def _rest_of(self, rows: Ints) -> Ints:
        return self._starts.searchsorted(rows, side="right") - 1

    @cached_property
    def _starts(self) -> Ints:
        return offsets_of(np.array([rest.rows for rest in self.rests]))
