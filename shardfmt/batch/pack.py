"""Batches for `Pack`."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.batch.column_checks import TWO_KINDS, lacks_some_labels
from shardfmt.batch.columns import Names, TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.keys import Columns
from shardfmt.batch.labels import STARTS, Statements
from shardfmt.batch.rows import SAMPLE, ByHeld
from shardfmt.batch.sample_values import in_lists, in_own_type, python_values
from shardfmt.batch.tokens import TokenAssembler
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import LABELS, PADDING, POSITIONS
from shardfmt.plan.layouts import Pack


class PackAssembler(TokenAssembler):
    """Builds the batches of `Pack`, whose rows have one width and hold several pieces."""

    _layout: Pack
    shares_rows = filler_is_ignored = True

    def _choose(self, source: TokenColumns, sources: Sequence[TokenColumns]) -> tuple[Names, Names]:
        """The keys to build, and the columns to deliver as a list for each row."""
        where = source.reader.store.location
        keys = tuple(self._layout.keys or ("input_ids", POSITIONS, LABELS))
        lacks_labels = source.has_own_labels and LABELS in keys
        if lacks_labels and not source.is_named:
            raise _cannot_pack(source, LABELS)
        for name in _carried(source):
            pairs_elsewhere = any(name in each.alongside for each in sources)
            if name in (*keys, PADDING) or pairs_elsewhere or source.mostly_pairs(name):
                raise _cannot_pack(source, name)
        if _carried(source):
            _refuse_splitting(source, self._layout)
            self.keeps_samples_whole = True
        if lacks_labels:
            warnings.warn(
                f"The tokens of {where} are trained on in place of its 'labels', which cannot be "
                f"packed: {source.mismatch(LABELS)}. If that is right, pass ignore=['labels'] to "
                "Pack.",
                stacklevel=2,
            )
        return keys, tuple(dict.fromkeys(name for each in sources for name in _carried(each)))

    def _widths(self, lengths: Ints, sizes: Ints) -> Ints:
        return np.full(len(sizes), self._layout.seq_len)

    def _columns(self, grid: Grid) -> Columns:
        inputs = [key for key in ("input_ids", POSITIONS) if key in self._built]
        per_token = (*inputs, *self._schema.alongside)
        columns: Columns = {key: self._column(grid, key) for key in per_token}
        for name in self._schema.keys:
            if name in self._schema.others:
                columns[name] = self._lists_by_row(grid, name)
        columns |= self._indices(grid)
        if LABELS in self._built:
            columns[LABELS] = self._column(grid, LABELS)
        if self._marks_starts:
            inner = [held.per_token.get(STARTS, 0) for held in grid.held]
            columns[STARTS] = grid.tensors(inner, 0, np.dtype(bool), first=1)
        return columns

    def _lists_by_row(self, grid: Grid, name: str) -> Iterator[list[list[Any]]]:
        """For each row, the values of its samples in order. Filler has none."""
        counts = np.where(grid.filler, 0, grid.counts)
        pieces = grid.pieces[~grid.filler.repeat(grid.counts)]
        parts, readers, values = ByHeld(grid.held, pieces), [], []
        for held, own in parts.parts:
            source = self._sources[held.source]
            readers.append(source.reader)
            if name in source.others:
                column = held.values_of(own[:, SAMPLE]).field(name)
                values.append(in_own_type(source.reader, name, column))
            else:  # Another source of the mix has it.
                values.append(pa.nulls(len(own)))
        rows = in_lists(python_values(name, parts, readers, values), counts.tolist())
        return in_lists(rows, grid.sizes)

    @property
    def _marks_starts(self) -> bool:
        return self.stores_positions and self._layout.attention is not None

    def _warning(self, stated: Statements, positions: Array | None, pieces: Ints) -> str | None:
        if positions is None or POSITIONS not in stated.per_token or self._marks_starts:
            return None
        if (sample := stated.first_misleading(positions, pieces)) is None:
            return None
        return (
            f"the 'position_ids' of sample {sample} do not count up by one from the start of each "
            "sequence. They are kept, but a model that finds the bounds of packed samples from "
            "them will find wrong ones. Pass attention= to Pack, which marks the true bounds."
        )


def _carried(source: TokenColumns) -> list[str]:
    obeyed = (*source.sequences, *source.masks)
    return [name for name in source.others if source.is_named and name not in obeyed]


def _cannot_pack(source: TokenColumns, name: str) -> UsageError:
    usable = [source.tokens, *source.alongside]
    unused = f"ignore={[name]} to Pack" if name == LABELS else f"columns={usable}"
    fix = f"Mend the data, or if it is not needed, pass {unused}"
    if name == LABELS and lacks_some_labels(source):
        fix = f"Give every sample its labels, or {TWO_KINDS}"
    return UsageError(
        f"{name!r} in {source.reader.store.location} cannot be packed beside {source.tokens!r}: "
        f"{source.mismatch(name)}.\n{fix}."
    )


def _refuse_splitting(source: TokenColumns, layout: Pack) -> None:
    """Refuse to split samples that carry a value, such as an image, which no piece could own."""
    reader, names = source.reader, options.quoted(_carried(source))
    if layout.strategy == "concat":
        raise UsageError(
            f'strategy="concat" cuts samples anywhere, which would part them from their {names}.\n'
            'Pass strategy="best-fit" or "in-order", or leave that out of columns.'
        )
    if layout.overlong != "split" or reader.longest(source.tokens) <= layout.seq_len:
        return
    lengths = reader.all_lengths(source.tokens)
    over = np.flatnonzero(lengths > layout.seq_len)
    if reader.selection is not None:
        over = over[reader.selection.contains(over)]
    if len(over):
        raise UsageError(
            f"Sample {over[0]} of {reader.store.location} has {lengths[over[0]]:,} tokens, but a "
            f"row holds {layout.seq_len:,}, and splitting would part it from its {names}. In all, "
            f"{len(over):,} are too long.\n"
            'Make the rows longer, or pass overlong="drop" or "truncate".'
        )
