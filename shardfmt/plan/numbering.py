"""Numbering an epoch's rows for a loader that gives batch k of a list to rank k mod ranks."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.cluster import Share


@dataclass(frozen=True)
class Numbering:
    """The indices of a map view: which row of the epoch each number stands for.

    Every real row has exactly one number, so any sampler that takes each number once is right.
    Filler makes the last global batch whole, or the loader would repeat real rows. It comes last,
    where Accelerate cuts it off the gathered results, unless `spread` deals it among the ranks.
    """

    share: Share
    """Any rank's share of a whole epoch."""
    spread: bool = False

    def __len__(self) -> int:
        deal = self.share.deal
        return deal.rows_per_rank if deal.ranks == 1 else deal.steps * self._global_batch

    @property
    def real_rows(self) -> int:
        return self.share.deal.end

    def rows(self, numbers: Ints) -> tuple[Ints, Flags]:
        """Each number's position in the epoch, and which are filler. Filler names a row to copy."""
        deal = self.share.deal
        batches, rows = np.divmod(numbers, deal.batch_size)
        steps, ranks = np.divmod(batches, deal.ranks)
        dealt = steps * self._global_batch + rows * deal.ranks + ranks
        turns, filler = numbers.copy() if self._in_order else dealt, np.zeros(len(numbers), bool)
        ending = steps >= self._whole_steps
        if self.spread:
            filled = replace(deal, tail="fill")
            for batch in np.unique(batches[ending]).tolist():
                step, rank = divmod(batch, deal.ranks)
                own, marks = filled.turns(rank, np.array([step]))
                here = batches == batch
                turns[here], filler[here] = own[rows[here]], marks[rows[here]]
        elif ending.any():
            turns[ending], filler[ending] = self._real_first(numbers[ending])
        return self.share.lanes.positions(turns), filler

    def batch(self, numbers: Ints) -> int | None:
        """Which batch the numbers are, if they are exactly one that `stream` gives."""
        size = self.share.deal.batch_size
        batch = int(numbers[0]) // size
        is_batch = np.array_equal(numbers, np.arange(batch * size, (batch + 1) * size))
        return batch if is_batch and batch < self.streamed_batches else None

    @property
    def streamed_batches(self) -> int:
        return self._whole_steps * self.share.deal.ranks

    def stream(self, batch: int, workers: int) -> Share:
        """This batch, and those that follow it for the same worker of the same rank."""
        # Without the ending, the deal has no reason to move rows.
        deal = replace(self.share.deal, stop=self._whole_steps * self._global_batch)
        if self._in_order:
            alone = replace(self.share, deal=replace(deal, ranks=1), rank=0)
            return alone.of_worker(batch, deal.ranks * workers)
        step, rank = divmod(batch, deal.ranks)
        return replace(self.share, deal=deal, rank=rank).of_worker(step, workers)

    @property
    def _in_order(self) -> bool:
        """Whether rows are numbered in order. Every rank reads a single lane whole anyway."""
        return self.share.lanes.count == 1

    @property
    def _global_batch(self) -> int:
        return self.share.deal.global_batch

    @cached_property
    def _whole_steps(self) -> int:
        """The steps before the ending. Spreading may move rows from the last but one."""
        whole, odd = divmod(self.real_rows, self._global_batch)
        return max(0, whole - 1) if odd and self.spread else whole

    def _real_first(self, numbers: Ints) -> tuple[Ints, Flags]:
        """Filler repeats the real rows of its own batch in turn, or else those of its step."""
        size, end = self.share.deal.batch_size, self.real_rows
        in_batch, in_step = numbers // size * size, end // self._global_batch * self._global_batch
        first = np.where(in_batch < end, in_batch, in_step)
        return first + (numbers - first) % (end - first), numbers >= end
