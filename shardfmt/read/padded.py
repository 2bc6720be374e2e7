"""Batches for `Pad`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.to_python import column_values
from shardfmt.plan.layouts import Pad
from shardfmt.read.assembly import Window, spans
from shardfmt.read.plain import SampleRows, gather_samples
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type
from shardfmt.read.token_columns import IGNORE, TARGETS, TokenColumns, holding, token_type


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
        samples = rows.compact().samples
        for span in spans(sizes):
            fields = arrays.split_struct(samples[span])
            batch = self._per_token(fields, rows.facts[span], filler[span])
            for name in self._columns.others:
                batch.update(self._other(name, fields[name], filler[span]))
            if self._layout.with_index:
                batch[types.INDEX] = np.where(filler[span], -1, rows.facts[span, 0])
            yield batch

    def _per_token(self, fields: dict[str, pa.Array], facts: Ints, filler: Flags) -> dict[str, Any]:
        columns = self._columns
        starts, lengths = facts[:, 1], np.where(filler, 0, facts[:, 2])
        real = _mask(lengths, self._layout.length or self._rounded(lengths))
        stored = arrays.offsets_of(arrays.split_list(fields[columns.tokens])[0])
        is_whole = stored[-1] == lengths.sum()
        picks = slice(None) if is_whole else arrays.ranges(stored[:-1] + starts, lengths)

        def padded(name: str, fill: int) -> Array:
            return _spread(arrays.to_numpy(arrays.split_list(fields[name])[1])[picks], real, fill)

        def stored_or(name: str, fill: int, built: Array) -> Array:
            return padded(name, fill) if name in columns.paired else built

        tokens = _wider(padded(columns.tokens, columns.pad_id), columns.special_id)
        mask = stored_or("attention_mask", 0, real).astype(np.uint8)
        batch: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask}
        if "position_ids" in columns.keys:
            batch["position_ids"] = stored_or("position_ids", 0, real * np.arange(real.shape[1]))
        if "labels" in columns.keys:
            batch["labels"] = np.where(
                mask, _wider(stored_or("labels", IGNORE, tokens), IGNORE), IGNORE
            )
        # A row with nothing to attend to would give NaN gradients.
        tokens[filler, 0], mask[filler, 0] = columns.special_id, 1
        return {key: batch[key] for key in columns.keys} | {
            n: padded(n, 0) for n in columns.alongside
        }

    def _other(self, name: str, values: pa.Array, filler: Flags) -> dict[str, Any]:
        """A column that does not pair with the tokens: one value a row, or lists of their own."""
        if name in self._longest:
            batch = self._own_lists(name, values)
        elif types.is_number(values.type) and not values.null_count:
            batch = {name: arrays.to_numpy(values)}
        else:
            return {name: column_values(values)}
        if name in TARGETS and batch[name].dtype.kind in "iu":
            batch[name] = _wider(batch[name], IGNORE)
            batch[name][filler] = IGNORE
        return batch

    def _own_lists(self, name: str, values: pa.Array) -> dict[str, Array]:
        lengths, items = arrays.split_list(values)
        flat = arrays.to_numpy(items)
        if name not in self._ragged:
            return {name: flat.reshape(len(values), self._longest[name])}
        if self._layout.length:  # A fixed length asks for the same shape in every batch.
            real = _mask(
                lengths, max(self._layout.length, self._rounded(np.array(self._longest[name])))
            )
        else:
            real = _mask(lengths, self._rounded(lengths))
        if name in TARGETS:
            return {name: _spread(flat, real, IGNORE)}
        fill = self._columns.pad_id if flat.dtype.kind in "iu" else 0
        return {name: _spread(flat, real, fill), f"{name}_mask": real.astype(np.uint8)}

    def _rounded(self, lengths: Ints) -> int:
        step = self._layout.multiple_of
        return -(-int(lengths.max(initial=1)) // step) * step


def _mask(lengths: Ints, width: int) -> Flags:
    return np.arange(width, dtype=np.int32) < lengths.astype(np.int32)[:, None]


def _spread(values: Array, real: Flags, fill: int) -> Array:
    spread = np.full(real.shape, fill, holding(values.dtype, fill))
    spread[real] = values
    return spread


def _wider(values: Array, number: int) -> Array:
    return values.astype(holding(values.dtype, number))
