"""Batches for `Pack`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags
from shardfmt.plan.layouts import Pack
from shardfmt.read.assembly import Window, spans
from shardfmt.read.grid import Grid
from shardfmt.read.packed_rows import PackedRows
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type
from shardfmt.read.token_columns import IGNORE, TokenColumns, holding, token_type

Batch = dict[str, Array]


class PackAssembler:
    def __init__(self, reader: Reader, layout: Pack, columns: TokenColumns) -> None:
        self._layout, self._columns = layout, columns
        kind = compact_type(reader, token_type(reader, columns))
        self._dtypes = {field.name: types.numpy_type(field.type.value_type) for field in kind}
        tokens = self._dtypes[columns.tokens]
        self._dtypes[columns.tokens] = holding(tokens, columns.pad_id, columns.special_id)

    def rows(self, window: Window) -> PackedRows:
        values = {name: np.empty(window.tokens, dtype) for name, dtype in self._dtypes.items()}
        found, end = [], 0
        for run in window.runs:
            for name, held in values.items():
                has_column = run.schema.get_field_index(name) >= 0
                column = arrays.concat(run[name].chunks) if has_column else pa.nulls(len(run))
                lengths, items = arrays.split_list(column)
                held[end : end + len(items)] = arrays.to_numpy(items)
            found.append(lengths)
            end += len(items)
        arranged = window.arrange(np.concatenate(found))
        pieces = arranged.pieces
        indices = window.indices[pieces.sample]
        return PackedRows.of(
            values, pieces.length, indices, arranged.order, arranged.first, arranged.count
        )

    def batches(
        self, rows: PackedRows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[Batch]:
        batches = self._real_batches(Grid(rows, sizes, self._layout.seq_len), narrow)
        if not filler.any():
            return batches
        return map(self._with_filler, batches, (filler[span] for span in spans(sizes)))

    def _real_batches(self, grid: Grid, narrow: bool) -> Iterator[Batch]:
        columns = self._columns

        def dtype(name: str, *numbers: int) -> np.dtype[Any]:
            stored = self._dtypes[name]
            return (
                np.dtype(np.int64)
                if stored.kind in "iu" and not narrow
                else holding(stored, *numbers)
            )

        def spread(name: str, fill: int) -> Iterator[Array]:
            return grid.spread(name, fill, dtype(name))

        sources = {"input_ids": spread(columns.tokens, columns.pad_id)}
        if "position_ids" in columns.keys:
            sources["position_ids"] = grid.positions(narrow)
        sources |= {name: spread(name, 0) for name in columns.alongside}
        if self._layout.with_index:
            sources[types.INDEX] = grid.indices()
        has_labels = "labels" in columns.keys
        stored = {
            n: spread(n, 0)
            for n in ("labels", "attention_mask")
            if has_labels and n in columns.paired
        }
        label_type = dtype("labels" if "labels" in stored else columns.tokens, IGNORE)
        unlabelled = grid.unlabelled()

        for built in zip(*sources.values(), strict=True):
            batch = dict(zip(sources, built, strict=True))
            if has_labels:
                labels = next(stored["labels"]) if "labels" in stored else batch["input_ids"]
                batch["labels"] = labels = labels.astype(label_type)
                labels.put(next(unlabelled), IGNORE)
                if "attention_mask" in stored:  # The samples were padded before they were stored.
                    labels[next(stored["attention_mask"]) == 0] = IGNORE
            if "input_ids" not in columns.keys:
                del batch["input_ids"]
            yield batch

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
