"""Batches under a `Budget`, where each row of the plan is a whole batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardfmt.batch.rows import Rows
from shardfmt.batch.token_names import column_named, token_column_names
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Flags, ranges
from shardfmt.plan.budget import Budget
from shardfmt.plan.layouts import Layout, Pad
from shardfmt.plan.rules import rules_of
from shardfmt.read.reader import Reader


def fitted_layout(layout: Layout, budget: Budget | None, readers: Sequence[Reader]) -> Layout:
    """The layout, checked, and changed so that more tokens than a budget holds are overlong."""
    rules_of(layout, budget)  # It refuses what is no layout, and Pack under a budget.
    if budget is None or not isinstance(layout, Pad):
        return layout
    layout = replace(layout, group_by_length=False)  # A budget sorts whole windows.
    columns = token_column_names(readers[0], layout)
    counted = [column for column in columns if budget.column in (None, column)]
    if not counted:
        return layout
    widest = int(budget.limit) // layout.multiple_of * layout.multiple_of
    if widest < (least := layout._width or layout.multiple_of):
        raise UsageError(
            f"A row has at least {least:,} tokens here, which is more than the Budget of "
            f"{budget.limit:,}. Raise the budget, or name another column for it to count."
        )
    if layout.length:
        return layout
    given = layout.max_length
    if isinstance(given, Mapping):
        limits = {column_named(readers[0], layout, name): limit for name, limit in given.items()}
    elif len(counted) < len(columns):
        limits = dict.fromkeys(columns, given) if given else {}
    else:
        return replace(layout, max_length=min(widest, given or widest))
    limits |= {column: min(widest, limits.get(column, widest)) for column in counted}
    return replace(layout, max_length=limits)


def unfolded(rows: Rows, sizes: list[int], filler: Flags) -> tuple[Rows, list[int], Flags]:
    """A plan's rows as an assembler takes them: each becomes a batch, with a row for each piece.

    `sizes` are all 1. Filler becomes a batch of one row, since more would gain a rank nothing.
    """
    counts = np.where(filler, 1, rows.count)
    pieces = ranges(rows.first, counts)
    single = Rows(rows.held, rows.pieces, pieces, np.ones_like(pieces))
    return single, counts.tolist(), filler.repeat(counts)
