"""One pass over a dataset: its windows in order, and the rows of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.randomness import Random, random_for
from shardfmt.plan.windows import Blocks, Pools

_KEPT_POOLS = 64


@dataclass(frozen=True)
class Slot:
    """A window in its place in a pass."""

    blocks: Blocks
    rows: int
    arrange: Callable[[Ints], Arrangement]
    """Gives the rows, from the lengths of all the blocks' samples in stored order."""

    @property
    def indices(self) -> Ints:
        return self.blocks.indices()

    @property
    def tokens(self) -> int:
        return int(self.blocks.tokens.sum())


@dataclass(frozen=True)
class DealtPool:
    """A pool's blocks, once each has been given to one of the pool's windows."""

    blocks: Blocks
    window: Ints
    """The window of each block."""
    rows: Ints
    """The number of rows in each window, which may be 0."""


Arrange = Callable[[int, Blocks, int, Random | None, Ints], Arrangement]
"""Arranges a window, given its number in the dataset, its blocks, rows, shuffle and lengths."""


@dataclass(frozen=True)
class PassOrder:
    """The pools in a pass's order. Each has `width` slots, one for each window that it may have.

    A pool is dealt only when a row of it is asked for, since that reads its block tables.
    """

    pools: Pools
    order: Ints
    pool_starts: Ints
    """The first row of the pool in each place, and then the number of all rows."""
    width: int
    labels: tuple[int | str, ...] | None
    """Seed the shuffles, if there are any."""
    deal: Callable[[int], DealtPool]
    arrange: Arrange

    def __len__(self) -> int:
        return len(self.order) * self.width

    @property
    def rows(self) -> int:
        return int(self.pool_starts[-1])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The slot of each of these rows of the pass, and its number among that slot's rows."""
        places = self.pool_starts.searchsorted(rows, side="right") - 1
        if self.width == 1:
            return places, rows - self.pool_starts[places]
        used = places[:1] if (places == places[:1]).all() else np.unique(places)
        starts = np.concatenate([rows[:0], *map(self._starts_in, used.tolist())])
        slots = (used[:, None] * self.width + np.arange(self.width)).ravel()
        found = starts.searchsorted(rows, side="right") - 1
        return slots[found], rows - starts[found]

    def starts(self) -> Ints:
        """The first row of every slot, and then the number of all rows. It deals every pool."""
        if self.width == 1:
            return self.pool_starts
        return np.concatenate([*map(self._starts_in, range(len(self.order))), [self.rows]])

    def slot(self, number: int) -> Slot:
        place, turn = divmod(number, self.width)
        pool, windows = self._pool(place)
        window = int(windows[turn])
        blocks, rows = pool.blocks.take(pool.window == window), int(pool.rows[window])
        in_dataset = int(self.order[place]) * self.width + window

        def arrange(lengths: Ints) -> Arrangement:
            return self.arrange(in_dataset, blocks, rows, self.random(number), lengths)

        return Slot(blocks, rows, arrange)

    def random(self, slot: int) -> Random | None:
        """What shuffles the rows of a slot."""
        return None if self.labels is None else random_for(*self.labels, slot)

    def pool(self, place: int) -> DealtPool:
        return self._pool(place)[0]

    def window(self, place: int, window: int) -> tuple[int, int, int]:
        """The first row, the end and the slot of one of the windows of the pool in some place."""
        pool, windows = self._pool(place)
        turn = windows.tolist().index(window)
        first = int(self.pool_starts[place] + pool.rows[windows[:turn]].sum())
        return first, first + int(pool.rows[window]), place * self.width + turn

    def slot_with(self, run: int, index: int) -> tuple[int, Slot]:
        """The first row and the slot of the window that has a sample, which lies in this run."""
        member = np.flatnonzero(self.pools.members == run)[0]
        number = self.pools.bounds.searchsorted(member, side="right") - 1
        pool = self.pool(place := int(np.flatnonzero(self.order == number)[0]))
        block = pool.blocks.first_samples.searchsorted(index, side="right") - 1
        first, _, slot = self.window(place, int(pool.window[block]))
        return first, self.slot(slot)

    def _starts_in(self, place: int) -> Ints:
        pool, windows = self._pool(place)
        starts: Ints = self.pool_starts[place] + offsets_of(pool.rows[windows])[:-1]
        return starts

    def _pool(self, place: int) -> tuple[DealtPool, Ints]:
        """A pool, and its windows in the order of their slots."""
        if (found := self._dealt.get(place)) is None:
            if len(self._dealt) >= _KEPT_POOLS:
                self._dealt.pop(next(iter(self._dealt.copy())), None)
            pool, windows = self.deal(int(self.order[place])), np.arange(self.width)
            if self.labels and (used := np.flatnonzero(pool.rows).max(initial=0) + 1) > 1:
                # They go round in either direction, so that neighbouring blocks stay neighbours.
                first, backwards = random_for(*self.labels, "pool", place).randint([used, 2])
                windows[:used] = (first + windows[:used] * (-1 if backwards else 1)) % used
            found = self._dealt[place] = pool, windows
        return found

    @cached_property
    def _dealt(self) -> dict[int, tuple[DealtPool, Ints]]:
        return {}
