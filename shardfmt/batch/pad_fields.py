"""Batches for a `Pad` of several token columns, such as `chosen` and `rejected`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from shardfmt.batch import account
from shardfmt.batch.assembler import SOURCE, Assembler, own_columns
from shardfmt.batch.columns import Names
from shardfmt.batch.field_lengths import FieldLengths, FieldsMeasure, kept_tokens
from shardfmt.batch.field_schema import (
    documents_key,
    in_one_order,
    keys_of,
    roles_of,
    schema_of_fields,
)
from shardfmt.batch.fields import Field, Sequences, fields_of, takes_fields
from shardfmt.batch.grid import Grid
from shardfmt.batch.keys import TRAINED, Batch, batches_of, per_token_key, with_filler_tokens
from shardfmt.batch.measure import Measure
from shardfmt.batch.other_columns import OtherColumns, padded_widths
from shardfmt.batch.pad import PadAssembler
from shardfmt.batch.rows import HELD, LENGTH, SAMPLE, START, ByHeld, Held, Rows, Window, spans
from shardfmt.batch.sample_values import held_type
from shardfmt.batch.schema import check_mask_exists
from shardfmt.format.arrays import Flags, Ints, offsets_of, ranges
from shardfmt.format.label_columns import LABELS
from shardfmt.format.trained import trained_flags
from shardfmt.format.types import INDEX
from shardfmt.plan.layouts import Pad
from shardfmt.plan.rules import rules_of
from shardfmt.read.reader import Reader
from shardfmt.read.samples import joined_samples


def pad_assembler(
    readers: Sequence[Reader], layout: Pad, columns: Names | None, is_mix: bool
) -> Assembler:
    """The assembler for as many token columns as the layout finds."""
    has_fields = any(takes_fields(reader, layout) for reader in readers)
    return (FieldsAssembler if has_fields else PadAssembler)(readers, layout, columns, is_mix)


class FieldsAssembler(Assembler):
    """Builds the batches of a `Pad` with several token columns, or fields, each padded on its own.

    A piece can point into only one column. So samples are held whole, and when their batches are
    built, each field gets a `Grid` of its own. From there on it is built as `Pad`'s one column is.
    A list of documents takes several rows of its grid, which become a third dimension.
    """

    most_rows = 16384
    keeps_samples_whole = True

    def __init__(
        self, readers: Sequence[Reader], layout: Pad, columns: Names | None, is_mix: bool
    ) -> None:
        check_mask_exists(layout, readers)
        self._layout, self._is_mix = layout, is_mix
        chosen = [own_columns(reader, columns, readers) for reader in readers]
        found = [fields_of(r, layout, own) for r, own in zip(readers, chosen, strict=True)]
        self._fields = in_one_order(found)
        has_target = any(field.is_target for field in found[0])
        self._roles = [roles_of(same, has_target) for same in zip(*self._fields, strict=True)]
        self._schema = schema_of_fields(self._fields, self._roles, chosen, columns is not None)
        self._others = OtherColumns(self._schema)
        self.most_rows = min(self.most_rows, self._others.most_rows)
        self._types = [held_type(each.reader, each.per_sample) for each in self._schema.sources]
        self._lengths = list(map(FieldLengths, self._fields))
        self._is_widest = False

        self.keys = self._schema.keys
        self.token_columns = [fields[0].column for fields in self._fields]
        self.planned_layout = replace(layout, length=self._row_width(), max_length=None)
        # Without a key `labels`, the loss is one over rows, such as a contrastive one.
        is_marked = self._others.marks_filler(layout)
        self.filler_is_ignored = LABELS in self._schema.built if is_marked is None else is_marked

    def columns_read(self, source: int) -> Names:
        return self._schema.sources[source].per_sample

    def measure(self, source: int, reader: Reader) -> Measure:
        return FieldsMeasure(reader, self._lengths[source])

    def widest(self) -> Assembler:
        widest = copy.copy(self)
        widest._is_widest = True
        return widest

    def hold(self, window: Window) -> Rows:
        samples = joined_samples(window.tables, self._types[window.source])
        fields = self._fields[window.source]
        kept = [kept_tokens(samples.field(each.column), each.layout._limit) for each in fields]
        arranged = window.arrange(np.sum(kept, axis=0))
        return Rows.of(Held(window.source, window.indices, samples), arranged)

    def batches(self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool) -> Iterator[Batch]:
        grid = Grid(rows, sizes, filler, partial(padded_widths, Pad(), 0), narrow)
        pieces = ByHeld(grid.held, grid.pieces)
        parts = [self._sequences(*part) for part in pieces.parts]
        of_fields = [
            self._field_batches(number, grid, pieces, same)
            for number, same in enumerate(zip(*parts, strict=True))
            if self._roles[number]
        ]
        # Lists that are no tokens have no length of their own in the layout, and are never cut.
        is_fixed = bool(self._layout.length)
        width = self._layout.multiple_of if is_fixed else None
        rest = self._others.of(grid, replace(self._layout, length=width, max_length=None))
        if self._layout.with_index:
            rest[INDEX] = grid.index_of_rows()
            if self._is_mix:
                sources = np.where(filler, -1, rows.sources())
                rest[SOURCE] = (sources[span] for span in spans(sizes))
        for each in zip(*of_fields, *([batches_of(rest)] if rest else []), strict=True):
            yield {key: value for batch in each for key, value in batch.items()}

    def account(self, source: int, effort: account.Effort) -> account.LabelAccount:
        def of_field(field: Field) -> account.LabelAccount:
            kind = held_type(field.reader, field.columns)

            def trained(tables: list[pa.Table], tokens: int, indices: Ints) -> account.Labelled:
                found = field.sequences(joined_samples(tables, kind), indices)
                stated = {k: v for k, v in found.per_token.items() if k in (TRAINED, LABELS)}
                flags = trained_flags(stated, tokens)
                return account.Labelled(found.lengths, flags, ~flags)

            rules, reader = rules_of(field.layout), field.reader.only(field.columns, field.column)
            return account.account_of(reader, field.column, rules, trained, effort)

        accounts = [of_field(field) for field in self._fields[source] if field.states_labels]
        return account.combined(accounts) if accounts else account.LabelAccount()

    def _sequences(self, held: Held, pieces: Ints) -> list[tuple[Sequences, Ints]]:
        """Each field's sequences in some rows of one source, and how much of each to keep."""
        samples, indices = held.values_of(pieces[:, SAMPLE]), held.indices[pieces[:, SAMPLE]]
        fields = self._fields[held.source]
        found = [field.sequences(samples, indices) for field in fields]
        pairs = zip(found, fields, strict=True)
        return [(each, each.lengths.clip(0, field.layout._limit)) for each, field in pairs]

    def _field_batches(
        self, number: int, grid: Grid, pieces: ByHeld, parts: Sequence[tuple[Sequences, Ints]]
    ) -> Iterator[Batch]:
        """One field's keys. `parts` has its sequences for each part of `pieces`."""
        field, sources = self._fields[0][number], self._schema.sources
        layout, least = self._shape_of(number)
        counts = np.where(grid.filler, 0, pieces.array([each.counts for each, _ in parts]))
        depths = np.maximum.reduceat(counts, offsets_of(np.array(grid.sizes))[:-1]).clip(least)
        own = _grid_of_sequences(grid, pieces, parts, counts, depths, layout)
        columns, keys = {}, keys_of(field, self._roles[number])
        for role, key in keys.items():
            dtype = self._schema.types[key] if role in (LABELS, *field.alongside) else None
            columns[role] = per_token_key(own, role, sources, False, dtype)
        batches = with_filler_tokens(batches_of(columns), own, sources)
        for batch, rows, span in zip(batches, grid.sizes, spans(own.sizes), strict=True):
            named = {keys[role]: values for role, values in batch.items()}
            if field.holds_documents:
                named = {key: each.reshape(rows, -1, each.shape[1]) for key, each in named.items()}
                named[documents_key(field)] = ~own.filler[span].reshape(rows, -1)
            yield named

    def _row_width(self) -> int | None:
        """The places in a row, in all fields together, if each has a fixed width."""
        shapes = map(self._shape_of, range(len(self._roles)))
        widths = [(layout._width or 0) * sequences for layout, sequences in shapes]
        return sum(widths) if all(widths) else None

    def _shape_of(self, number: int) -> tuple[Pad, int]:
        """The layout that gives a field's width, and the fewest sequences to make room for."""
        layout = self._fields[0][number].layout
        longest, most = np.max([each.extents[number] for each in self._lengths], axis=0).tolist()
        if self._is_widest:
            longest = min(longest, layout._limit or longest)
            width = int(padded_widths(layout, 0, np.array([longest]), np.array([1]))[0])
            layout = replace(layout, length=width, max_length=None)
        return layout, max(1, most) if layout.length else 1


