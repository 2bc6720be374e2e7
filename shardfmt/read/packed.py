"""Rows and batches for `Pack`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of
from shardfmt.plan.layouts import Pack
from shardfmt.plan.randomness import Random
from shardfmt.plan.rows import arrange
from shardfmt.read.plain import spans
from shardfmt.read.reader import Reader
from shardfmt.read.samples import compact_type
from shardfmt.read.token_columns import IGNORE, TokenColumns, holding, token_type


@dataclass(frozen=True)
class PackedRows:
    """Row `r` is made of the pieces `order[first[r] : first[r] + count[r]]`."""

    values: dict[str, Array]
    offsets: Ints
    """Where each piece starts in each of `values`."""
    indices: Ints
    """The position in the dataset of each piece's sample."""
    order: Ints
    first: Ints
    count: Ints

    def __len__(self) -> int:
        return len(self.count)

    def take(self, rows: Ints) -> "PackedRows":
        count = self.count[rows]
        pieces = self.order[arrays.ranges(self.first[rows], count)]
        lengths = self.offsets[pieces + 1] - self.offsets[pieces]
        values = {
            name: np.frombuffer(
                binary.take(arrays.from_numpy(pieces)).buffers()[2],
                self.values[name].dtype,
                lengths.sum(),
            )
            for name, binary in self._binaries.items()
        }
        return _in_order(values, lengths, self.indices[pieces], count)

    def followed_by(self, others: list["PackedRows"]) -> "PackedRows":
        parts = [self, *others]
        return _in_order(
            {name: np.concatenate([part.values[name] for part in parts]) for name in self.values},
            np.concatenate([np.diff(part.offsets) for part in parts]),
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.count for part in parts]),
        )

    @cached_property
    def _binaries(self) -> dict[str, pa.Array]:
        """Each piece as a string of bytes, which Arrow gathers five times as fast as NumPy can."""
        return {
            name: arrays.binary(self.offsets * held.itemsize, pa.py_buffer(held))
            for name, held in self.values.items()
        }


class PackAssembler:
    """Builds many batches at once, in narrow types, so that no Python runs for each sample."""

    def __init__(self, reader: Reader, layout: Pack, columns: TokenColumns) -> None:
        self._layout, self._columns = layout, columns
        kind = compact_type(reader, token_type(reader, columns))
        self._dtypes = {field.name: types.numpy_type(field.type.value_type) for field in kind}

    def rows(
        self, blocks: Iterable[pa.RecordBatch], indices: Ints, random: Random | None
    ) -> PackedRows:
        found = []
        parts: dict[str, list[Array]] = {name: [np.zeros(0, t)] for name, t in self._dtypes.items()}
        for block in blocks:
            for name, held in parts.items():
                column = block[name] if name in block.schema.names else pa.nulls(len(block))
                lengths, items = arrays.split_list(column)
                held.append(arrays.to_numpy(items))
            found.append(lengths)
        values = {
            name: np.concatenate(held, dtype=self._dtypes[name], casting="unsafe")
            for name, held in parts.items()
        }
        arranged = arrange(self._layout, np.concatenate(found), random)
        pieces = arranged.pieces
        return PackedRows(
            values,
            offsets_of(pieces.length),
            indices[pieces.sample],
            arranged.order,
            arranged.first,
            arranged.count,
        )

    def batches(
        self, rows: PackedRows, sizes: list[int], filler: Flags
    ) -> Iterator[dict[str, Array]]:
        built = self._build(rows, filler)
        return ({key: values[span] for key, values in built.items()} for span in spans(sizes))

    def _build(self, rows: PackedRows, filler: Flags) -> dict[str, Array]:
        columns, grid = self._columns, _Grid(rows, self._layout.seq_len)
        tokens = grid.spread(
            holding(rows.values[columns.tokens], columns.special_id), columns.pad_id
        )
        built = {}
        for key in columns.keys:
            if key == "position_ids":
                built[key] = grid.positions()
            else:
                built[key] = tokens if key == "input_ids" else self._labels(rows, grid, tokens)
        built |= {name: grid.spread(rows.values[name], 0) for name in columns.alongside}
        if self._layout.with_index:
            built[types.INDEX] = grid.spread(np.repeat(rows.indices, np.diff(rows.offsets)), -1)
        if filler.any():
            blanks = {"position_ids": np.arange(grid.width), "labels": IGNORE, types.INDEX: -1}
            for key, values in built.items():
                values[filler] = blanks.get(key, 0)
            tokens[filler], tokens[filler, 0] = columns.pad_id, columns.special_id
        return built

    def _labels(self, rows: PackedRows, grid: "_Grid", tokens: Array) -> Array:
        if "labels" in rows.values and self._columns.tokens != "labels":
            tokens = grid.spread(rows.values["labels"], 0)
        labels = tokens.astype(holding(tokens[:0], IGNORE).dtype)
        if "attention_mask" in rows.values:  # The samples were padded before they were stored.
            labels[grid.spread(rows.values["attention_mask"], 0) == 0] = IGNORE
        labels.reshape(-1)[grid.unlabelled()] = IGNORE
        return labels


class _Grid:
    """Rows of one width, as segments: the pieces, and the padding of each row that has any."""

    def __init__(self, rows: PackedRows, width: int) -> None:
        self.width = width
        ends = np.cumsum(rows.count)
        padding = width - np.diff(rows.offsets[ends], prepend=0)
        short = np.flatnonzero(padding)
        self._padding, self._pad_starts = padding[short], (short + 1) * width - padding[short]
        self._cuts = [0, *rows.offsets[ends[short]].tolist(), int(rows.offsets[-1])]
        self._lengths = np.insert(np.diff(rows.offsets), ends[short], self._padding)
        self._starts = offsets_of(self._lengths)[:-1]

    def spread(self, values: Array, fill: int) -> Array:
        """The pieces' values in rows, padded with `fill`."""
        blank = np.full(self.width, fill, holding(values[:0], fill).dtype)
        parts: list[Array] = []
        for (start, stop), size in zip(
            pairwise(self._cuts), [*self._padding.tolist(), 0], strict=True
        ):
            parts += values[start:stop], blank[:size]
        return np.concatenate(parts).reshape(-1, self.width)

    def positions(self) -> Array:
        dtype = np.min_scalar_type(self.width - 1)
        # The starts are taken within their rows. Narrow numbers make this several times faster.
        starts = np.repeat((self._starts % self.width).astype(dtype), self._lengths)
        positions: Array = np.arange(self.width, dtype=dtype) - starts.reshape(-1, self.width)
        return positions

    def unlabelled(self) -> Ints:
        """The first token of each piece, which only another sample could predict, and padding."""
        return np.concatenate([self._starts, arrays.ranges(self._pad_starts, self._padding)])


def _in_order(values: dict[str, Array], lengths: Ints, indices: Ints, count: Ints) -> PackedRows:
    order, first = np.arange(len(lengths)), offsets_of(count)[:-1]
    return PackedRows(values, offsets_of(lengths), indices, order, first, count)
