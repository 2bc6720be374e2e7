"""`JoinedReader`: the columns of two datasets side by side."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Lengths
from shardfmt.format.types import ID
from shardfmt.read.blocks import Blocks
from shardfmt.read.joined_columns import JoinedColumns, JoinedLengths
from shardfmt.read.reader import Reader
from shardfmt.read.recent import Recent
from shardfmt.read.samples import compact_type, joined_samples, sample_type
from shardfmt.read.selection import Selection
from shardfmt.read.spans import Spans

# A block of a few small columns covers many blocks of the other dataset, which a shuffle deals to
# different windows. So it is kept between them, within one limit for all the joins of a mix.
_KEPT = Recent[pa.Table](64 * 2**20)
_FAR_LARGER, _BURSTING_BYTES = 2, 128 * 2**20


class JoinedReader(Reader):
    """`first` with some columns of `second`, whose samples have the same ids.

    One of the two leads: the runs and blocks are its own. The samples of the other are found by
    position, so the two may be cut in any way. Either may be a join itself.
    """

    def __init__(
        self,
        first: Reader,
        second: Reader,
        joined: JoinedColumns,
        columns: tuple[str, ...],
        *,
        second_leads: bool = False,
    ) -> None:
        """`columns` are those of `joined.added` that are read."""
        self.first, self.second = with_selection(first, None), with_selection(second, None)
        self.columns, self.pairing, self.selection = columns, joined.pairing, first.selection
        self._joined, self._second_leads = joined, second_leads
        leader = self._sides[0]
        manifest = joined.manifest_led_by(leader)
        super().__init__(leader.store, leader.number, manifest, leader.plan_cache)
        added = {
            b"joined " + key: pa.schema([field for field in schema if field.name in columns])
            for key, schema in second.shard_schemas.items()
        }
        self.shard_schemas = {**first.shard_schemas, **added}
        self.large_columns = first.large_columns | second.large_columns.intersection(columns)

    @property
    def lead(self) -> Reader:
        return self._sides[0].lead

    @property
    def runs(self) -> Spans:
        return self.lead.runs

    def owner_of(self, column: str) -> Reader:
        return (self.second if column in self.columns else self.first).owner_of(column)

    def run_large(self, column: str) -> Ints:
        """The follower's bytes are spread evenly, since its runs are cut elsewhere."""
        if (owner := self.owner_of(column)) is self.lead:
            return owner.run_large(column)
        return self.runs.samples * (int(owner.run_large(column).sum()) // max(1, len(self)))

    def only(self, columns: Iterable[str] | None, tokens: str | None = None) -> Reader:
        wanted = {*(self.schema.names if columns is None else columns), tokens}
        theirs = tuple(name for name in self.columns if name in wanted)
        wanted |= {self._joined.mirrors.get(name) for name in theirs}
        ours = [name for name in self.first.schema.names if name in wanted]
        first = self.first.only(ours, tokens if tokens in ours else None)
        first = with_selection(first, self.selection)
        if not theirs:
            return first
        second = self.second.only(theirs, tokens if tokens in theirs else None)
        if self.pairing and tokens in theirs:
            raise UsageError(
                f"The tokens in {tokens!r} come from {second.store.location}, which stores other "
                f"samples than {first.store.location}.\nJoin the two the other way round."
            )
        if not (ours or self.pairing):
            return with_selection(second, self.selection)
        must_lead = self.pairing or tokens in ours
        second_leads = tokens in theirs or (not must_lead and _would_burst_windows(first, second))
        return JoinedReader(first, second, self._joined, theirs, second_leads=second_leads)

    def without_tables(self) -> Reader:
        reader = super().without_tables()
        assert isinstance(reader, JoinedReader)
        reader.first, reader.second = self.first.without_tables(), self.second.without_tables()
        return reader

    def earlier(self, fingerprint: str) -> Reader | None:
        return self.lead.earlier(fingerprint)

    def ragged_columns(self) -> frozenset[str]:
        theirs = self.second.ragged_columns().intersection(self.columns)
        return self.first.ragged_columns() | theirs

    def lengths_in(self, part: Lengths, column: str) -> Array:
        assert isinstance(part, JoinedLengths)
        start = part.first_sample
        return self._joined.lengths(column, range(start, start + part.samples))

    def decode(self, spans: Spans, number: int, data: bytes) -> pa.Table:
        return next(self.decode_each(spans, [number], [data]))

    def decode_each(
        self, spans: Spans, numbers: Iterable[int], fetched: Iterable[bytes]
    ) -> Iterator[pa.Table]:
        """The follower's samples are read for all the spans at once, so each block only once."""
        chosen = np.fromiter(numbers, np.int64)
        beside, done = self._followers(spans.indices(chosen)), 0
        for table in self._sides[0].decode_each(spans, chosen.tolist(), fetched):
            yield self._beside(table, beside[done : done + len(table)])
            done += len(table)

    def with_joined(self, table: pa.Table, indices: Ints) -> pa.Table:
        return self._beside(self._sides[0].with_joined(table, indices), self._followers(indices))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_blocks"}

    @property
    def _sides(self) -> tuple[Reader, Reader]:
        """The one that leads, and the one that follows."""
        return (self.second, self.first) if self._second_leads else (self.first, self.second)

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._sides[1], _KEPT)

    def _followers(self, indices: Ints) -> pa.StructArray:
        """The columns of the dataset that follows, for these samples. Unpaired ones get nulls."""
        follower = self._sides[1]
        names = self.columns
        if self._second_leads:
            names = tuple(name for name in follower.schema.names if name not in self.columns)
        kind = compact_type(follower, sample_type(follower, names))
        kind = pa.struct([field for field in kind if field.name != ID])
        paired, positions = np.arange(len(indices)), indices
        if self.pairing:
            paired, positions = self.pairing.of(indices)
        picked = list(self._blocks.pick(positions))
        found = paired[np.concatenate([paired[:0], *(places for places, _ in picked)])]
        tables = [table for _, table in picked]
        if np.array_equal(found, np.arange(len(indices))):
            return joined_samples(tables, kind)
        # A row of nulls, and not a null row, which would pass for references to byte 0.
        nulls = pa.table({field.name: pa.nulls(1) for field in kind})
        rows = np.full(len(indices), len(found))
        rows[found] = np.arange(len(found))
        return joined_samples([*tables, nulls], kind).take(arrays.from_numpy(rows))

    def _beside(self, table: pa.Table, followers: pa.StructArray) -> pa.Table:
        if self._second_leads:
            table = table.select([n for n in table.column_names if n == ID or n in self.columns])
        else:
            table = table.select([n for n in table.column_names if n not in self.columns])
        for name, values in arrays.split_struct(followers).items():
            if (mirror := self._joined.mirrors.get(name)) in table.column_names:
                lengths = [arrays.split_list(block)[0] for block in table[mirror].chunks]
                values = _with_zeros(values, np.concatenate(lengths))
            table = table.append_column(name, values)
        return table