def _grid_of_sequences(
    grid: Grid,
    pieces: ByHeld,
    parts: Sequence[tuple[Sequences, Ints]],
    counts: Ints,
    depths: Ints,
    layout: Pad,
) -> Grid:
    """A grid with a line for each sequence, where each row of a batch takes `depths` lines.

    The lines that a row has no sequence for are filler.
    """
    held = tuple(
        Held(each.source, each.indices, per_token=sequences.per_token)
        for each, (sequences, _) in zip(grid.held, parts, strict=True)
    )
    starts = np.concatenate([offsets_of(sequences.lengths)[:-1] for sequences, _ in parts])
    kept = np.concatenate([lengths for _, lengths in parts])
    before = offsets_of(np.array([len(lengths) for _, lengths in parts]))
    firsts = pieces.array([offsets_of(sequences.counts)[:-1] for sequences, _ in parts])
    firsts = firsts + before[grid.pieces[:, HELD]]

    lines_of_row = depths.repeat(grid.sizes)
    row, nth = np.arange(len(counts)).repeat(lines_of_row), ranges(0 * counts, lines_of_row)
    is_real = nth < counts[row]
    sequence = (firsts[row] + nth)[is_real]
    places = np.zeros((len(row), 4), np.int64)
    places[:, HELD] = grid.pieces[row, HELD]
    places[is_real, START], places[is_real, LENGTH] = starts[sequence], kept[sequence]
    lines = Rows(held, places, np.arange(len(row)), np.ones(len(row), np.int64))
    sizes = (depths * grid.sizes).tolist()
    return Grid(lines, sizes, ~is_real, partial(padded_widths, layout, 0), grid.narrow)
