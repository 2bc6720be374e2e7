"""The rules by which each layout makes rows of a window's samples, given only their lengths."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.plan import costs, packing
from shardfmt.plan.arrangement import Arrangement, Pieces, cut
from shardfmt.plan.budget import Budget, batch_sizes, batches
from shardfmt.plan.layouts import Layout, Overlong, Pack, Pad
from shardfmt.plan.packing import BestFit
from shardfmt.plan.randomness import Random

_GROUP_SIZE = 1024


class Rules(ABC):
    """All that the planner knows of a layout: how to count and arrange rows, given lengths."""

    has_tokens = True
    width: int | None = None
    """The tokens in a row, if all rows are equally wide."""
    limit: int | None = None
    """The length beyond which a sample falls under the `overlong` policy."""
    overlong: Overlong = "split"
    how_to_lengthen = "Make the rows longer"
    """The advice for a sample that is overlong."""
    shares_rows = False
    """Whether samples share a row's tokens, so that an empty sample gets no place."""
    fixed_windows = False
    """Whether the number of rows depends on who shares a window, which no seed may then change."""
    cuts_anywhere = False
    """Whether rows end in the middle of samples that would fit in one."""
    reorders = False
    """Whether the rows depend on the windows even without shuffling."""
    is_balanced = False
    """Whether a window's rows are in a known order of cost, by which `Balance` deals them."""

    @abstractmethod
    def describe(self, column: str | None) -> str:
        """All that decides which samples make which row. States and stored plans hold this text."""

    @abstractmethod
    def rows_from_totals(self, samples: Ints, tokens: Ints) -> Ints | None:
        """The rows of groups in which no sample is overlong; None if that takes their lengths."""

    @abstractmethod
    def count(self, lengths: Ints) -> tuple[int, BestFit | None]:
        """The number of rows that `arrange` makes, and the best fit if counting took one."""

    @abstractmethod
    def arrange(
        self, lengths: Ints, random: Random | None, fit: BestFit | None = None
    ) -> Arrangement:
        """The rows of a window whose samples have these lengths.

        `random` shuffles the rows and what they hold, but never changes their number.

        `fit` saves work: it is what `count` gave for the same lengths.
        """

    def of(self, indices: Ints) -> "Rules":
        """The rules for counting and arranging the samples at these stored positions."""
        return self

    def costs(self, rows: Arrangement) -> Array:
        """What each of the arranged rows costs a model, in any unit."""
        return costs.of_attention(rows)

    def typical_costs(self, lengths: Ints) -> list[float]:
        """`costs.typical` for the rows of one window."""
        return costs.typical(self.costs(self.arrange(lengths, None)))

    def cut(self, lengths: Ints) -> Pieces:
        """The samples as pieces that fit rows. An empty sample gets a row of its own, or none."""
        return cut(lengths, self.limit, self.overlong, keeps_empty=not self.shares_rows)


def rules_of(layout: Layout, budget: Budget | None = None) -> Rules:
    if not isinstance(layout, Pack | Pad | None):
        raise UsageError(f"layout must be Pack(...), Pad(...) or None, not {layout!r}.")
    if budget is not None:
        if isinstance(layout, Pack):
            raise UsageError(
                f"Packed rows all have {layout.seq_len:,} tokens, so a Budget has nothing to vary. "
                "Pass a number of rows as batch_size, or use Pad."
            )
        return BudgetRules(layout, budget)
    if layout is None:
        return PlainRules()
    return PadRules(layout) if isinstance(layout, Pad) else PackRules(layout)


class PlainRules(Rules):
    """The rules without a layout: each sample is a row."""

    has_tokens = False

    def describe(self, column: str | None) -> str:
        return "plain samples"

    def rows_from_totals(self, samples: Ints, tokens: Ints) -> Ints | None:
        return samples

    def count(self, lengths: Ints) -> tuple[int, BestFit | None]:
        return len(self.cut(lengths).kept), None

    def arrange(
        self, lengths: Ints, random: Random | None, fit: BestFit | None = None
    ) -> Arrangement:
        pieces = self.cut(lengths)
        order = pieces.kept if random is None else random.permutation(pieces.kept)
        return Arrangement(pieces, order, np.arange(len(order)), np.ones(len(order), np.int64))


