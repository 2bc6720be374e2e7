"""`Blend`: the rows of one or more datasets, as one list for each epoch."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec.structs import replace as changed

from shardfmt.plan.changes import with_new_leg
from shardfmt.plan.course import Course, Known
from shardfmt.plan.epoch import Epoch
from shardfmt.plan.history import Data, Leg, Position, Setup, rows_taken
from shardfmt.plan.planned import Planned
from shardfmt.plan.recipe import Recipe


class Blend:
    """The rows that a recipe takes from its datasets, for any place in a run.

    Every epoch takes a fixed number of rows from each dataset, its quota. So the length of an epoch
    is constant and any row can be found by arithmetic, but the shares are rounded to whole rows.

    1. Each dataset's `Plan` gives an endless series of passes over it.
    2. Each epoch takes the next quota of rows from each series, so samples are used equally often,
       to within one. For a single dataset, the quota is one pass.
    3. `epoch` returns the list in which those rows are interleaved. A run by steps has one list
       without an end.

    Args:
        steps: The length of a run by steps. Its `quotas` then only say which sources it uses.
        find: Plans a dataset that an earlier recipe used, looking among a position's `earlier` too.
    """

    def __init__(
        self,
        recipe: Recipe,
        steps: int | None,
        find: Callable[[Sequence[Any], Setup, Data, int], Planned],
    ) -> None:
        self.recipe, self.steps, self._find = recipe, steps, find
        self.plans = [each.plan for each in recipe.sources]
        self.rules, self.order = self.plans[0].rules, self.plans[0].order
        shares = zip(*(weights for _, weights in recipe.schedule), strict=True)
        self.quotas: list[int] = recipe.quotas or list(map(sum, shares))
        self._known: Known = {}

    @property
    def rows(self) -> int:
        return sum(self.quotas)

    def giving(self, quotas: Sequence[int]) -> "Blend":
        """A blend with the totals of so many rows from each source, such as a stage's."""
        other = copy.copy(self)
        other.quotas = list(quotas)
        return other

    def repeats(self) -> list[float]:
        """The passes over each dataset in an epoch."""
        return [
            q / plan.rows if plan.rows else 1
            for q, plan in zip(self.quotas, self.plans, strict=True)
        ]

    def total(self, of_each: Sequence[float]) -> int:
        """An epoch's total of something that is known for a pass over each dataset."""
        return round(sum(n * amount for n, amount in zip(self.repeats(), of_each, strict=True)))

    def row_size(self) -> float:
        """The mean bytes of a row, before compression. A selection's are taken to be the usual."""
        return self.total([plan.raw_size for plan in self.plans]) / max(1, self.rows)

    def epoch(self, position: Position | int) -> Epoch:
        """The list of rows in which a position lies. A number means that epoch, on one lane."""
        position = self.with_history(Position(position) if isinstance(position, int) else position)
        legs = position.history.legs
        return self.course(position.earlier, legs).epoch(len(legs) - 1, position.epoch)

    def course(self, earlier: Sequence[Any], legs: Sequence[Leg]) -> Course:
        return Course(legs, partial(self._find, earlier), self._known)

    def with_history(self, position: Position) -> Position:
        """The position with its legs spelt out, even if it has had only this recipe."""
        if position.history.legs:
            return position
        history = changed(position.history, legs=(self.recipe.first_leg,))
        return replace(
            position, epoch=0 if self.recipe.schedule else position.epoch, history=history
        )

    def taking_over(self, position: Position, keys: Sequence[int]) -> Position:
        """Where this recipe starts, after a position under any. `keys` are its sources'."""
        return with_new_leg(position, self.recipe, keys, partial(self.course, position.earlier))

    def on_cluster(self, position: Position, lanes: int, batch: int) -> Position:
        """The position for a cluster with this many lanes, and rows in a global batch.

        If the leg's order depends on those and they have changed, a new leg takes over its rows.
        """
        position = self.with_history(position)
        history, leg = position.history, position.history.legs[-1]
        order = {
            "lanes": lanes if leg.goes_by_turns or leg.balance else 1,
            "batch": batch if leg.per_batch else 1,
        }
        has_run = any(stint.leg == len(history.legs) - 1 for stint in history.stints)
        has_run = bool(position.progress) or (has_run and position.epoch > leg.epoch)
        if has_run and changed(leg, **order) != leg:
            position = self.taking_over(position, [source.key for source in leg.sources])
        *legs, leg = position.history.legs
        done = rows_taken(position.progress)
        stages = tuple(
            changed(stage, start=stage.planned + (done - stage.planned) % batch)
            if stage.planned > done
            else stage
            for stage in leg.stages
        )
        legs.append(changed(leg, stages=stages, **order))
        return replace(position, history=changed(history, legs=tuple(legs)))

    def forget(self) -> None:
        """Let go of the passes that were worked out for earlier positions."""
        self._known = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}
