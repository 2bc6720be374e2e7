"""Fetching any rows of an epoch, from only the blocks that hold them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.rows import Rows, Window
from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.blend import Blend
from shardfmt.read.blocks import Blocks, Recent
from shardfmt.read.reader import Reader

_BLOCK_BYTES = 256 * 2**20
_PLAN_BYTES = 512 * 2**20


@dataclass(frozen=True)
class _PlannedWindow:
    """A window's samples and rows, and the positions in the epoch of the rows that belong to it."""

    source: int
    indices: Ints
    whole: Arrangement
    rows: Ints
    positions: Ints


class BlockFetcher:
    """Rows in any order, at the cost of a block for each of their samples.

    A window's rows follow from its samples' lengths, so the window itself need not be read.
    """

    def __init__(self, readers: Sequence[Reader], blend: Blend, assembler: Assembler) -> None:
        self._readers, self._assembler = readers, assembler
        self._epoch = functools.lru_cache(2)(blend.epoch)
        self._blocks = [Blocks(reader, _BLOCK_BYTES // len(readers)) for reader in readers]
        self._lengths = [functools.cache(reader.all_lengths) for reader in readers]
        self._windows = Recent[_PlannedWindow](_PLAN_BYTES)

    @property
    def decoded(self) -> int:
        """The bytes that have been decoded so far."""
        return sum(each.decoded for each in self._blocks)

    def batch(self, epoch: int, positions: Ints, filler: Flags, widest: bool = False) -> Any:
        """One batch, in narrow types. With `widest`, its rows stack with those of any other."""
        assembler = self._assembler.widest() if widest else self._assembler
        return next(assembler.batches(self.take(epoch, positions), [len(positions)], filler, True))

    def take(self, epoch: int, positions: Ints) -> Rows:
        slots = self._epoch(epoch).slots(positions)
        parts = [
            self._rows(self._window(epoch, slot), positions[slots == slot])
            for slot in np.unique(slots).tolist()
        ]
        return Rows.joined(parts, slots)

    def _rows(self, window: _PlannedWindow, positions: Ints) -> Rows:
        samples, part = window.whole.part(window.rows[window.positions.searchsorted(positions)])
        indices, tokens = window.indices[samples], int(part.pieces.length.sum())
        tables = [table for _, table in self._blocks[window.source].pick(indices.tolist())]
        return self._assembler.hold(
            Window(window.source, tables, indices, tokens, lambda _: part, slice(None))
        )

    def _window(self, epoch: int, number: int) -> _PlannedWindow:
        if window := self._windows.get((epoch, number)):
            return window
        slot = self._epoch(epoch).slot(number)
        indices = self._readers[slot.source].runs.indices(slot.runs)
        column = self._assembler.token_columns[slot.source]
        lengths = self._lengths[slot.source](column)[indices] if column else np.zeros_like(indices)
        whole = slot.arrange(lengths.astype(np.int64))
        window = _PlannedWindow(slot.source, indices, whole, *self._epoch(epoch).rows_in(number))
        size = 8 * (5 * len(whole.pieces.length) + 4 * slot.rows)
        self._windows.put((epoch, number), window, size)
        return window