def with_selection(reader: Reader, selection: Selection | None) -> Reader:
    if selection is not reader.selection:
        reader = copy.copy(reader)
        reader.selection = selection
    return reader


def sides_of(reader: Reader) -> list[Reader]:
    """The datasets that a join is made of; any other reader alone."""
    if isinstance(reader, JoinedReader):
        return [*sides_of(reader.first), *sides_of(reader.second)]
    return [reader]


def content_of(reader: Reader) -> str:
    """A hash of all that a reader gives. The manifest's covers no joined columns or selection."""
    content = reader.manifest.fingerprint
    if isinstance(reader, JoinedReader):
        sides = [content_of(reader.first), content_of(reader.second), *reader.columns]
        pairing = reader.pairing and [reader.pairing.ours.digest, reader.pairing.theirs.digest]
        content = digest(msgspec.json.encode([sides, pairing]))
    if reader.selection:
        content = digest(f"{content} {reader.selection.digest}".encode())
    return content


def _would_burst_windows(first: Reader, second: Reader) -> bool:
    """Whether windows that are sized for `first` would take too much memory with `second`."""
    ours, theirs = (int(each.runs.raw_size.sum()) for each in (first, second))
    return theirs > max(_FAR_LARGER * ours, _BURSTING_BYTES)


def _with_zeros(lists: pa.Array, lengths: Ints) -> pa.Array:
    """`lists`, in which zeros fill the missing ones up to these lengths."""
    if types.is_references(lists.type):
        is_inline, inline = arrays.split_references(lists)
        fields = arrays.split_struct(lists.storage)
        places = {name: arrays.to_numpy(each) for name, each in fields.items() if name != "inline"}
        filled_inline = _with_zeros(inline, lengths[is_inline])
        return arrays.join_references(lists.type, places, is_inline, filled_inline)
    own, items = arrays.split_list(lists)
    if items.null_count or np.array_equal(own, lengths):  # No layout takes lists that hold nulls.
        return lists
    numbers = arrays.to_numpy(items)
    filled = np.zeros(lengths.sum(), numbers.dtype)
    filled[(own > 0).repeat(lengths)] = numbers
    nulls = arrays.null_mask(lists) & (lengths == 0)
    return arrays.join_list(lists.type, lengths, arrays.from_numpy(filled), nulls)
