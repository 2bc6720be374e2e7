"""One version of a dataset: fetching its blocks, runs and indexes, checked and decoded."""

import functools
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import shard as shards
from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
from shardfmt.format.checksums import checksum, digest
from shardfmt.format.manifest import Lengths, Manifest, decode_schema, index_file, manifest_file
from shardfmt.format.tables import IndexTable, concat_tables, decode_table
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.cache import Cache
from shardfmt.storage.store import Check, Store


@dataclass(frozen=True)
class Spans:
    """Runs or blocks: ranges of shards that can be fetched, checked and decoded alone."""

    shard: Ints
    offset: Ints
    size: Ints
    raw_size: Ints
    checksum: Array
    first_sample: Ints
    """It has one more entry: the sample after the last."""

    def __len__(self) -> int:
        return len(self.size)

    def indices(self, numbers: Ints) -> Ints:
        """The positions in the dataset of these spans' samples."""
        firsts = self.first_sample[numbers]
        return ranges(firsts, self.first_sample[numbers + 1] - firsts)


class Reader:
    """One version of a dataset. All stored bytes come through here, and are checked before use.

    Opening costs only the manifest. The run table, which streaming needs, and the shards' block
    tables, which random access needs, are fetched on first use. `fetch` gets a run's or a block's
    bytes, from the cache if there is one, and `decode` turns them into samples.
    """

    def __init__(self, store: Store, number: int, manifest: Manifest, cache: Cache | None) -> None:
        self.cache, self.plan_cache = cache if store.is_remote else None, cache
        self.store, self.number, self.manifest = store, number, manifest
        self.schema = decode_schema(manifest.schema)
        self.first_samples = offsets_of(np.array([s.samples for s in manifest.shards], np.int64))
        self.shard_schemas = {s: decode_schema(s) for s in {s.schema for s in manifest.shards}}

    def __len__(self) -> int:
        return int(self.first_samples[-1])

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
        with self._decoding(manifest_file(self.number)):
            if counts.sum() != len(table["size"]):
                raise ValueError("its shards and its run table differ")
            shard = np.repeat(np.arange(len(counts)), counts)
            offsets = offsets_of(table["size"])
            runs = _spans(table, shard, offsets[:-1] - offsets[offsets_of(counts)[shard]], 0)
            if not np.array_equal(runs.first_sample[offsets_of(counts)], self.first_samples):
                raise ValueError("its shards and its run table differ")
        return runs

    def run_tokens(self, column: str) -> Ints:
        tokens = self.run_table.get(shards.TOKENS + column, np.zeros(len(self.runs), np.int64))
        return tokens.astype(np.int64)

    def blocks(self, shard: int) -> Spans:
        """The blocks of a shard, from its own index."""
        entry = self.manifest.shards[shard]
        data = self._checked(
            entry.file,
            lambda data: checksum(data) == entry.index_checksum,
            entry.size - entry.index_size,
            entry.index_size,
        )
        with self._decoding(entry.file):
            table = decode_table(data)
            offsets = table["offset"].astype(np.int64)
            return _spans(table, np.full(len(offsets), shard), offsets, self.first_samples[shard])

    def has_cached_blocks(self, shard: int) -> bool:
        """Whether `blocks` is likely to need no request."""
        entry = self.manifest.shards[shard]
        key = _key(entry.file, entry.size - entry.index_size, entry.index_size)
        return self.cache is not None and self.cache._has(key)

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
        with self._decoding(index_file(name)):
            if len(table["length"]) != part.samples:
                raise ValueError("it does not have a length for each sample")
            totals = self.manifest.lists.get(column)
            if totals and table["length"].max(initial=0) > totals.longest:
                raise ValueError("it has a length beyond the manifest's longest")
        return table["length"]

    def index_bytes(self, name: str) -> bytes:
        return self._checked(index_file(name), lambda data: digest(data) == name)

    def index(self, name: str) -> IndexTable:
        data = self.index_bytes(name)
        with self._decoding(index_file(name)):
            return decode_table(data)

    def fetch(self, spans: Spans, number: int, at_hand: bytes | None = None) -> bytes:
        """`at_hand` are bytes that save the request if they are the right ones."""
        expected = int(spans.checksum[number])
        return self._checked(
            self.manifest.shards[spans.shard[number]].file,
            lambda data: checksum(data) == expected,
            int(spans.offset[number]),
            int(spans.size[number]),
            at_hand,
        )

    def fetch_runs(self, runs: Iterable[int]) -> Generator[bytes, None, None]:
        """Like `fetch` for each run, with requests in flight ahead of the caller."""
        return map_ahead(functools.partial(self.fetch, self.runs), runs, self.store.is_remote)

    def decode(self, spans: Spans, number: int, data: bytes) -> pa.Table:
        """The samples in the bytes that `fetch` gave, in their shard's own schema."""
        entry = self.manifest.shards[spans.shard[number]]
        with self._decoding(entry.file):
            schema = entry.schema if spans.offset[number] else None
            table = shards.decode(data, int(spans.raw_size[number]), schema)
            if len(table) != spans.first_sample[number + 1] - spans.first_sample[number]:
                raise ValueError("it does not hold as many samples as its index says")
        return table

    def read(self, spans: Spans, number: int, at_hand: bytes | None = None) -> pa.Table:
        return self.decode(spans, number, self.fetch(spans, number, at_hand))

    @functools.cached_property
    def run_table(self) -> IndexTable:
        empty = dict.fromkeys(["size", "raw_size", "samples", "checksum"], np.zeros(0, np.uint8))
        tables = [empty, *map_ahead(self.index, self.manifest.runs, self.store.is_remote)]
        with self._decoding(manifest_file(self.number)):
            return concat_tables([(len(table["size"]), table) for table in tables])

    def _checked(
        self,
        name: str,
        check: Check,
        start: int = 0,
        size: int | None = None,
        at_hand: bytes | None = None,
    ) -> bytes:
        def download() -> bytes:
            if at_hand is not None and check(at_hand):
                return at_hand
            return self.store.read_checked(name, check, start, size)

        if self.cache is None:
            return download()
        return self.cache._get(_key(name, start, size), check, download)

    @contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        """For bytes that match their checksum and still make no sense."""
        try:
            yield
        except (pa.ArrowException, zstandard.ZstdError, LookupError, OSError, ValueError) as error:
            raise self.store.damage(name, f"does not follow the format ({error})") from None


def _key(name: str, start: int, size: int | None) -> str:
    # Files are named by their content, so this key is right for any copy of any dataset.
    return digest(f"{name} {start} {size}".encode())


def _spans(table: IndexTable, shard: Ints, offset: Ints, first_sample: int) -> Spans:
    if table["raw_size"].max(initial=0) > 4 * shards.MAX_SAMPLE_SIZE:
        raise ValueError("it claims a block of more than 4 GiB")
    if table["size"].max(initial=0) > 5 * shards.MAX_SAMPLE_SIZE or offset.min(initial=0) < 0:
        raise ValueError("it claims a block that lies outside its shard")
    size, raw_size = table["size"].astype(np.int64), table["raw_size"].astype(np.int64)
    firsts = offsets_of(table["samples"]) + first_sample
    return Spans(shard, offset, size, raw_size, table["checksum"], firsts)
