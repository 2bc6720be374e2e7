"""What `Pack` and `Pad` share. A padded row is a packed row with one piece."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardfmt.batch.account import Effort, LabelAccount, Labelled, account_of
from shardfmt.batch.assembler import SOURCE, Assembler
from shardfmt.batch.column_checks import values_for_tokens
from shardfmt.batch.columns import Names, TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.keys import (
    TRAINED,
    Batch,
    Columns,
    batches_of,
    per_token_key,
    with_filler_tokens,
)
from shardfmt.batch.labels import STARTS, BoundsError, Statements
from shardfmt.batch.rows import Held, Rows, Window, spans
from shardfmt.batch.sample_values import read_now
from shardfmt.batch.schema import schema_of_one_column
from shardfmt.batch.token_reader import TokenReader, TokenSamples
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of
from shardfmt.format.label_columns import LABELS, PADDING, POSITIONS
from shardfmt.format.trained import trained_flags
from shardfmt.format.types import INDEX
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.plan.rules import rules_of
from shardfmt.read.reader import Reader


class TokenAssembler(Assembler):
    """Builds batches of tokens.

    1. `hold` copies a window's per-token columns end to end, as narrow as they are stored, and has
       `labels.py` work out what the records say about labels and positions.
    2. `batches` puts the rows' pieces and padding on a `Grid`. Each key is that grid, filled from
       other arrays by the kernel.

    A subclass says which keys there are, how wide a batch is, and what its padding holds.
    """

    most_rows = 16384
    shares_rows: bool
    """Whether samples share a row. No mask then hides padding, and no piece's first token follows
    from the token before it."""

    def __init__(
        self,
        readers: Sequence[Reader],
        layout: Pack | Pad,
        columns: tuple[str, ...] | None,
        is_mix: bool,
    ) -> None:
        self._layout, self._is_mix = layout, is_mix
        self._schema = schema = schema_of_one_column(readers, layout, columns, self._choose)
        self._sources, self._built = schema.sources, schema.built
        self._readers = list(map(TokenReader, schema.sources))
        self._warned: set[str] = set()
        self.keys, self.stores_positions = schema.keys, schema.stores_positions
        self.token_columns = [source.tokens for source in schema.sources]
        self.planned_layout = layout

    @abstractmethod
    def _choose(self, source: TokenColumns, sources: Sequence[TokenColumns]) -> tuple[Names, Names]:
        """The keys to build for one of the sources, and which of its `others` to deliver."""

    @abstractmethod
    def _widths(self, lengths: Ints, sizes: Ints) -> Ints:
        """Each batch's width, given the tokens in each row and the rows in each batch."""

    @abstractmethod
    def _columns(self, grid: Grid) -> Columns:
        """All the keys of a grid's batches, in their order."""

    @abstractmethod
    def _warning(self, stated: Statements, positions: Array | None, pieces: Ints) -> str | None:
        """A warning if the batches will not show a model the stated bounds or positions."""

    def columns_read(self, source: int) -> tuple[str, ...]:
        columns = self._sources[source]
        return (*columns.per_token, *columns.per_sample)

    def hold(self, window: Window) -> Rows:
        source = self._sources[window.source]
        samples = self._readers[window.source].read(window.tables, window.tokens)
        arranged = window.arrange(samples.lengths)
        per_token = {name: samples.per_token[name] for name in source.alongside}
        per_token["input_ids"] = samples.per_token[source.tokens]
        for name in {LABELS, PADDING}.intersection(self._built, source.stated):
            per_token[name] = samples.per_token[name]
        if stated := self._statements(source, samples, window.indices):
            per_token |= self._obeyed(source, stated, offsets_of(arranged.pieces.length))
            if LABELS in per_token:
                self._warn_once(
                    source, stated.lost_labels(per_token[LABELS], per_token["input_ids"])
                )
        return Rows.of(Held(window.source, window.indices, samples.per_sample, per_token), arranged)

    def batches(self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool) -> Iterator[Batch]:
        grid = Grid(rows, sizes, filler, self._widths, narrow)
        columns = self._columns(grid)
        if self._is_mix and self._layout.with_index:
            sources = np.where(filler, -1, rows.sources())
            columns[SOURCE] = (sources[span] for span in spans(sizes))
        return with_filler_tokens(batches_of(columns), grid, self._sources)

    def account(self, source: int, effort: Effort) -> LabelAccount:
        columns = self._sources[source]

        def trained(tables: list[pa.Table], tokens: int, indices: Ints) -> Labelled:
            samples = self._readers[source].read(tables, tokens)
            stated = self._statements(columns, samples, indices)
            labels = {LABELS: samples.per_token[LABELS]} if LABELS in columns.stated else {}
            flags = trained_flags(labels, tokens)
            if stated and (unmasked := stated.trained()) is not None:
                flags &= unmasked
            return Labelled(samples.lengths, flags, stated.prompts(flags) if stated else ~flags)

        if not columns.states_labels:
            return LabelAccount()
        reader = columns.reader.only(self.columns_read(source), columns.tokens)
        return account_of(reader, columns.tokens, rules_of(self._layout), trained, effort)

    def _column(self, grid: Grid, key: str) -> Iterator[Array]:
        """A key that has a value for each token."""
        return per_token_key(grid, key, self._sources, self.shares_rows, self._schema.types[key])

    def _statements(
        self, source: TokenColumns, samples: TokenSamples, indices: Ints
    ) -> Statements | None:
        """What the samples state about labels and bounds, checked; None if that is nothing."""
        names = [name for name in (*source.masks, *source.stated) if name != LABELS]
        lists = {name: samples.lists(name) for name in source.sequences}
        if not names and not lists:
            return None
        per_token = {name: _stated_values(source, samples, name, indices) for name in names}
        try:
            return Statements(indices, samples.lengths, per_token, lists, self.shares_rows)
        except BoundsError as error:
            raise UsageError(
                f"Sample {error.sample} of {source.reader.store.location} does not add "
                f"up: {error}.\nMend the data. If the column does not describe the sequences in a "
                f"sample, pass ignore=[{error.column!r}] to the layout."
            ) from None

    def _obeyed(self, source: TokenColumns, stated: Statements, pieces: Ints) -> dict[str, Array]:
        """The per-token arrays to hold, where the statements differ from the usual."""
        positions = stated.positions(pieces, self.shares_rows) if POSITIONS in self._built else None
        arrays = {
            POSITIONS: positions,
            TRAINED: stated.trained() if LABELS in self._built else None,
            STARTS: stated.starts(pieces) if self._marks_starts else None,
        }
        self._warn_once(source, self._warning(stated, positions, pieces))
        return {name: values for name, values in arrays.items() if values is not None}

    def _warn_once(self, source: TokenColumns, warning: str | None) -> None:
        where = source.reader.store.location
        if warning and where not in self._warned:
            self._warned.add(where)
            warnings.warn(f"In {where}, {warning}", stacklevel=2)

    @property
    def _marks_starts(self) -> bool:
        """Whether the batches have the key `STARTS`."""
        return False

    def _indices(self, grid: Grid) -> Columns:
        if not self._layout.with_index:
            return {}
        return {INDEX: grid.index_of_tokens() if self.shares_rows else grid.index_of_rows()}


def _stated_values(source: TokenColumns, samples: TokenSamples, name: str, indices: Ints) -> Array:
    if name in samples.per_token:
        return samples.per_token[name]
    assert samples.per_sample is not None
    lists = read_now(source.reader, name, samples.per_sample.field(name))
    return values_for_tokens(lists, samples.lengths, indices, source.reader, name, source.tokens)
