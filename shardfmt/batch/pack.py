"""Batches for `Pack`."""

import warnings
from collections.abc import Sequence

import numpy as np

from shardfmt.batch.columns import TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.labels import STARTS, Statements
from shardfmt.batch.schema import Names
from shardfmt.batch.tokens import Columns, TokenAssembler
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import LABELS, POSITIONS
from shardfmt.plan.layouts import Pack


class PackAssembler(TokenAssembler):
    _layout: Pack
    shares_rows = filler_is_ignored = True

    def _choose(self, source: TokenColumns, sources: Sequence[TokenColumns]) -> tuple[Names, Names]:
        """A packed row has no place for a column that does not pair with the tokens."""
        where = source.reader.store.location
        keys = tuple(self._layout.keys or ("input_ids", POSITIONS, LABELS))
        lacks_labels = source.has_own_labels and LABELS in keys
        unusable = [name for name in source.others if name not in source.sequences]
        if not source.is_named:
            unusable = [LABELS] if lacks_labels else []
        if unusable:
            name, usable = unusable[0], [source.tokens, *source.alongside]
            fix = f"ignore={[name]} to Pack" if name == LABELS else f"columns={usable}"
            raise UsageError(
                f"{name!r} in {where} cannot be packed beside {source.tokens!r}: "
                f"{source.mismatch(name)}.\nMend the data, or if it is not needed, pass {fix}."
            )
        if lacks_labels:
            warnings.warn(
                f"The tokens of {where} are trained on in place of its 'labels', which cannot be "
                f"packed: {source.mismatch(LABELS)}. If that is right, pass ignore=['labels'] to "
                "Pack.",
                stacklevel=2,
            )
        return keys, ()

    def _widths(self, lengths: Ints, sizes: Ints) -> Ints:
        return np.full(len(sizes), self._layout.seq_len)

    def _columns(self, grid: Grid) -> Columns:
        inputs = [key for key in ("input_ids", POSITIONS) if key in self._built]
        columns = {key: self._column(grid, key) for key in (*inputs, *self._schema.alongside)}
        columns |= self._indices(grid)
        if LABELS in self._built:
            columns[LABELS] = self._column(grid, LABELS)
        if self._marks_starts:
            inner = [held.per_token.get(STARTS, 0) for held in grid.held]
            columns[STARTS] = grid.tensors(inner, 0, np.dtype(bool), first=1)
        return columns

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
