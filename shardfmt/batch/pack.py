"""Batches for `Pack`."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembly import Window, spans
from shardfmt.batch.columns import IGNORE, TokenColumns, holding, token_type
from shardfmt.batch.grid import Grid
from shardfmt.batch.packed_rows import PackedRows
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags
from shardfmt.plan.layouts import Pack
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type

Batch = dict[str, Array]

# Samples that were padded before they were stored have an attention mask.
_MASKS = ("attention_mask", types.LOSS_MASK)
_WORTH_MAPPING = 2**21
_TOKENS_BETWEEN_RELEASES = 50_000_000  # About four windows. After each, it would cost a tenth.


class PackAssembler:
    def __init__(self, reader: Reader, layout: Pack, columns: TokenColumns) -> None:
        self._layout, self._columns = layout, columns
        kind = compact_type(reader, token_type(reader, columns))
        self._dtypes = {field.name: types.numpy_type(field.type.value_type) for field in kind}
        tokens = self._dtypes[columns.tokens]
        self._dtypes[columns.tokens] = holding(tokens, columns.pad_id, columns.special_id)
        self._unreleased = 0

    def rows(self, window: Window) -> PackedRows:
        width, columns = self._layout.seq_len, self._columns
        values = {name: _mapped(width + window.tokens, t) for name, t in self._dtypes.items()}
        for name, held in values.items():
            held[:width] = columns.pad_id if name == columns.tokens else 0
        found, end = [], width
        for run in window.runs:
            for name, held in values.items():
                has_column = run.schema.get_field_index(name) >= 0
                column = arrays.concat(run[name].chunks) if has_column else pa.nulls(len(run))
                lengths, items = arrays.split_list(column)
                held[end : end + len(items)] = arrays.to_numpy(items)
            found.append(lengths)
            end += len(items)
        self._release_scratch(window.tokens)
        arranged = window.arrange(np.concatenate(found))
        cut = arranged.pieces
        starts = width + arrays.offsets_of(cut.length)[:-1]
        pieces = np.stack([starts, cut.length, window.indices[cut.sample]], axis=1)
        in_rows = pieces.take(arranged.order, axis=0)
        return PackedRows(values, width, in_rows, arranged.first, arranged.count)

    def batches(
        self, rows: PackedRows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[Batch]:
        batches = self._real_batches(Grid(rows), sizes, narrow)
        if not filler.any():
            return batches
        return map(self._with_filler, batches, (filler[span] for span in spans(sizes)))

    def _release_scratch(self, tokens: int) -> None:
        """Arrow's allocator keeps freed pages: in a long run, several times what decoding needs."""
        self._unreleased += tokens
        if self._unreleased >= _TOKENS_BETWEEN_RELEASES:
            self._unreleased = 0
            pa.default_memory_pool().release_unused()

    def _real_batches(self, grid: Grid, sizes: list[int], narrow: bool) -> Iterator[Batch]:
        """Everything is laid out in narrow types, and widened a batch at a time, in the cache."""
        columns = self._columns

        def delivered(values: Array, *numbers: int) -> np.dtype[Any]:
            is_widened = values.dtype.kind in "iu" and not narrow
            return np.dtype(np.int64) if is_widened else holding(values.dtype, *numbers)

        tokens = grid.column(columns.tokens)
        laid_out = {"input_ids": tokens} if "input_ids" in columns.keys else {}
        if "position_ids" in columns.keys:
            laid_out["position_ids"] = grid.positions()
        laid_out |= {name: grid.column(name) for name in columns.alongside}
        if self._layout.with_index:
            laid_out[types.INDEX] = grid.indices()
        sources = [(key, values, delivered(values)) for key, values in laid_out.items()]
        has_labels = "labels" in columns.keys
        if has_labels:
            labels = self._labels(grid, tokens)
            sources.append(("labels", labels, delivered(labels, IGNORE)))
            unlabelled = iter(grid.unlabelled(sizes))
        for span in spans(sizes):
            batch = {key: values[span].astype(dtype) for key, values, dtype in sources}
            if has_labels:
                batch["labels"].ravel()[next(unlabelled)] = IGNORE
            yield batch

    def _labels(self, grid: Grid, tokens: Array) -> Array:
        paired = self._columns.paired
        labels = grid.column("labels") if "labels" in paired else tokens
        for name in _MASKS:
            if name in paired:
                labels = labels.astype(holding(labels.dtype, IGNORE))
                labels[grid.column(name) == 0] = IGNORE
        return labels

    def _with_filler(self, batch: Batch, filler: Flags) -> Batch:
        width, columns = self._layout.seq_len, self._columns
        blanks = {
            "input_ids": np.where(np.arange(width), columns.pad_id, columns.special_id),
            "position_ids": np.arange(width),
            "labels": IGNORE,
            types.INDEX: -1,
        }
        for key, values in batch.items():
            values[filler] = blanks.get(key, 0)
        return batch


def _mapped(count: int, dtype: np.dtype[Any]) -> Array:
    """Memory that goes back to the system when it is freed. `malloc` would keep old windows."""
    if count * dtype.itemsize < _WORTH_MAPPING:
        return np.empty(count, dtype)
    memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has large pages, which speed up gathering.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)
