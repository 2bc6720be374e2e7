"""Batches for `Pad`."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembler import Assembler, ragged_columns
from shardfmt.batch.columns import BUILT, TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.kernel import Origin, holding, joined
from shardfmt.batch.labels import Statements
from shardfmt.batch.rows import HELD, LENGTH, SAMPLE, START, ByHeld, Held, Rows, spans
from shardfmt.batch.token_reader import signed
from shardfmt.batch.tokens import TRAINED, Columns, TokenAssembler
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.labels import IGNORE, LABELS, PADDING, POSITIONS, TARGETS, is_target
from shardfmt.format.to_python import column_values
from shardfmt.plan.layouts import Pad
from shardfmt.read.reader import Reader

# Lists with such names hold no tokens, so the pad token would be a wrong value in them.
_PADDED_WITH_ZERO = ("mask", "masks", POSITIONS, "token_type_ids")


class PadAssembler(TokenAssembler):
    """Beside the per-token keys, it delivers columns that do not pair with the tokens."""

    _layout: Pad
    shares_rows = False

    def __init__(
        self, readers: Sequence[Reader], layout: Pad, columns: tuple[str, ...] | None, is_mix: bool
    ) -> None:
        super().__init__(readers, layout, columns, is_mix)
        self._ragged = ragged_columns(readers)
        self._longest = {
            name: max(reader.longest(name) for reader in readers)
            for name in self._others
            if all(name in reader.manifest.lists for reader in readers)
        }
        """The columns of `_others` that are lists of numbers in every source."""
        targets = [name for name in self._others if name in TARGETS]
        if targets:
            kinds = [reader.logical_type(name) for reader in self._readers for name in targets]
            are_integers = all(kind is not None and kind.kind in "iu" for kind in kinds)
            self.filler_is_ignored = are_integers or layout.mark_filler
        else:  # Another column, such as start_positions, may be the target, and is a copy.
            self.filler_is_ignored = LABELS in self._built or not self._others

    def widest(self) -> Assembler:
        layout, widest = self._layout, copy.copy(self)
        if not layout.length:
            longest = max(source.reader.longest(source.tokens) for source in self._sources)
            width = self._rounded(np.array(min(longest, layout.max_length or longest)))
            widest._layout = replace(layout, length=int(width), max_length=None)
        return widest

    def _keys_to_build(self, sources: Sequence[TokenColumns]) -> tuple[str, ...]:
        if self._layout.keys:
            return tuple(self._layout.keys)
        if any(source.states_labels for source in sources):
            return "input_ids", PADDING, LABELS
        if all(LABELS in source.others for source in sources):
            return "input_ids", PADDING, LABELS
        return "input_ids", PADDING

    def _others_of(self, source: TokenColumns, is_named: bool) -> tuple[str, ...]:
        """Labels that do not pair with the tokens are delivered in place of built ones."""
        others = [name for name in source.others if name not in BUILT]
        if LABELS in self._built and (LABELS in source.others or source.has_own_labels):
            others.append(LABELS)
        return tuple(others)

    def _widths(self, lengths: Ints, sizes: Ints, least: int = 0) -> Ints:
        """A fixed length asks for the same shape in every batch, which is at `least` so wide."""
        if self._layout.length:
            return np.full(len(sizes), max(self._layout.length, least))
        return self._rounded(np.maximum.reduceat(lengths, offsets_of(sizes)[:-1]))

    def _rounded(self, lengths: Ints) -> Ints:
        step = self._layout.multiple_of
        rounded: Ints = -(-np.maximum(lengths, 1) // step) * step
        return rounded

    def _columns(self, grid: Grid) -> Columns:
        columns: Columns = dict.fromkeys(self._built, iter(()))  # Their place in the order.
        for key in (*self._built, *self._alongside):
            if key not in self._others:
                columns[key] = self._column(grid, key)
        if self._others:
            pieces = ByHeld(grid.held, grid.pieces)
            structs = [held.values_of(each[:, SAMPLE]) for held, each in pieces.parts]
            for name in self._others:
                parts = zip(pieces.parts, structs, strict=True)
                values = [self._values(name, *part, struct) for part, struct in parts]
                if name in self._longest:
                    columns |= self._lists(name, grid, pieces, values)
                else:
                    columns[name] = self._single_values(name, grid, pieces, values)
        return columns | self._indices(grid)

    def _bounds(self, stated: Statements, positions: Array | None, pieces: Ints) -> str | None:
        shows_bounds = POSITIONS in self._built and PADDING not in self._built
        if len(stated.inner_starts) and not shows_bounds:
            return (
                f"sample {stated.index_of(stated.inner_starts[0])} holds several sequences, which "
                "attend to each other under Pad's attention_mask. Use Pack, which keeps them apart."
            )
        if positions is None and (sample := stated.first_unusual_position()) is not None:
            return (
                f"sample {sample} has 'position_ids' of its own, which the batches leave out. "
                "Name them in Pad's keys, or if they do not matter, in its ignore."
            )
        return None

    def _lists(self, name: str, grid: Grid, pieces: ByHeld, values: list[pa.Array]) -> Columns:
        """A column of number lists: a matrix if they are all equally long, and else padded."""
        found = [
            (lengths, self._numbers(name, held, items))
            for held, (lengths, items) in zip(
                grid.held, map(arrays.split_list, values), strict=True
            )
        ]
        if name not in self._ragged:
            rows = [items.reshape(len(lengths), self._longest[name]) for lengths, items in found]
            return {name: self._by_batch(name, pieces.array(rows), grid)}
        places = grid.pieces.copy()
        places[:, START] = pieces.array([offsets_of(lengths)[:-1] for lengths, _ in found])
        places[:, LENGTH] = pieces.array([lengths for lengths, _ in found])
        origins: list[Origin] = [items for _, items in found]
        dtype = self._types[name]
        if is_target(name):
            dtype = dtype if dtype is None or dtype.kind == "f" else None
            origins, places[grid.filler, HELD] = [*origins, IGNORE], len(origins)
        own = self._grid_of_lists(name, grid, places, len(origins))
        if is_target(name):
            padding: int | list[int] = IGNORE
        elif dtype is not None or name.endswith(_PADDED_WITH_ZERO):
            padding = 0
        else:
            padding = [self._sources[held.source].pad_id for held in grid.held]
        columns = {name: own.tensors(origins, padding, dtype)}
        if name not in TARGETS:
            columns[f"{name}_mask"] = own.tensors([1] * len(origins), 0)
        return columns

    def _grid_of_lists(self, name: str, grid: Grid, places: Ints, origins: int) -> Grid:
        """Lists with lengths of their own are never cut, and filler has a copy of a real one."""
        count, least = len(places), int(self._rounded(np.array(self._longest[name])))
        rows = Rows(grid.held[:1] * origins, places, np.arange(count), np.ones(count, np.int64))

        def widths(lengths: Ints, sizes: Ints) -> Ints:
            return self._widths(lengths, sizes, least)

        return Grid(rows, grid.sizes, np.zeros(count, bool), widths, grid.narrow)

    def _numbers(self, name: str, held: Held, values: pa.Array) -> Array:
        return signed(self._sources[held.source].reader, name, arrays.to_numpy(values))

    def _values(self, name: str, held: Held, pieces: Ints, struct: pa.StructArray) -> pa.Array:
        """One column of some rows that are all from one source. `struct` has their `per_sample`."""
        if name in self._sources[held.source].others:
            return struct.field(name)
        # In this source of a mix, the column pairs with the tokens.
        starts, lengths = pieces[:, START], pieces[:, LENGTH]
        numbers = joined(held.per_token.get(name, held.per_token["input_ids"]), starts, lengths)
        if name == LABELS and TRAINED in held.per_token:
            numbers = numbers.astype(holding(numbers.dtype, IGNORE))
            numbers[~joined(held.per_token[TRAINED], starts, lengths)] = IGNORE
        items = arrays.from_numpy(numbers)
        return arrays.join_list(pa.large_list(items.type), lengths, items, None)

    def _single_values(
        self, name: str, grid: Grid, pieces: ByHeld, values: list[pa.Array]
    ) -> Iterator[Any]:
        """Numbers become an array, unless a batch has a null. Any other values stay a list."""
        if not all(_holds_numbers(source.reader, name) for source in self._sources):
            objects = pieces.objects(list(map(column_values, values)))
            return (objects[span] for span in spans(grid.sizes))
        numbers = [self._numbers(name, *part) for part in zip(grid.held, values, strict=True)]
        batches = self._by_batch(name, pieces.array(numbers), grid)
        if not any(each.null_count for each in values):
            return batches
        objects = pieces.objects(list(map(column_values, values)))
        pairs = zip(batches, (objects[span] for span in spans(grid.sizes)), strict=True)
        return (exact if None in exact else batch for batch, exact in pairs)

    def _by_batch(self, name: str, values: Array, grid: Grid) -> Iterator[Array]:
        """A value for each row, cut into batches. Filler's is changed if it is a label."""
        dtype, filler = self._types[name], grid.filler
        is_marked = dtype is None or (self._layout.mark_filler and dtype.kind == "f")
        if dtype is None:
            dtype = holding(values.dtype, IGNORE) if grid.narrow else np.dtype(np.int64)
        values = values.astype(dtype)
        if is_target(name) and filler.any():
            if is_marked:
                values[filler] = IGNORE
            elif not self._layout.with_index:
                _warn_of_copied_label(name)
        return (values[span] for span in spans(grid.sizes))


def _holds_numbers(reader: Reader, name: str) -> bool:
    return name in reader.schema.names and types.is_number(reader.schema.field(name).type)


def _warn_of_copied_label(name: str) -> None:
    warnings.warn(
        f"A filler row has a copy of a real {name!r}, which will move a loss or a metric. "
        'Pass Pad(with_index=True) and use shardfmt.real_mask, or pass tail="drop".',
        stacklevel=2,
    )
