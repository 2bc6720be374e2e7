"""Any rows of an epoch, read from only the blocks that hold them."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardfmt.batch.assembly import Assembler, Rows, Window, joined
from shardfmt.batch.mix import interleave
from shardfmt.batch.pad import PadAssembler
from shardfmt.batch.pipeline import Pipeline
from shardfmt.format import arrays
from shardfmt.format.arrays import Flags, Ints, offsets_of
from shardfmt.plan.blend import Slot
from shardfmt.plan.layouts import Pad
from shardfmt.plan.rows import Arrangement, Pieces
from shardfmt.read.blocks import Blocks, Recent

_BLOCK_BYTES = 256 * 2**20
_PLAN_BYTES = 512 * 2**20


@dataclass(frozen=True)
class _Plan:
    """A window's samples and rows, and the positions in the epoch of the rows that belong to it."""

    indices: Ints
    whole: Arrangement
    rows: Ints
    positions: Ints


class Scattered:
    """A window's rows follow from its samples' lengths, so the window itself need not be read."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._epoch = functools.lru_cache(2)(pipeline.blend.epoch)
        room = _BLOCK_BYTES // len(pipeline.sources)
        self._blocks = [Blocks(source.reader, room) for source in pipeline.sources]
        self._lengths = [functools.cache(source.lengths) for source in pipeline.sources]
        self._plans = Recent[_Plan](_PLAN_BYTES)

    @property
    def decoded(self) -> int:
        """The bytes that have been decoded so far."""
        return sum(each.decoded for each in self._blocks)

    def batch(self, epoch: int, positions: Ints, filler: Flags, widest: bool = False) -> Any:
        """As `stream_batches` builds it. With `widest`, `Pad` makes room for any other row."""
        slots, sources = self._epoch(epoch).slots(positions), np.zeros(len(positions), np.int64)
        parts: dict[int, list[Rows]] = {}
        for number in np.unique(slots).tolist():
            slot, here = self._epoch(epoch).slot(number), slots == number
            sources[here] = slot.source
            parts.setdefault(slot.source, []).append(self._rows(epoch, number, positions[here]))
        shares = {}
        for source, held in parts.items():
            here = sources == source
            rows = joined(held, slots[here])
            assembler = self._widest[source] if widest else self._pipeline.sources[source].assembler
            shares[source] = next(assembler.batches(rows, [len(rows)], filler[here], True))
        return (
            interleave(self._pipeline, shares, sources, filler)
            if self._pipeline.is_mix
            else shares[0]
        )

    def _rows(self, epoch: int, number: int, positions: Ints) -> Rows:
        slot = self._epoch(epoch).slot(number)
        plan = self._plans.get((epoch, number)) or self._plan(epoch, number, slot)
        samples, part = _part(plan.whole, plan.rows[plan.positions.searchsorted(positions)])
        indices = plan.indices[samples]
        tables = [table for _, table in self._blocks[slot.source].pick(indices.tolist())]
        window = Window(tables, indices, int(part.pieces.length.sum()), lambda _: part, slice(None))
        return self._pipeline.sources[slot.source].assembler.rows(window)

    def _plan(self, epoch: int, number: int, slot: Slot) -> _Plan:
        indices = self._pipeline.sources[slot.source].reader.runs.indices(slot.runs)
        is_plain = self._pipeline.blend.layout is None
        lengths = np.zeros_like(indices) if is_plain else self._lengths[slot.source]()[indices]
        whole = slot.arrange(lengths.astype(np.int64))
        plan = _Plan(indices, whole, *self._epoch(epoch).rows_in(number))
        self._plans.put((epoch, number), plan, 8 * (5 * len(whole.pieces.length) + 4 * slot.rows))
        return plan

    @functools.cached_property
    def _widest(self) -> list[Assembler]:
        layout, sources = self._pipeline.blend.layout, self._pipeline.sources
        if not isinstance(layout, Pad) or layout.length:
            return [source.assembler for source in sources]
        longest = max(1, *(source.plan.metadata.longest for source in sources))
        width = (
            -(-min(longest, layout._limit or longest) // layout.multiple_of) * layout.multiple_of
        )
        fixed = replace(layout, length=width, max_length=None)
        return [PadAssembler(each.reader, fixed, each.columns) for each in sources if each.columns]


def _part(whole: Arrangement, rows: Ints) -> tuple[Ints, Arrangement]:
    """The samples in some rows, and those rows in a window of only these samples."""
    count, owners = whole.count[rows], whole.pieces.sample
    used = whole.order[arrays.ranges(whole.first[rows], count)]
    samples = np.unique(owners[used])
    starts = owners.searchsorted(samples)
    counts = owners.searchsorted(samples, side="right") - starts
    kept = arrays.ranges(starts, counts)
    order = kept.searchsorted(used)
    pieces = Pieces(np.arange(len(samples)).repeat(counts), whole.pieces.length[kept], order)
    return samples, Arrangement(pieces, order, offsets_of(count)[:-1], count)
