"""The lengths of samples that have several token columns, and what each column's limit costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardfmt.batch.fields import Field, split_sequences
from shardfmt.batch.measure import Measure
from shardfmt.errors import UsageError
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of, ranges
from shardfmt.format.checksums import digest
from shardfmt.plan.counts import Losses
from shardfmt.read.reader import Reader
from shardfmt.read.scan import derived
from shardfmt.read.selection import Selection
from shardfmt.read.spans import Spans
from shardfmt.read.views import selection_of


class FieldLengths:
    """The tokens of each sample of one source, in all its fields together.

    Attributes:
        kept: Those within their fields' limits.
        excess: Those beyond. A sample that has any is overlong.
        extents: For each field, its longest sequence and the most sequences in a sample.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        reader = fields[0].reader
        self.kept, self.excess = np.zeros((2, len(reader)), np.uint32)
        self.extents: list[tuple[int, int]] = []
        self.fields = fields
        for field in fields:
            sizes = _sizes_of(field)
            if field.layout.overlong == "error":
                _refuse_overlong(field, sizes.longest)
            self.kept += sizes.kept
            self.excess += sizes.tokens - sizes.kept
            longest, most = (int(each.max(initial=0)) for each in (sizes.longest, sizes.counts))
            self.extents.append((longest, most))
        self.drops = fields[0].layout.overlong == "drop"
        limits = [f"{field.column}:{field.layout._limit}" for field in fields]
        self.name = " ".join(limits)


class FieldsMeasure(Measure):
    """Each column has its own limit, so the plan gets only the samples and tokens that are left."""

    def __init__(self, reader: Reader, lengths: FieldLengths) -> None:
        super().__init__(reader, None)
        self._fields = lengths.fields
        self._kept, excess = lengths.kept[: len(reader)], lengths.excess[: len(reader)]
        self.name, self.longest = lengths.name, int(self._kept.max(initial=0))
        owners = (each.reader.owner_of(each.column) for each in self._fields)
        if len(reader) and not all(map(self.leads, owners)):
            self.is_joined = True
            self.name += " " + digest(self._kept.tobytes() + excess.tobytes())
        is_overlong = (excess > 0) & _is_selected(reader)
        count, lost = int(is_overlong.sum()), int(excess[is_overlong].sum(dtype=np.int64))
        if count and lengths.drops:
            self.selection = Selection.of_flags([_is_selected(reader) & ~is_overlong])
            lost += int(self._kept[is_overlong].sum(dtype=np.int64))
            self.losses = Losses(dropped_samples=count, dropped_tokens=lost)
        elif count:
            self.losses = Losses(truncated_samples=count, dropped_tokens=lost)

    def tokens_in(self, spans: Spans) -> Ints:
        lengths = self._kept[ranges(spans.first_sample, spans.samples)]
        return np.diff(offsets_of(lengths)[offsets_of(spans.samples)])

    def lengths(self) -> Array:
        return self._kept

    def widths(self, budget: float) -> dict[str, Ints]:
        """Any row of a batch may have as many documents as the most, unless it comes alone."""
        found, count, is_selected = {}, len(self._kept), _is_selected(self._reader)
        for field in self._fields:
            sizes, layout = _sizes_of(field), field.layout
            longest = sizes.longest[:count].astype(np.int64).clip(1, layout._limit)
            padded = -(-longest.clip(layout._width or 1) // layout.multiple_of) * layout.multiple_of
            counts = sizes.counts[:count].astype(np.int64).clip(1)
            if layout.length:  # All batches then have one shape.
                counts[:] = counts.max(initial=1)
            most = counts[is_selected].max(initial=1)
            found[field.column] = np.maximum(padded * counts, (padded * most).clip(max=int(budget)))
        return found


def kept_tokens(column: pa.Array, limit: int | None) -> Ints:
    """For each sample, the tokens of one column that lie within the limit."""
    counts, lengths, _ = split_sequences(column)
    kept = lengths if limit is None else np.minimum(lengths, limit)
    return np.diff(offsets_of(kept)[offsets_of(counts)])


@dataclass(frozen=True)
class _Sizes:
    """Of one field in each sample: its tokens, those within its limit, and its longest sequence."""

    tokens: Array
    kept: Array
    longest: Array
    counts: Array
    """Its sequences."""


def _sizes_of(field: Field) -> _Sizes:
    reader, column, limit = field.reader, field.column, field.layout._limit
    if not field.holds_documents:
        lengths = reader.all_lengths(column).astype(np.uint32)
        ones = np.broadcast_to(np.uint32(1), lengths.shape)
        return _Sizes(lengths, lengths.clip(max=limit) if limit else lengths, lengths, ones)

    def sizes(table: pa.Table) -> Array:
        documents = arrays.concat(table[column].chunks)
        counts, lengths, _ = split_sequences(documents)
        found = np.zeros((len(table), 4), np.uint32)
        found[:, 0], found[:, 1] = kept_tokens(documents, None), kept_tokens(documents, limit)
        np.maximum.at(found[:, 2], np.arange(len(table)).repeat(counts), lengths.astype(np.uint32))
        found[:, 3] = counts
        return found.view("V16").ravel()

    # No index holds the lengths of lists within lists, so the column itself is read.
    found = derived(reader, [column], f"sizes of documents within {limit}", sizes)
    return _Sizes(*found.view(np.uint32).reshape(-1, 4).T)


def _refuse_overlong(field: Field, longest: Array) -> None:
    limit, reader = field.layout._limit, field.reader
    if limit and len(over := np.flatnonzero((longest > limit) & _is_selected(reader))):
        raise UsageError(
            f"Sample {over[0]} of {reader.store.location} has {longest[over[0]]:,} tokens in "
            f"{field.column!r}, whose limit is {limit:,}. In all, {len(over):,} are too long "
            f"there, with up to {longest[over].max():,}.\n"
            'Raise the limit, or pass overlong="truncate" or "drop".'
        )


def _is_selected(reader: Reader) -> Flags:
    return selection_of(reader).flags(0, len(reader))
