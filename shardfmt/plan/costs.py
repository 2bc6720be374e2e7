"""What a row costs a model, and an order of a window's rows in which a row's number tells its cost.

Ranks are dealt their rows by arithmetic, before anyone has read them. So a window puts its rows in
an order that all know beforehand: row 0 is among its cheapest, row 1 costs more than 62% of them,
row 2 more than 24%, and so on by the golden ratio. Any few dozen rows in a stretch then cover all
costs evenly, and `balance.py` can sort them by their numbers alone.
"""

from dataclasses import replace

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.randomness import Random

# In a dense transformer of width 4,096, attention doubles the cost of a sequence of this length.
_DOUBLING_LENGTH = 49_152
_GOLDEN_RATIO = 0x9E3779B9  # Its fraction, in 32 bits.
# Rows are shuffled within this many classes of cost, so that every epoch has another order.
_CLASSES = 64
_QUANTILES = np.arange(9) / 8


def of_attention(rows: Arrangement) -> Ints:
    """The cost of each packed row: a piece of n tokens costs n (1 + n / 49,152), times 49,152."""
    lengths = rows.pieces.length[rows.order]
    totals = offsets_of(lengths * (_DOUBLING_LENGTH + lengths))
    costs: Ints = totals[rows.first + rows.count] - totals[rows.first]
    return costs


def typical(costs: Array) -> list[float]:
    """Some rows' costs at even quantiles, by which they compare with another source's rows."""
    chosen = np.sort(costs)[(_QUANTILES * (len(costs) - 1)).astype(np.int64)]
    return [float(cost) for cost in chosen]


def guessed(mean_length: int, width: int) -> list[float]:
    """`typical` for full rows, if the pieces in a row have up to four times the mean length."""
    lengths = np.minimum(width, 4 * mean_length * _QUANTILES)
    return [float(cost) for cost in width * (_DOUBLING_LENGTH + lengths)]


def quantiles(numbers: Ints) -> Array:
    """For the rows of these numbers in a window, about what share of its rows are cheaper."""
    return numbers * _GOLDEN_RATIO % 2**32 / 2**32


def known_order(costs: Array, random: Random | None) -> Ints:
    """Rows of these costs, in the order that `quantiles` describes."""
    count = len(costs)
    by_cost = np.argsort(costs, kind="stable")
    if random is not None:
        classes = np.arange(count) * _CLASSES // max(1, count)
        by_cost = by_cost[np.lexsort((random.random_sample(count), classes))]
    order = np.empty_like(by_cost)
    order[np.argsort(quantiles(np.arange(count)), kind="stable")] = by_cost
    return order


def in_known_order(rows: Arrangement, costs: Array, random: Random | None) -> Arrangement:
    order = known_order(costs, random)
    return replace(rows, first=rows.first[order], count=rows.count[order])
