"""Batches for `Pad`."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembly import Window, spans
from shardfmt.batch.columns import IGNORE, TARGETS, TokenColumns, holding, token_type
from shardfmt.batch.pad_grid import PadGrid
from shardfmt.batch.plain import SampleRows, gather_samples
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.to_python import column_values
from shardfmt.plan.layouts import Pad
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type

# A few long samples, or a fixed length, can make batches hundreds of times the size of their data.
_GRID_CELLS = 2**19

Columns = dict[str, Iterator[Any]]
"""For each key, its value in each batch."""


class PadAssembler:
    """Its rows' facts are the sample's position, and the start and length of the row's tokens."""

    def __init__(self, reader: Reader, layout: Pad, columns: TokenColumns) -> None:
        self._layout, self._columns = layout, columns
        self._kind = compact_type(reader, token_type(reader, columns))
        lists = {name: reader.manifest.lists.get(name) for name in columns.others}
        self._longest = {name: facts.longest for name, facts in lists.items() if facts}
        self._ragged = reader.ragged_columns()

    def rows(self, window: Window) -> SampleRows:
        samples = gather_samples(window.runs, self._kind)
        lengths = arrays.split_list(samples.field(self._columns.tokens))[0]
        arranged = window.arrange(lengths)
        pieces, order = arranged.pieces, arranged.order
        picks = pieces.sample[order]
        starts = arrays.offsets_of(pieces.length)[order] - arrays.offsets_of(lengths)[picks]
        facts = np.stack([window.indices[picks], starts, pieces.length[order]], axis=1)
        return SampleRows(samples, picks, facts)

    def batches(
        self, rows: SampleRows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[dict[str, Any]]:
        samples, counts = rows.compact().samples, np.array(sizes)
        lengths = np.where(filler, 0, rows.facts[:, 2])
        widths = self._widths(lengths, counts, self._layout.length)
        firsts, grids = arrays.offsets_of(counts), (counts * widths).cumsum() // _GRID_CELLS
        for start, stop in pairwise([*np.unique(grids, return_index=True)[1], len(sizes)]):
            span, some = slice(firsts[start], firsts[stop]), counts[start:stop]
            fields = arrays.split_struct(samples[span])
            grid = PadGrid(lengths[span], some, widths[start:stop])
            columns = self._per_token(fields, grid, rows.facts[span], filler[span])
            for name in self._columns.others:
                columns |= self._other(name, fields[name], some, filler[span])
            if self._layout.with_index:
                indices = np.where(filler[span], -1, rows.facts[span, 0])
                columns[types.INDEX] = _by_batch(indices, some)
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=False))

    def _per_token(
        self, fields: dict[str, pa.Array], grid: PadGrid, facts: Ints, filler: Flags
    ) -> Columns:
        columns = self._columns
        starts, lengths = facts[:, 1], np.where(filler, 0, facts[:, 2])
        stored = arrays.offsets_of(arrays.split_list(fields[columns.tokens])[0])
        is_whole = stored[-1] == lengths.sum()
        picks = slice(None) if is_whole else arrays.ranges(stored[:-1] + starts, lengths)

        def items(name: str) -> Array:
            return arrays.to_numpy(arrays.split_list(fields[name])[1])[picks]

        flat = {name: items(name) for name in (columns.tokens, *columns.paired)}
        tokens = grid.spread(flat[columns.tokens], columns.pad_id, columns.special_id)
        mask = grid.spread(flat["attention_mask"], 0) if "attention_mask" in flat else grid.real
        cells = {"input_ids": tokens, "attention_mask": mask.astype(np.uint8)}
        if "position_ids" in columns.keys:
            is_stored = "position_ids" in flat
            cells["position_ids"] = (
                grid.spread(flat["position_ids"], 0) if is_stored else grid.positions()
            )
        if "labels" in columns.keys:
            labels = flat.get("labels", flat[columns.tokens])
            labels = labels.astype(holding(labels.dtype, IGNORE))
            for name in flat.keys() & {"attention_mask", types.LOSS_MASK}:
                labels[flat[name] == 0] = IGNORE
            cells["labels"] = grid.spread(labels, IGNORE)
        # A row with nothing to attend to would give NaN gradients.
        tokens[grid.row_starts[filler]] = columns.special_id
        cells["attention_mask"][grid.row_starts[filler]] = 1
        cells |= {name: grid.spread(flat[name], 0) for name in columns.alongside}
        return {key: grid.by_batch(cells[key]) for key in (*columns.keys, *columns.alongside)}

    def _other(self, name: str, values: pa.Array, sizes: Ints, filler: Flags) -> Columns:
        """A column that does not pair with the tokens: one value a row, or lists of their own."""
        if name in self._longest and name in self._ragged:
            return self._own_lists(name, values, sizes, filler)
        if name not in self._longest and (values.null_count or not types.is_number(values.type)):
            parts = zip(_by_batch(values, sizes), _by_batch(filler, sizes), strict=True)
            return {name: (self._maybe_numbers(name, *part) for part in parts)}
        if name in self._longest:
            flat = arrays.to_numpy(arrays.split_list(values)[1])
            numbers = flat.reshape(len(values), self._longest[name])
        else:
            numbers = arrays.to_numpy(values)
        return {name: _by_batch(self._marked(name, numbers, filler), sizes)}

    def _maybe_numbers(self, name: str, values: pa.Array, filler: Flags) -> Any:
        if types.is_number(values.type) and not values.null_count:
            return self._marked(name, arrays.to_numpy(values), filler)
        return column_values(values)

    def _marked(self, name: str, values: Array, filler: Flags) -> Array:
        """`values`, with filler's changed if they are labels."""
        if name not in TARGETS or not filler.any():
            return values
        if values.dtype.kind in "iu" or (self._layout.mark_filler and values.dtype.kind == "f"):
            values = values.astype(holding(values.dtype, IGNORE))
            values[filler] = IGNORE
        elif not self._layout.with_index:
            warnings.warn(
                f"A filler row has a copy of a real {name!r}, which will move a loss or a metric. "
                'Pass Pad(with_index=True) and use shardfmt.real_mask, or pass tail="drop".',
                stacklevel=2,
            )
        return values

    def _own_lists(self, name: str, values: pa.Array, sizes: Ints, filler: Flags) -> Columns:
        lengths, items = arrays.split_list(values)
        flat, fixed = arrays.to_numpy(items), self._layout.length
        # A fixed length asks for the same shape in every batch.
        width = fixed and max(fixed, int(self._rounded(np.array(self._longest[name]))))
        grid = PadGrid(lengths, sizes, self._widths(lengths, sizes, width))
        if name in TARGETS:
            flat = flat.astype(holding(flat.dtype, IGNORE))
            flat[filler.repeat(lengths)] = IGNORE
            return {name: grid.by_batch(grid.spread(flat, IGNORE))}
        fill = self._columns.pad_id if flat.dtype.kind in "iu" else 0
        return {
            name: grid.by_batch(grid.spread(flat, fill)),
            f"{name}_mask": grid.by_batch(grid.real.view(np.uint8)),
        }

    def _widths(self, lengths: Ints, sizes: Ints, fixed: int | None) -> Ints:
        if fixed:
            return np.full(len(sizes), fixed)
        return self._rounded(np.maximum.reduceat(lengths, arrays.offsets_of(sizes)[:-1]))

    def _rounded(self, lengths: Ints) -> Ints:
        step = self._layout.multiple_of
        rounded: Ints = -(-np.maximum(lengths, 1) // step) * step
        return rounded


def _by_batch(rows: Array | pa.Array, sizes: Ints) -> Iterator[Any]:
    return (rows[span] for span in spans(sizes.tolist()))
