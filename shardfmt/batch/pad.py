"""Batches for `Pad`."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.column_checks import check_own_labels
from shardfmt.batch.columns import BUILT, Names, TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.keys import Columns
from shardfmt.batch.labels import Statements
from shardfmt.batch.other_columns import OtherColumns, padded_widths
from shardfmt.batch.tokens import TokenAssembler
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import LABELS, PADDING, POSITIONS
from shardfmt.plan.layouts import Pad
from shardfmt.read.reader import Reader


class PadAssembler(TokenAssembler):
    """Builds the batches of a `Pad` with one column of tokens.

    A row is one piece, so a batch can also have columns that do not pair with the tokens.
    """

    _layout: Pad
    shares_rows = False

    def __init__(
        self, readers: Sequence[Reader], layout: Pad, columns: Names | None, is_mix: bool
    ) -> None:
        super().__init__(readers, layout, columns, is_mix)
        self._others = OtherColumns(self._schema)
        self.most_rows = min(self.most_rows, self._others.most_rows)
        # Without labels, another column such as start_positions may be the target, and is a copy.
        has_no_other_target = LABELS in self._built or not self._schema.others
        is_marked = self._others.marks_filler(layout)
        self.filler_is_ignored = has_no_other_target if is_marked is None else is_marked

    def widest(self) -> Assembler:
        layout, widest = self._layout, copy.copy(self)
        longest = max(source.reader.longest(source.tokens) for source in self._sources)
        longest = min(longest, layout._limit or longest)
        width = int(self._widths(np.array([longest]), np.array([1]))[0])
        widest._layout = replace(layout, length=width, max_length=None)
        return widest

    def _choose(self, source: TokenColumns, sources: Sequence[TokenColumns]) -> tuple[Names, Names]:
        """The keys to build, and the other columns to deliver.

        Labels that do not pair with the tokens are delivered in place of built ones.
        """
        keys = tuple(self._layout.keys or ("input_ids", PADDING))
        # Sources that disagree are refused, unless the user has chosen their columns already.
        deciding = sources if source.is_named else [source]
        has_labels = LABELS in source.others or any(each.states_labels for each in deciding)
        if has_labels and not self._layout.keys:
            keys += (LABELS,)
        others = [name for name in source.others if name not in BUILT]
        if LABELS in keys and (LABELS in source.others or source.has_own_labels):
            others.append(LABELS)
            check_own_labels(source)
        return keys, tuple(others)

    def _widths(self, lengths: Ints, sizes: Ints) -> Ints:
        return padded_widths(self._layout, 0, lengths, sizes)

    def _columns(self, grid: Grid) -> Columns:
        others = self._others.of(grid, self._layout)
        per_token = {
            key: others[key] if key in others else self._column(grid, key)
            for key in (*self._built, *self._schema.alongside)
        }
        return per_token | others | self._indices(grid)

    def _warning(self, stated: Statements, positions: Array | None, pieces: Ints) -> str | None:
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
