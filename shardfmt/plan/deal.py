"""Dealing turns to ranks and steps, so that every rank gets equally many batches and rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from shardfmt.format.arrays import Flags, Ints, divided

Tail = Literal["pad", "fill", "drop"]


@dataclass(frozen=True)
class Deal:
    """How the turns from `start` to `stop` are shared among ranks and steps.

    Turn t goes to rank `t % ranks`, as cards are dealt. So the finished steps always hold the first
    turns, and one number says how far all ranks have got.
    """

    start: int
    stop: int
    ranks: int
    batch_size: int
    tail: Tail

    @property
    def global_batch(self) -> int:
        """The rows of a whole step, on all ranks together."""
        return self.ranks * self.batch_size

    @cached_property
    def steps(self) -> int:
        whole, odd = divmod(self.stop - self.start, self.global_batch)
        return whole + (odd > 0 and self.tail != "drop")

    @cached_property
    def rows_per_rank(self) -> int:
        """The rows that every rank yields, with filler."""
        if self.tail == "pad":
            return -(-(self.stop - self.start) // self.ranks)
        return self.steps * self.batch_size

    @cached_property
    def end(self) -> int:
        """The turn after the last one that is dealt."""
        return min(self.stop, self.start + self.rows_per_rank * self.ranks)

    def taken(self, steps: Ints) -> Ints:
        """The first turn of each step; for the step after the last, `end`."""
        turns = np.minimum(self.start + steps * self.global_batch, self.end)
        return np.where(steps == self.steps - 1, self._last_start, turns)

    def sizes(self, steps: Ints) -> Ints:
        """The rows in each step's batch, with filler."""
        return np.minimum(self.batch_size, self.rows_per_rank - steps * self.batch_size)

    def turns(self, rank: int, steps: Ints) -> tuple[Ints, Flags]:
        """The turn of each row of a rank's batches, and which rows are filler.

        Filler has the turn of a real row to copy: its batch's first, or else the very last.
        """
        low, high = self.taken(steps)[:, None], self.taken(steps + 1)[:, None]
        first = low + (rank - low) % self.ranks
        rows = np.arange(min(self.batch_size, self.rows_per_rank))
        turns = first + rows * self.ranks
        filler = turns >= high
        if not filler.any():  # So no batch is short, either.
            return turns.ravel(), filler.ravel()
        turns = np.where(filler, np.where(first < high, first, self.stop - 1), turns)
        present = rows < self.sizes(steps)[:, None]
        return turns[present], filler[present]

    def steps_of(self, rank: int, turns: Ints) -> Ints:
        """The step at which a rank needs each turn, as a row or for filler; -1 for never."""
        ours = (divided(turns, self.ranks)[1] == rank) & (turns >= self.start) & (turns < self.end)
        if self.steps and (rank - self._last_start) % self.ranks >= self.end - self._last_start:
            ours |= turns == self.stop - 1
        steps = (turns - self.start) // self.global_batch
        return np.where(ours, np.where(turns >= self._last_start, self.steps - 1, steps), -1)

    @cached_property
    def _last_start(self) -> int:
        """The last step's first turn. It is earlier if a batch would otherwise be all filler."""
        turn = self.start + max(0, self.steps - 1) * self.global_batch
        return min(turn, self.end - self.ranks) if self.steps > 1 and self.batch_size > 1 else turn
