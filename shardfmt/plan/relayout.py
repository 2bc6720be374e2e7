"""Laying out anew what a pass has not delivered, for other rules or another selection.

The windows stay as they are. What is left of one is found by arranging it as each earlier recipe
did, and taking away the pieces of the rows that were delivered.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of, ranges
from shardfmt.plan.arrangement import Arrangement, Parts, within
from shardfmt.plan.passes import DealtPool, PassOrder
from shardfmt.plan.planned import Planned
from shardfmt.plan.planner import Plan, with_spare_rows
from shardfmt.plan.randomness import Random
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.windows import Blocks

# Up to this many samples are always counted exactly. Batches depend on the number.
MOST_COUNTED = 2**20

_LengthsOf = Callable[[Planned], Ints]
"""One window's lengths, as a recipe measures them."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A pass as one recipe laid it out, and the rows of it that the recipe has not delivered."""

    planned: Planned
    order: PassOrder
    left: Ranges


def relaid(layers: Sequence[Layer], first_plan: Plan, planned: Planned, name: str) -> PassOrder:
    """The same pools in the same order, with the rows that `planned` makes of what is left."""
    relayout = _Relayout(layers, first_plan, planned, name)
    return replace(
        layers[0].order,
        pool_starts=offsets_of(relayout.pool_rows),
        deal=relayout.deal,
        arrange=relayout.arrange,
    )