class PadRules(PlainRules):
    """The rules of `Pad`: each piece of a sample is a row."""

    has_tokens = True

    def __init__(self, layout: Pad) -> None:
        self.width, self.limit = layout._width, layout._limit
        self.overlong, grouping = layout.overlong, layout.group_by_length
        self._group_size = _GROUP_SIZE if grouping is True else int(grouping)
        self.reorders = bool(grouping)

    def describe(self, column: str | None) -> str:
        return (
            f"Pad(max_length={self.limit}, group_by_length={self._group_size}, "
            f"overlong={self.overlong!r}, column={column!r})"
        )

    def arrange(
        self, lengths: Ints, random: Random | None, fit: BestFit | None = None
    ) -> Arrangement:
        rows = super().arrange(lengths, random)
        if not self._group_size:
            return rows
        # Groups are sorted up and down in turn, so that a batch that spans two is still even.
        # Batch sizes play no part, so that a state can be resumed with another one.
        order, lengths = rows.order, rows.pieces.length[rows.order]
        size = min(self._group_size, max(64, len(order) // 8))  # Never sort a whole small window.
        group = np.arange(len(order)) // size
        by_length = np.lexsort((np.where(group % 2, lengths, -lengths), group))
        return replace(rows, order=order[by_length])


class BudgetRules(Rules):
    """The rules under a `Budget`.

    A row of the plan is a whole batch, with a piece for each row of that batch.

    No size may be over the limit: `fitted_layout` sees to that for tokens, and `sized` for values.
    """

    fixed_windows = reorders = is_balanced = True

    def __init__(self, layout: Pad | None, budget: Budget) -> None:
        self.layout, self.budget = layout, budget
        self._rows = rules_of(layout)
        self.has_tokens, self.limit = self._rows.has_tokens, self._rows.limit
        self.overlong = self._rows.overlong
        if layout and 0 <= budget.limit - (self.limit or 0) < layout.multiple_of:
            self.how_to_lengthen = "Raise the Budget"
        self.values: Array | None = None
        """Each sample's size, unless the sizes are the lengths of the layout's tokens."""
        self._digest = ""

    def describe(self, column: str | None) -> str:
        text = f"{self._rows.describe(column)} in {self.budget!r}"
        if self.layout and self.values is None:
            text += f" of width {self.layout.length or f'a multiple of {self.layout.multiple_of}'}"
        return f"{text} with the sizes {self._digest}" if self._digest else text

    def with_values(self, values: Array, digest: str = "") -> "BudgetRules":
        """The same rules for samples of these sizes, which must be within the limit.

        `digest` names the values, unless the dataset's fingerprint and the column's name do.
        """
        rules = copy.copy(self)
        rules.values, rules._digest = values, digest
        return rules

    def of(self, indices: Ints) -> "BudgetRules":
        return self if self.values is None else self.with_values(self.values[indices])

    def rows_from_totals(self, samples: Ints, tokens: Ints) -> Ints | None:
        return None

    def count(self, lengths: Ints) -> tuple[int, BestFit | None]:
        pieces = self.cut(lengths)
        return len(batch_sizes(self.sizes(pieces)[pieces.kept], self.budget.limit)), None

    def arrange(
        self, lengths: Ints, random: Random | None, fit: BestFit | None = None
    ) -> Arrangement:
        pieces = self.cut(lengths)
        order, count = batches(self.sizes(pieces)[pieces.kept], self.budget.limit, random)
        rows = Arrangement(pieces, pieces.kept[order], offsets_of(count)[:-1], count)
        return costs.in_known_order(rows, self.costs(rows), random)

    def costs(self, rows: Arrangement) -> Array:
        """Each batch's largest size. All batches are about as full, so that is what differs."""
        sizes, in_order = self.sizes(rows.pieces)[rows.order], np.argsort(rows.first)
        largest = np.empty(len(in_order), sizes.dtype)
        largest[in_order] = np.maximum.reduceat(sizes, rows.first[in_order])
        return largest

    def filled(self, rows: Arrangement) -> float:
        """How much of these batches is no padding."""
        sizes = rows.pieces.length if self.values is None else self.sizes(rows.pieces)
        return float(sizes[rows.order].sum())

    def sizes(self, pieces: Pieces) -> Array:
        """What each piece counts for in the budget: its sample's value, or its padded length."""
        if self.values is not None:
            return self.values[pieces.sample].astype(np.float64)
        assert self.layout is not None
        lengths, step = np.maximum(pieces.length, self.layout._width or 1), self.layout.multiple_of
        padded: Array = -(-lengths // step) * step
        return padded


class PackRules(Rules):
    """The rules of `Pack`: several pieces make a row."""

    shares_rows = fixed_windows = reorders = True
    width: int

    def __init__(self, layout: Pack) -> None:
        self.width, self.overlong = layout.seq_len, layout.overlong
        self._strategy, self._most = layout.strategy, layout.max_samples
        self.cuts_anywhere, self.is_balanced = layout.strategy == "concat", layout.balance
        self.limit = None if self.cuts_anywhere and layout.overlong == "split" else layout.seq_len

    def describe(self, column: str | None) -> str:
        balance = ", balance=True" if self.is_balanced else ""
        return (
            f"Pack({self.width}, strategy={self._strategy!r}, max_samples={self._most}, "
            f"overlong={self.overlong!r}, column={column!r}{balance})"
        )

    def rows_from_totals(self, samples: Ints, tokens: Ints) -> Ints | None:
        return -(-tokens // self.width) if self._strategy == "concat" and not self._most else None

    def count(self, lengths: Ints) -> tuple[int, BestFit | None]:
        if self._strategy == "best-fit":
            fit = self._fit(lengths)
            return fit.rows, fit
        pieces = self.cut(lengths)
        offsets = offsets_of(pieces.length[pieces.kept])
        if self._strategy == "in-order":
            return len(packing.in_order(offsets, self.width, self._most)), None
        return len(packing.concat(offsets, self.width, self._most)) - 1, None

    def arrange(
        self, lengths: Ints, random: Random | None, fit: BestFit | None = None
    ) -> Arrangement:
        pieces = self.cut(lengths)
        if self._strategy == "best-fit":
            order, count = self._best_fit(pieces, random, fit or self._fit(lengths))
        elif self._strategy == "in-order":
            order = pieces.kept
            count = packing.in_order(offsets_of(pieces.length[order]), self.width, self._most)
        else:
            pieces, count = self._concat(pieces, random)
            order = pieces.kept
        first = offsets_of(count)[:-1]
        if random is not None:
            rows = random.permutation(len(count))
        else:
            rows = np.argsort(np.minimum.reduceat(order, first), kind="stable")
        packed = Arrangement(pieces, order, first[rows], count[rows])
        if self.is_balanced:
            return costs.in_known_order(packed, self.costs(packed), random)
        return packed

    def _fit(self, lengths: Ints) -> BestFit:
        """Only the overlong samples are cut, as the others count as they are."""
        fits = lengths <= self.width
        pieces = self.cut(lengths[~fits])
        histogram = np.bincount(np.concatenate([lengths[fits], pieces.length[pieces.kept]]))
        histogram[:1] = 0
        return packing.best_fit(histogram, self.width, self._most)

    def _best_fit(self, pieces: Pieces, random: Random | None, fit: BestFit) -> tuple[Ints, Ints]:
        # The packing depends on the lengths alone; the shuffle decides among equally long pieces.
        kept = pieces.kept if random is None else random.permutation(pieces.kept)
        slots, count = fit.slots()
        order = np.empty_like(kept)
        order[slots] = kept[_stable_order(self.width - pieces.length[kept])]
        return order, count

    def _concat(self, pieces: Pieces, random: Random | None) -> tuple[Pieces, Ints]:
        """Cut the pieces again where rows end. The kept ones come in the order of the rows."""
        # Under a cap, the order of the samples would change the number of rows.
        kept = pieces.kept if random is None or self._most else random.permutation(pieces.kept)
        offsets = offsets_of(pieces.length[kept])
        edges = packing.concat(offsets, self.width, self._most)
        at_edge = offsets.searchsorted(edges, side="right") - 1
        is_cut = offsets[at_edge] != edges
        # Each cut adds a part after its piece, both in stored order and in the order of the rows.
        places = at_edge[is_cut]
        parts = 1 + np.bincount(kept[places], minlength=len(pieces.length))
        firsts = offsets_of(parts)[kept]
        nth = 1 + np.arange(len(places)) - places.searchsorted(places)
        order = np.insert(firsts, places + 1, firsts[places] + nth)
        length = np.repeat(pieces.length, parts)
        length[order] = np.diff(np.insert(offsets, places + 1, edges[is_cut]))
        recut = Pieces(np.repeat(pieces.sample, parts), length, kept=order)
        return recut, np.diff(at_edge + is_cut.cumsum())


def _stable_order(values: Array) -> Ints:
    # NumPy sorts 16-bit numbers in linear time.
    return np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")
