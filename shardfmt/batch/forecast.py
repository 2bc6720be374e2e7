"""The padding and the waiting that a plan leads to, estimated from a few of its windows."""

from collections.abc import Sequence

import numpy as np

from shardfmt.batch.lengths import slot_lengths
from shardfmt.batch.measure import Measure
from shardfmt.format.arrays import Array
from shardfmt.plan import waiting
from shardfmt.plan.planner import Plan
from shardfmt.plan.rules import BudgetRules, PackRules
from shardfmt.read.reader import Reader

_WINDOWS = 8


def forecast(
    readers: Sequence[Reader],
    measures: Sequence[Measure],
    plans: Sequence[Plan],
    weights: Sequence[float],
    lanes: int,
    ranks: int,
    batch_size: int,
    per_batch: bool = False,
) -> dict[str, float | None]:
    """A summary's `padding` under a budget, and its `waiting` and `waiting_balanced` under `Pack`.

    `weights` are the rows that each source gives to an epoch, or to a run by steps.
    """
    found = dict[str, float | None].fromkeys(["padding", "waiting", "waiting_balanced"])
    used = [n for n, plan in enumerate(plans) if weights[n] and plan.rows]
    rules, rows = plans[0].rules, np.array([weights[n] for n in used], np.float64)
    if not used or not isinstance(rules, BudgetRules | PackRules):
        return found
    if isinstance(rules, PackRules) and ranks == 1:
        return found | {"waiting": 0.0, "waiting_balanced": 0.0}
    samples = [_Sample(readers[n], measures[n], plans[n]) for n in used]
    if isinstance(rules, BudgetRules):
        filled, places = rows @ [each.mean_batch() for each in samples]
        return found | {"padding": float(1 - filled / places) if places else 0.0}
    pairs = zip(samples, rows.tolist(), strict=True)
    sources = [waiting.Source(each.plan, each.costs(), count) for each, count in pairs]
    without, balanced = waiting.expected(sources, lanes, ranks, batch_size, per_batch)
    return found | {"waiting": without, "waiting_balanced": balanced}


class _Sample:
    """The rows of some windows from all over one source's first pass."""

    def __init__(self, reader: Reader, measure: Measure, plan: Plan) -> None:
        self.plan, one_pass = plan, plan.one_pass(0)
        middles = (2 * np.arange(_WINDOWS) + 1) * plan.rows // (2 * _WINDOWS)
        slots = map(one_pass.slot, np.unique(one_pass.locate(middles)[0]).tolist())
        self._windows = [
            (plan.rules.of(slot.indices), slot.arrange(slot_lengths(reader, measure, slot)))
            for slot in slots
        ]

    def costs(self) -> list[Array]:
        """For each window, what each of its rows costs."""
        return [rules.costs(rows) for rules, rows in self._windows]

    def mean_batch(self) -> Array:
        """Of a budget's batch: what its samples fill, and its rows times its longest."""
        totals = np.zeros(2)
        for rules, rows in self._windows:
            assert isinstance(rules, BudgetRules)
            totals += rules.filled(rows), float(rules.costs(rows) @ rows.count)
        return totals / sum(len(rows.count) for _, rows in self._windows)