class _Relayout:
    """Counts the rows that are left in each pool, and later deals and arranges them.

    Counting takes every length, as a plan's own count does. From `concat` to `concat`, a large
    dataset gets by without: the rows that are left bound its tokens, and a pool gets the rows that
    the most would need. The few that it has too many are made by halving others.
    """

    def __init__(
        self, layers: Sequence[Layer], first_plan: Plan, planned: Planned, name: str
    ) -> None:
        self._layers, self._planned, self._first = layers, planned, layers[0].order
        self._places = np.argsort(self._first.order)
        self._width = planned.plan.rules.width or 1
        self._counted: dict[int, Ints] = {}
        """For the pools that were counted exactly, by place: the rows of each window."""
        runs, pools, order = first_plan.metadata.runs, self._first.pools, self._first.order
        if runs.samples.sum() > MOST_COUNTED and self._has_bounds():
            tokens = pools.totals(runs.tokens)[order]
            least, most = self._bounds(tokens, [layer.order.pool_starts for layer in layers])
            slack = (first_plan.windows_in(pools)[order] - 1) * (self._width - 1)
            self.pool_rows = np.where(most > 0, -(-(most + slack) // self._width), 0)
            for place in np.flatnonzero(self.pool_rows > least).tolist():
                self._counted[place] = self._count(place, None)
        else:
            counted = np.array(planned.kept(name, self._count_all), np.int64)
            self._counted = dict(enumerate(counted.reshape(-1, self._first.width)))
            self.pool_rows = np.zeros(len(order), np.int64)
        for place, rows in self._counted.items():
            self.pool_rows[place] = rows.sum()

    def deal(self, pool: int) -> DealtPool:
        place = int(self._places[pool])
        dealt = self._first.pool(place)
        if place in self._counted:
            blocks = _with_tokens(dealt.blocks, self._planned)
            return DealtPool(blocks, dealt.window, self._counted[place])
        tokens = np.bincount(dealt.window, dealt.blocks.tokens, len(dealt.rows)).astype(np.int64)
        least, most = np.empty_like(tokens), np.empty_like(tokens)
        for window in range(len(tokens)):
            spans = [layer.order.window(place, window)[:2] for layer in self._layers]
            bounds = self._bounds(tokens[window : window + 1], list(map(np.array, spans)))
            least[window], most[window] = bounds[0][0], bounds[1][0]
            if -(-most[window] // self._width) > least[window]:  # A row needs at least a token.
                blocks = dealt.blocks.take(dealt.window == window)
                parts = self._left(place, window, blocks, _lengths_in(blocks, None))
                least[window] = most[window] = parts.length.sum()
        rows = with_spare_rows(-(-most // self._width), least, int(self.pool_rows[place]))
        return replace(dealt, rows=rows)

    def arrange(
        self, number: int, blocks: Blocks, rows: int, random: Random | None, lengths: Ints
    ) -> Arrangement:
        pool, window = divmod(number, self._first.width)
        others = _lengths_in(blocks, None)

        def lengths_of(planned: Planned) -> Ints:
            return lengths if planned.measured == self._planned.measured else others(planned)

        parts = self._left(int(self._places[pool]), window, blocks, lengths_of)
        rules = self._planned.plan.rules.of(blocks.indices()[parts.sample])
        return within(lengths, parts, lambda own: rules.arrange(own, random).with_rows(rows))

    def _has_bounds(self) -> bool:
        recipes = [self._planned, *(layer.planned for layer in self._layers)]
        return all(
            each.plan.rules.cuts_anywhere
            and each.plan.counts is None
            and each.measured == self._planned.measured
            for each in recipes
        )

    def _bounds(self, tokens: Ints, starts: Sequence[Ints]) -> tuple[Ints, Ints]:
        """The least and the most that is left of some consecutive pools' or windows' tokens.

        `starts` has, for each layer, their first rows and then their end.
        """
        least = most = tokens
        for layer, own in zip(self._layers, starts, strict=True):
            width, left = layer.planned.plan.rules.width or 1, np.diff(layer.left.below(own))
            taken = np.diff(own) - left
            least = np.maximum(least - taken * width, left)
            most = np.minimum(most - taken, left * width)
        return least, most

    def _count_all(self) -> list[int]:
        lengths: dict[str | None, Array] = {}
        for each in (self._planned, *(layer.planned for layer in self._layers)):
            if each.measured not in lengths:
                lengths[each.measured] = each.lengths()
        return [int(n) for place in range(len(self._places)) for n in self._count(place, lengths)]

    def _count(self, place: int, lengths: dict[str | None, Array] | None) -> Ints:
        """The rows of each window of a pool."""
        dealt = self._first.pool(place)
        rows = np.zeros(len(dealt.rows), np.int64)
        for window in np.unique(dealt.window).tolist():
            first, stop, _ = self._layers[-1].order.window(place, window)
            if lengths is None and not self._layers[-1].left.inside(first, stop).count:
                continue  # Where there are bounds, nothing was left out that could come back.
            blocks = dealt.blocks.take(dealt.window == window)
            parts = self._left(place, window, blocks, _lengths_in(blocks, lengths))
            if len(parts.sample):
                rules = self._planned.plan.rules.of(blocks.indices()[parts.sample])
                rows[window] = rules.count(parts.length)[0]
        return rows

    def _left(self, place: int, window: int, blocks: Blocks, lengths_of: _LengthsOf) -> Parts:
        """The parts of a window's samples that are selected now, and have not been delivered."""
        indices, measured = blocks.indices(), self._planned
        parts: Parts | None = None
        for layer in self._layers:
            first, stop, slot = layer.order.window(place, window)
            taken = (Ranges.between(first, stop) - layer.left).shifted(-first)
            if not taken.count:
                continue
            parts = _as_measured(parts, measured, layer.planned, lengths_of)
            measured, is_ours = layer.planned, _is_selected(layer.planned, indices[parts.sample])
            ours = parts.take(is_ours)
            rules = layer.planned.plan.rules.of(indices[ours.sample])
            if taken.count == stop - first:
                pieces = rules.cut(ours.length)
                left = ours.without(pieces, pieces.kept)
            else:
                random, rows = layer.order.random(slot), taken.numbers()
                arranged = rules.arrange(ours.length, random).with_rows(stop - first)
                used = arranged.order[ranges(arranged.first[rows], arranged.count[rows])]
                left = ours.without(arranged.pieces, used)
            parts = left + parts.take(~is_ours)
        planned = self._planned
        if parts is not None:
            parts = parts.take(_is_selected(planned, indices[parts.sample]))
            if measured.measured != planned.measured or not planned.takes_parts:
                _refuse_parts(parts, lengths_of(measured), indices, planned)
        parts = _as_measured(parts, measured, planned, lengths_of)
        return parts.take(_is_selected(planned, indices[parts.sample]))


def _lengths_in(blocks: Blocks, known: dict[str | None, Array] | None) -> _LengthsOf:
    """`known` has the lengths of all samples for each measure, if they have been read."""
    found: dict[str | None, Ints] = {}
    indices = functools.cache(blocks.indices)

    def lengths_of(planned: Planned) -> Ints:
        if (name := planned.measured) not in found:
            own = planned.lengths_of(blocks) if known is None else known[name][indices()]
            found[name] = own.astype(np.int64)
        return found[name]

    return lengths_of


def _as_measured(parts: Parts | None, old: Planned, new: Planned, lengths_of: _LengthsOf) -> Parts:
    """Parts in the lengths of another recipe. None stands for all samples, whole."""
    if parts is None:
        return Parts.whole(lengths_of(new))
    if old.measured == new.measured:
        return parts
    # A sample that is cut is not selected here, or `_refuse_parts` would have stopped the change.
    is_whole = parts.length == lengths_of(old)[parts.sample]
    return Parts.whole(lengths_of(new)).take(parts.sample[is_whole])


def _with_tokens(blocks: Blocks, planned: Planned) -> Blocks:
    return replace(blocks, tokens=planned.tokens_in(blocks))


def _is_selected(planned: Planned, indices: Ints) -> Flags:
    selected = planned.plan.metadata.selected
    return np.ones(len(indices), bool) if selected is None else selected(indices)


def _refuse_parts(parts: Parts, lengths: Ints, indices: Ints, planned: Planned) -> None:
    if len(cut := parts.sample[parts.length < lengths[parts.sample]]):
        raise UsageError(
            f"The change cannot be honoured: sample {indices[cut[0]]} of {planned.location} has "
            "been delivered in part, and the new layout cannot take the rest of a sample.\n"
            "Go on with Pack or Pad on the same column of tokens until that pass has ended, or "
            "start a new run."
        )
