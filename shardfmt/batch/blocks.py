"""Fetching any rows of an epoch, from only the blocks that hold them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.measure import Measure
from shardfmt.batch.rows import Rows, Window
from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.blend import Blend
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.history import Position
from shardfmt.read.blocks import Blocks
from shardfmt.read.reader import Reader
from shardfmt.read.recent import Recent

_BLOCK_BYTES = 256 * 2**20
_PLAN_BYTES = 512 * 2**20


@dataclass(frozen=True)
class _PlannedWindow:
    """A window's samples and rows."""

    source: int
    indices: Ints
    whole: Arrangement


class BlockFetcher:
    """Fetches rows in any order, at the cost of a block for each of their samples.

    A window's rows follow from its samples' lengths, so the window itself need not be read.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        measures: Sequence[Measure],
        blend: Blend,
        assembler: Assembler,
    ) -> None:
        self._readers, self._assembler = readers, assembler
        self._epoch = functools.lru_cache(2)(blend.epoch)
        self._blocks = [Blocks(reader, _BLOCK_BYTES // len(readers)) for reader in readers]
        self._lengths = [functools.cache(m.lengths) if m.longest else None for m in measures]
        self._windows = Recent[_PlannedWindow](_PLAN_BYTES)

    @property
    def decoded(self) -> int:
        """The bytes that have been decoded so far."""
        return sum(each.decoded for each in self._blocks)

    def batch(
        self, epoch: Position | int, positions: Ints, filler: Flags, widest: bool = False
    ) -> Any:
        """One batch, in narrow types. With `widest`, its rows stack with those of any other."""
        assembler = self._assembler.widest() if widest else self._assembler
        return next(assembler.batches(self.take(epoch, positions), [len(positions)], filler, True))

    def take(self, epoch: Position | int, positions: Ints) -> Rows:
        slots, rows = self._epoch(epoch).locate(positions)
        parts = [self._rows(self._window(epoch, slot), rows[at]) for slot, at in groups_of(slots)]
        return Rows.joined(parts, slots)

    def _rows(self, window: _PlannedWindow, rows: Ints) -> Rows:
        samples = np.unique(window.whole.samples_in(rows))
        part = window.whole.part(rows, samples)
        indices, tokens = window.indices[samples], int(part.pieces.length.sum())
        tables = [table for _, table in self._blocks[window.source].pick(indices.tolist())]
        return self._assembler.hold(
            Window(window.source, tables, indices, tokens, lambda _: part, slice(None))
        )

    def _window(self, epoch: Position | int, number: int) -> _PlannedWindow:
        if window := self._windows.get((epoch, number)):
            return window
        source, slot = self._epoch(epoch).slot(number)
        indices, read_lengths = slot.indices, self._lengths[source]
        lengths = read_lengths()[indices] if read_lengths else np.zeros_like(indices)
        window = _PlannedWindow(source, indices, slot.arrange(lengths.astype(np.int64)))
        size = 8 * (5 * len(window.whole.pieces.length) + 2 * slot.rows)
        self._windows.put((epoch, number), window, size)
        return window
