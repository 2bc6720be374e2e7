"""`Budget`, and how samples of given sizes are cut into batches that stay within one."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints
from shardfmt.plan.randomness import Random

# Samples whose sizes differ by less than this share may change places from one epoch to the next.
# It adds about a third as much padding.
_PLAY = 0.03


@dataclass(frozen=True)
class Budget:
    """A batch size that counts tokens, seconds or another unit, instead of rows.

    In each batch, the number of rows times the longest row stays within `limit`. Samples of similar
    length share a batch, which saves padding, and the ranks get similar batches in each step. The
    price is that batches differ in their number of rows, and that samples never come in stored
    order.

    Under torch's own `DataLoader`, pass `batch_size=None` and a `collate_fn`, since the dataset
    then yields each batch as a list of rows.

    Args:
        limit: The most tokens in a batch, with padding, or the most of `column`'s unit.
        column: A column of numbers, such as seconds, or of lists of numbers, whose items are then
            counted. By default the tokens are counted.
    """

    limit: float
    _: KW_ONLY
    column: str | None = None

    def __post_init__(self) -> None:
        limit = self.limit
        if isinstance(limit, bool) or not isinstance(limit, Real) or not 0 < limit < math.inf:
            raise UsageError(f"A Budget's limit must be a number above 0, not {limit!r:.60}.")
        if not isinstance(self.column, str | None):
            raise UsageError(f"column must be the name of a column, not {self.column!r:.60}.")
        # 200 and 200.0 are one budget, also to a saved state.
        object.__setattr__(self, "limit", int(limit) if limit == int(limit) else float(limit))


def split_batch_size(batch_size: int | Budget) -> tuple[int, Budget | None]:
    """The plan's rows in a batch, and the budget. Under one, a row of the plan is a whole batch."""
    return (1, batch_size) if isinstance(batch_size, Budget) else (batch_size, None)


def batch_sizes(sizes: Array, limit: float) -> Ints:
    """The rows in each batch, when each takes as many of the largest samples left as it can.

    No other way makes fewer batches.
    """
    capacities = np.sort(_capacities(sizes, limit))
    rows, batches, done = [], [], 0
    while done < len(capacities):
        each = min(capacities.item(done), len(capacities) - done)
        # Equal batches follow while such a sample starts them, and enough are left to fill them.
        alike = int(capacities.searchsorted(each, side="right")) - done
        count = max(1, min(-(-alike // each), (len(capacities) - done) // each))
        rows.append(each)
        batches.append(count)
        done += each * count
    return np.repeat(np.array(rows, np.int64), batches)


def batches(sizes: Array, limit: float, random: Random | None) -> tuple[Ints, Ints]:
    """The samples in the order in which they fill the batches, and the rows in each batch.

    `random` changes who shares a batch, but no batch's rows: it only swaps samples of about the
    same size that fit in exactly the same batches.
    """
    rows = batch_sizes(sizes, limit)
    fits = np.unique(rows).searchsorted(_capacities(sizes, limit), side="right")
    keys = sizes.astype(np.float64)
    if random is not None:
        keys = keys * (1 + _PLAY * random.random_sample(len(sizes)))
    return np.lexsort((-keys, fits)), rows


def _capacities(sizes: Array, limit: float) -> Ints:
    """The most rows in a batch whose largest sample is of each size."""
    sizes = sizes.astype(np.float64)
    with np.errstate(divide="ignore", over="ignore"):
        rows = np.floor(np.minimum(limit / np.abs(sizes), len(sizes)))
    # The quotient may have been rounded up to a whole number.
    capacities: Ints = (rows - (rows * sizes > limit)).astype(np.int64)
    return capacities
