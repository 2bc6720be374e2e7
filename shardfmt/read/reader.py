"""One version of a dataset: fetching its blocks, runs and indexes, checked and decoded."""

import copy
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import shard as shards
from shardfmt.format import types
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.combine import earlier_manifest
from shardfmt.format.manifest import (
    FORMAT,
    Lengths,
    Manifest,
    decode_schema,
    index_file,
    manifest_file,
)
from shardfmt.format.tables import IndexTable, concat_tables, decode_table
from shardfmt.format.versions import read_manifest
from shardfmt.read import large
from shardfmt.read.block_tables import BlockTables
from shardfmt.read.files import Files, Range
from shardfmt.read.selection import Selection
from shardfmt.read.spans import Spans
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.cache import Cache
from shardfmt.storage.store import Store

_DECODED_AT_ONCE = 2**20  # More would not stay in the CPU's cache until it is used.


class Reader:
    """One version of a dataset, through which all of its stored bytes are read and checked.

    Opening costs only the manifest, however large the dataset is. The price is that the first read
    must fetch some tables too. Reading takes four steps, which are separate so that callers can
    fetch far ahead of what they decode:

    1. `runs`, `blocks` and `blocks_of` say where samples lie, as `Spans`.
    2. `fetch` gets a span's bytes, from the cache if there is one, and checks them.
    3. `decode` turns those bytes into a table, in which large values are still references.
    4. `read.large` fetches the large values of just the samples that are used.
    """

    selection: Selection | None = None
    """The samples that a view keeps. All else here, such as `len`, is about the stored ones."""

    def __init__(self, store: Store, number: int, manifest: Manifest, cache: Cache | None) -> None:
        self.cache, self.plan_cache = cache if store.is_remote else None, cache
        self.store, self.number, self.manifest = store, number, manifest
        self.schema = decode_schema(manifest.schema)
        self.first_samples = offsets_of(np.array([s.samples for s in manifest.shards], np.int64))
        self.files = Files(store, self.cache)
        self._block_tables = BlockTables(self.files, manifest, self.first_samples)
        self.shard_schemas = {
            encoded: pa.schema(types.without_references(pa.struct(decode_schema(encoded))))
            for encoded in {shard.schema for shard in manifest.shards}
        }
        """The types of the shards' values, whether those lie apart or not."""
        self.large_columns = frozenset(name for s in manifest.shards for name in s.large)

    def __len__(self) -> int:
        return int(self.first_samples[-1])

    def only(self, columns: Iterable[str] | None, tokens: str | None = None) -> "Reader":
        """A reader for someone who needs just these columns. A join then reads no others."""
        return self

    @property
    def lead(self) -> "Reader":
        """The reader whose runs and blocks these are: this one, unless it is a join."""
        return self

    def owner_of(self, column: str) -> "Reader":
        """The reader whose shards hold a column: this one, unless it is a join."""
        return self

    def with_joined(self, table: pa.Table, indices: Ints) -> pa.Table:
        """Some samples that `lead` has decoded, with any joined columns beside them."""
        return table

    def without_tables(self) -> "Reader":
        """A copy that is small to pickle, as it holds none of the tables that were fetched."""
        reader = copy.copy(self)
        for name, member in vars(Reader).items():
            if isinstance(member, functools.cached_property):
                vars(reader).pop(name, None)
        return reader

    def earlier(self, fingerprint: str) -> "Reader | None":
        """The earlier version with this fingerprint, if this version grew from it by appends."""
        manifest = earlier_manifest(self.manifest, fingerprint)
        if manifest is None:
            return self._earlier_without_note(fingerprint)
        reader = Reader(self.store, self.number, manifest, self.plan_cache)
        runs = sum(shard.runs for shard in manifest.shards)
        reader.run_table = {name: column[:runs] for name, column in self.run_table.items()}
        return reader

    def _earlier_without_note(self, fingerprint: str) -> "Reader | None":
        """Appends in formats 1 and 2 left no note, so the version's own manifest is needed."""
        if not self.manifest.shards or self.manifest.shards[0].format == FORMAT:
            return None
        for number in range(self.number - 1, 0, -1):
            manifest = read_manifest(self.store, number)
            if manifest and manifest.fingerprint == fingerprint:
                is_prefix = manifest.shards == self.manifest.shards[: len(manifest.shards)]
                return Reader(self.store, number, manifest, self.plan_cache) if is_prefix else None
        return None

    def chosen_columns(self, columns: Any) -> tuple[str, ...]:
        """The user's choice of columns, checked; by default all of them."""
        chosen = options.names("columns", columns)
        if chosen is None:
            return tuple(self.schema.names)
        chosen = tuple(name for name in chosen if name not in ("__id__", "__index__"))
        if unknown := [name for name in chosen if name not in self.schema.names]:
            raise UsageError(
                f"{self.store.location} has no column {options.quoted(unknown)}. "
                f"Its columns are {options.quoted(self.schema.names)}."
            )
        return chosen

    def ragged_columns(self) -> frozenset[str]:
        """The columns of number lists that are not equally long in all samples."""
        lists = self.manifest.lists.items()
        return frozenset(name for name, each in lists if each.tokens != each.longest * len(self))

    @functools.cached_property
    def runs(self) -> Spans:
        table, counts = self.run_table, np.array([s.runs for s in self.manifest.shards], np.int64)
        with self.files.decoding(manifest_file(self.number)):
            if counts.sum() != len(table["size"]):
                raise ValueError("its shards and its run table differ")
            shard = np.repeat(np.arange(len(counts)), counts)
            offsets, firsts = offsets_of(table["size"]), offsets_of(table["samples"])
            if not np.array_equal(firsts[offsets_of(counts)], self.first_samples):
                raise ValueError("its shards and its run table differ")
            table = table | {"offset": offsets[:-1] - offsets[offsets_of(counts)[shard]]}
            return Spans.of(table, shard, firsts[:-1], np.arange(len(shard)))

    @functools.cached_property
    def run_blocks(self) -> Ints:
        """How many blocks `blocks_of` gives for each run."""
        return np.maximum(1, self._listed_blocks)

    def run_large(self, column: str) -> Ints:
        """The bytes of each run's large values in a column, before compression."""
        return self._run_column(shards.LARGE + column)

    def blocks_of(self, runs: Ints) -> Spans:
        """The blocks of some ascending runs. A run of a shard of format 1 or 2 counts as one."""
        runs = np.asarray(runs, np.int64)
        is_listed = self._listed_blocks[runs] > 0
        if not is_listed.any():
            return self.runs.take(runs)
        listed = runs[is_listed]
        blocks = self._block_tables.of_runs(
            self.runs.take(listed),
            self._blocks_before[listed],
            self._listed_blocks[listed],
            self.run_table["blocks_checksum"][listed],
        )
        if is_listed.all():
            return blocks
        blocks = Spans.joined([blocks, self.runs.take(runs[~is_listed])])
        return blocks.take(np.argsort(blocks.run, kind="stable"))

    def blocks(self, shard: int) -> Spans:
        """The blocks of a shard of any format. It needs no run table."""
        return self._block_tables.of_shard(shard)

    def has_cached_blocks(self, shard: int) -> bool:
        """Whether `blocks` is likely to need no request."""
        return self.files.cached([self._block_tables.range_of(shard)]) is not None

    def ids(self, spans: Spans, numbers: Ints) -> pa.Array:
        """The ids of the samples of some ascending spans. In format 3, only they are read."""
        spans, parts = spans.take(np.asarray(numbers, np.int64)), []
        if len(spans) and not spans.ends_in_ids.any() and spans.run.min() >= 0:
            spans = self.blocks_of(spans.run)
        places = (self._ids_range(spans, number) for number in range(len(spans)))
        for number, data in enumerate(self.files.read_each(places)):
            if spans.ends_in_ids[number]:
                buffers = [None, pa.py_buffer(data)]
                parts.append(pa.Array.from_buffers(types.ID_TYPE, spans.samples[number], buffers))
            else:  # Joining copies them, or they would keep their samples in memory.
                table = self._decoded(spans, [number], [data])
                parts.append(pa.concat_arrays(table[types.ID].chunks))
        return pa.concat_arrays([pa.nulls(0, types.ID_TYPE), *parts])

    def lengths(self, column: str) -> Iterator[Array]:
        """The length of every sample's list in `column`, in parts."""
        read = functools.partial(self.lengths_in, column=column)
        return map_ahead(read, self.manifest.lengths, self.store.is_remote)

    def all_lengths(self, column: str) -> Array:
        """The same in one array. It is filled part by part, as joining would hold them twice."""
        lengths, end = np.empty(len(self), np.min_scalar_type(self.longest(column))), 0
        for part in self.lengths(column):
            lengths[end : end + len(part)] = part
            end += len(part)
        return lengths

    def longest(self, column: str) -> int:
        """The length of the longest list in `column`; 0 if it holds no lists of numbers."""
        return self.manifest.lists[column].longest if column in self.manifest.lists else 0

    def lengths_in(self, part: Lengths, column: str) -> Array:
        if (name := part.columns.get(column)) is None:
            return np.zeros(part.samples, np.uint8)
        table = self.index(name)
        with self.files.decoding(index_file(name)):
            if len(table["length"]) != part.samples:
                raise ValueError("it does not have a length for each sample")
            totals = self.manifest.lists.get(column)
            if totals and table["length"].max(initial=0) > totals.longest:
                raise ValueError("it has a length beyond the manifest's longest")
        return table["length"]

    def index(self, name: str) -> IndexTable:
        data = self.files.whole(index_file(name))
        with self.files.decoding(index_file(name)):
            return decode_table(data)

    def fetch(self, spans: Spans, number: int, at_hand: bytes | None = None) -> bytes:
        """The checked bytes of one span. If `at_hand` matches its checksum, no request is made."""
        return self.files.read(self.range_of(spans, number), at_hand)

    def fetch_each(self, spans: Spans, numbers: Iterable[int]) -> Generator[bytes, None, None]:
        """`fetch` for each span. A remote store is asked for many at a time, neighbours as one."""
        chosen, entries = np.fromiter(numbers, np.int64), self.manifest.shards
        columns = spans.shard, spans.offset, spans.size, spans.checksum
        shard, *places = (each[chosen].tolist() for each in columns)
        files = {number: entries[number].file for number in set(shard)}
        return self.files.read_each(map(Range, map(files.__getitem__, shard), *places))

    def fetch_runs(self, runs: Iterable[int]) -> Generator[bytes, None, None]:
        """Like `fetch` for each run, with requests in flight ahead of the caller."""
        return map_ahead(functools.partial(self.fetch, self.runs), runs, self.store.is_remote)

    def range_of(self, spans: Spans, number: int) -> Range:
        file = self.manifest.shards[spans.shard.item(number)].file
        offset, size = spans.offset.item(number), spans.size.item(number)
        return Range(file, offset, size, spans.checksum.item(number))

    def decode(self, spans: Spans, number: int, data: bytes) -> pa.Table:
        """The samples in the bytes that `fetch` gave, in their shard's own schema."""
        return self._decoded(spans, [number], [data])

    def decode_together(
        self, spans: Spans, numbers: Sequence[int], fetched: Sequence[bytes]
    ) -> pa.Table:
        """`decode` for spans whose shards have one schema, in as few calls as can be."""
        chosen, entries = np.asarray(numbers, np.int64), self.manifest.shards
        shard = spans.shard[chosen].tolist()
        is_block = (spans.ends_in_ids[chosen] | (spans.run[chosen] < 0)).tolist()

        def kind(place: int) -> str | int:
            """A run may start or end a stream, so only blocks can be joined."""
            return entries[shard[place]].compression if is_block[place] else place

        groups = (list(group) for _, group in groupby(range(len(numbers)), kind))
        return pa.concat_tables(
            self._decoded(spans, [numbers[p] for p in group], [fetched[p] for p in group])
            for group in groups
        )

    def decode_each(
        self, spans: Spans, numbers: Iterable[int], fetched: Iterable[bytes]
    ) -> Iterator[pa.Table]:
        """The samples of several spans in order: a table for each run, or for a few blocks.

        Each call into Arrow hands the GIL to the training loop and back, so blocks share calls.
        """
        group, parts, size = list[int](), list[bytes](), 0
        for number, data in zip(numbers, fetched, strict=True):
            shard = spans.shard.item(number)
            if group and (size >= _DECODED_AT_ONCE or shard != spans.shard.item(group[0])):
                yield self._decoded(spans, group, parts)
                group, parts, size = [], [], 0
            if not spans.ends_in_ids[number]:
                yield self._decoded(spans, [number], [data])
                continue
            group.append(number)
            parts.append(data)
            size += spans.raw_size.item(number)
        if group:
            yield self._decoded(spans, group, parts)

    def read(self, spans: Spans, number: int, at_hand: bytes | None = None) -> pa.Table:
        return self.decode(spans, number, self.fetch(spans, number, at_hand))

    @functools.cached_property
    def run_table(self) -> IndexTable:
        empty = dict.fromkeys(["size", "raw_size", "samples", "checksum"], np.zeros(0, np.uint8))
        tables = [empty, *map_ahead(self.index, self.manifest.runs, self.store.is_remote)]
        with self.files.decoding(manifest_file(self.number)):
            return concat_tables([(len(table["size"]), table) for table in tables])

    @functools.cached_property
    def _listed_blocks(self) -> Ints:
        """The records that each run has in the block tables: none in formats 1 and 2."""
        counts = self._run_column("blocks")
        is_listed = np.array([s.format == FORMAT for s in self.manifest.shards], bool)
        with self.files.decoding(manifest_file(self.number)):
            if ((counts > 0) != is_listed[self.runs.shard]).any():
                raise ValueError("its shards and its run table differ")
            if counts.any() and "blocks_checksum" not in self.run_table:
                raise ValueError("its run table has no checksums of block tables")
            if (counts < 0).any() or (counts > self.runs.samples).any():
                raise ValueError("a run claims more blocks than it has samples")
        return counts

    @functools.cached_property
    def _blocks_before(self) -> Ints:
        """For each run, the records of the runs before it in its shard."""
        before, shard = offsets_of(self._listed_blocks)[:-1], self.runs.shard
        return before - before[shard.searchsorted(shard)]

    def _run_column(self, name: str) -> Ints:
        column = self.run_table.get(name)
        return np.zeros(len(self.runs), np.int64) if column is None else column.astype(np.int64)

    def _ids_range(self, spans: Spans, number: int) -> Range:
        """The ids of a block of format 3; the whole of any other span."""
        whole = self.range_of(spans, number)
        if not spans.ends_in_ids[number]:
            return whole
        size = spans.samples.item(number) * shards.ID_SIZE
        start = max(0, whole.offset + whole.size - size)
        return Range(whole.file, start, size, spans.ids_checksum.item(number))

    def _decoded(self, spans: Spans, numbers: list[int], parts: list[bytes]) -> pa.Table:
        """The samples of spans that are stored alike, from the bytes of each."""
        entry = self.manifest.shards[spans.shard.item(numbers[0])]
        raw_size = sum(map(spans.raw_size.item, numbers))
        with self.files.decoding(entry.file):
            schema = entry.schema if spans.offset.item(numbers[0]) else b""
            table = shards.decode(parts, entry.compression, raw_size, schema)
            if len(table) != sum(map(spans.samples.item, numbers)):
                raise ValueError("it does not hold as many samples as its index says")
            if not entry.large:
                return table
            return large.located(table, spans.shard[numbers].repeat(spans.samples[numbers]))
