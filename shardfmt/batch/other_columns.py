"""The columns of a padded batch that do not pair with the tokens: labels, scores, other lists."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch import kernel
from shardfmt.batch.assembler import ragged_columns
from shardfmt.batch.grid import Grid
from shardfmt.batch.keys import TRAINED, Columns
from shardfmt.batch.rows import HELD, LENGTH, SAMPLE, START, ByHeld, Held, Rows, spans
from shardfmt.batch.sample_values import in_lists, python_values, read_now
from shardfmt.batch.schema import BatchSchema
from shardfmt.batch.token_reader import signed
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of
from shardfmt.format.label_columns import IGNORE, LABELS, POSITIONS, TARGETS
from shardfmt.plan.layouts import Pad
from shardfmt.read.late import samples_at_once
from shardfmt.read.reader import Reader

# Lists with such names hold no tokens, so the pad token would be a wrong value in them.
_PADDED_WITH_ZERO = ("mask", "masks", POSITIONS, "token_type_ids")


def padded_widths(layout: Pad, longest: int, lengths: Ints, sizes: Ints) -> Ints:
    """The width of batches of `sizes` rows, which have these `lengths`.

    A fixed length asks for one shape in all batches. A list that is never cut then needs room for
    its column's `longest`.
    """
    if layout._width:
        needed = np.full(len(sizes), max(layout._width, longest))
    else:
        needed = np.maximum.reduceat(lengths, offsets_of(sizes)[:-1])
    widths: Ints = -(-np.maximum(needed, 1) // layout.multiple_of) * layout.multiple_of
    return widths


class OtherColumns:
    """Builds the keys of a padded batch that do not have a value for each token.

    What a column becomes depends on all the sources, so that it is the same in every batch:

    - Single numbers, and lists of numbers that are all equally long, become one array.
    - Other lists of numbers are padded, and get a mask.
    - Anything else stays a list of Python values.

    Filler has a copy of a real row's values, but for its labels.
    """

    def __init__(self, schema: BatchSchema) -> None:
        self._schema = schema
        readers = [source.reader for source in schema.sources]
        self._numbers = {n for n in schema.others if all(_holds_numbers(r, n) for r in readers)}
        self._ragged = ragged_columns(readers)
        self._longest = {
            name: max(reader.longest(name) for reader in readers)
            for name in schema.others
            if all(name in reader.manifest.lists for reader in readers)
        }
        """The columns that are lists of numbers in every source."""
        self.most_rows = min(
            samples_at_once(each.reader, (*self._longest, *each.of_fields))
            for each in schema.sources
        )
        """Lists of numbers that lie apart are read for all the rows at once, so not too many."""

    def marks_filler(self, layout: Pad) -> bool | None:
        """Whether filler's labels among these columns are -100; None if there are no labels."""
        targets = [name for name in self._schema.others if name in TARGETS]
        kinds = [source.number_type(name) for source in self._schema.sources for name in targets]
        are_integers = all(kind is not None and kind.kind in "iu" for kind in kinds)
        return (are_integers or layout.mark_filler) if targets else None

    def of(self, grid: Grid, layout: Pad) -> Columns:
        if not self._schema.others:
            return {}
        columns: Columns = {}
        pieces = ByHeld(grid.held, grid.pieces)
        structs = [held.values_of(each[:, SAMPLE]) for held, each in pieces.parts]
        for name in self._schema.others:
            parts = zip(pieces.parts, structs, strict=True)
            values = [self._values(name, *part, struct) for part, struct in parts]
            if name in self._longest:
                columns |= self._lists(name, grid, layout, pieces, values)
            else:
                columns[name] = self._single_values(name, grid, layout, pieces, values)
        return columns

    def _values(self, name: str, held: Held, pieces: Ints, struct: pa.StructArray) -> pa.Array:
        """One column of some rows that are all from one source. `struct` has their `per_sample`."""
        source, masks = self._schema.sources[held.source], []

        def lists(column: str) -> pa.Array:
            return read_now(source.reader, column, struct.field(column))

        if name in source.others:
            if name != LABELS or not source.masks_of_own_labels:
                return lists(name) if name in self._longest else struct.field(name)
            lengths, numbers = arrays.split_numbers(lists(name))
            masks = [arrays.split_numbers(lists(mask))[1] for mask in source.masks_of_own_labels]
        elif name not in (LABELS, *source.alongside):  # Only other sources of a mix have it.
            return pa.nulls(len(pieces))
        else:  # In this source of a mix, the column pairs with the tokens.
            starts, lengths, per_token = pieces[:, START], pieces[:, LENGTH], held.per_token
            numbers = kernel.joined(per_token.get(name, per_token["input_ids"]), starts, lengths)
            if name == LABELS and TRAINED in per_token:
                masks = [kernel.joined(per_token[TRAINED], starts, lengths)]
        for mask in masks:
            numbers = numbers.astype(kernel.holding(numbers.dtype, IGNORE))
            numbers[mask == 0] = IGNORE
        items = arrays.from_numpy(numbers)
        return arrays.join_list(pa.large_list(items.type), lengths, items, None)

    def _single_values(
        self, name: str, grid: Grid, layout: Pad, pieces: ByHeld, values: list[pa.Array]
    ) -> Iterator[Any]:
        """The batches of a column without lists of numbers: arrays, or lists if a value is null.

        A column that holds no numbers always gives lists.
        """

        def lists() -> Iterator[list[Any]]:
            readers = [self._schema.sources[held.source].reader for held in grid.held]
            return in_lists(python_values(name, pieces, readers, values), grid.sizes)

        if name not in self._numbers:
            return lists()
        numbers = pieces.array(self._as_numbers(name, grid, values))
        batches = self._by_batch(name, grid, layout, numbers)
        if not any(each.null_count for each in values):
            return batches
        pairs = zip(batches, lists(), strict=True)
        return (exact if None in exact else batch for batch, exact in pairs)

    def _lists(
        self, name: str, grid: Grid, layout: Pad, pieces: ByHeld, values: list[pa.Array]
    ) -> Columns:
        lengths, items = zip(*map(arrays.split_list, values), strict=True)
        numbers, longest = self._as_numbers(name, grid, list(items)), self._longest[name]
        if name not in self._ragged:
            rows = [each.reshape(len(v), longest) for each, v in zip(numbers, values, strict=True)]
            return {name: self._by_batch(name, grid, layout, pieces.array(rows))}

        # The lists get a grid of their own, in which each row is one piece of `origins`.
        places, count = grid.pieces.copy(), len(grid.pieces)
        places[:, START] = pieces.array([offsets_of(each)[:-1] for each in lengths])
        places[:, LENGTH] = pieces.array(lengths)
        origins: list[kernel.Origin] = [*numbers]
        dtype = self._schema.types[name]
        padding: int | list[int] = 0
        if self._is_target(name):
            places[grid.filler, HELD] = len(origins)
            origins.append(padding := IGNORE)
            dtype = dtype if dtype is not None and dtype.kind == "f" else None
        elif dtype is None and not name.endswith(_PADDED_WITH_ZERO):
            padding = [self._schema.sources[held.source].pad_id for held in grid.held]
        # A grid only counts what is held, as its origins are given with each key.
        own_rows = Rows(grid.held[:1] * len(origins), places, np.arange(count), np.ones(count, int))
        widths, no_filler = partial(padded_widths, layout, longest), np.zeros(count, bool)
        own = Grid(own_rows, grid.sizes, no_filler, widths, grid.narrow)
        columns = {name: own.tensors(origins, padding, dtype)}
        if name not in TARGETS:
            columns[f"{name}_mask"] = own.tensors([1] * len(origins), 0)
        return columns

    def _is_target(self, name: str) -> bool:
        return name in TARGETS or self._schema.has_class_labels(name)

    def _as_numbers(self, name: str, grid: Grid, values: list[pa.Array]) -> list[Array]:
        readers = [self._schema.sources[held.source].reader for held in grid.held]
        return [signed(r, name, arrays.to_numpy(v)) for r, v in zip(readers, values, strict=True)]

    def _by_batch(self, name: str, grid: Grid, layout: Pad, values: Array) -> Iterator[Array]:
        """A value or a vector for each row, cut into batches."""
        dtype = self._schema.types[name]
        if dtype is None:
            dtype = kernel.holding(values.dtype, IGNORE) if grid.narrow else np.dtype(np.int64)
        values = values.astype(dtype)
        if self._is_target(name) and grid.filler.any():
            _mark_filler(name, values, grid.filler, layout)
        return (values[span] for span in spans(grid.sizes))


def _mark_filler(name: str, labels: Array, filler: Flags, layout: Pad) -> None:
    if labels.dtype.kind == "i" or (layout.mark_filler and labels.dtype.kind == "f"):
        labels[filler] = IGNORE
    elif not layout.with_index:
        warnings.warn(
            f"A filler row has a copy of a real {name!r}, which will move a loss or a metric. "
            'Pass Pad(with_index=True) and use shardfmt.real_mask, or pass tail="drop".',
            stacklevel=2,
        )


def _holds_numbers(reader: Reader, name: str) -> bool:
    return name in reader.schema.names and types.is_number(reader.schema.field(name).type)
