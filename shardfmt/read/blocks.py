"""Samples by position, as stored, from blocks that are kept for a while."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Ints
from shardfmt.read.likely_bytes import LikelyBytes, fetch_around, is_worth_guessing
from shardfmt.read.reader import Reader, Spans
from shardfmt.storage.ahead import map_ahead

_Value = TypeVar("_Value")

_KEPT_TABLES = 1024


class Recent(Generic[_Value]):
    """The values used last, up to a total size. It has no lock, which a fork could leave held."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[Hashable, tuple[_Value, int]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def __len__(self) -> int:
        return len(self._held)

    def get(self, key: Hashable) -> _Value | None:
        if (entry := self._held.pop(key, None)) is None:
            return None
        self._held[key] = entry
        return entry[0]

    def put(self, key: Hashable, value: _Value, size: int) -> None:
        self._held[key] = value, size
        entries = self._held.copy()
        excess = sum(size for _, size in entries.values()) - self._limit
        for oldest, (_, size) in entries.items():
            if excess <= 0 or oldest == key:
                break
            self._held.pop(oldest, None)
            excess -= size


class Blocks:
    """Random access to one dataset. It keeps up to `limit` bytes of decoded blocks."""

    def __init__(self, reader: Reader, limit: int) -> None:
        self._reader = reader
        self._tables, self._blocks = Recent[Spans](_KEPT_TABLES), Recent[pa.Table](limit)
        self.decoded = 0

    def pick(self, indices: Sequence[int]) -> Iterator[tuple[list[int], pa.Table]]:
        """For each block, by first use: which of `indices` it holds, and those samples."""
        reader, positions = self._reader, np.array(indices, np.int64)
        shards = (reader.first_samples.searchsorted(positions, side="right") - 1).tolist()
        guess = self._visit(shards[0], indices[0]) if len(indices) == 1 else None
        tables, by_block = self._tables_of(set(shards)), defaultdict(list)
        for place, (index, shard) in enumerate(zip(indices, shards, strict=True)):
            block = int(tables[shard].first_sample.searchsorted(index, side="right")) - 1
            by_block[shard, block].append(place)

        def read(key: tuple[int, int]) -> pa.Table:
            spans = tables[key[0]]
            rows: Ints = positions[by_block[key]] - spans.first_sample[key[1]]
            return self._block(spans, key, guess).take(arrays.from_numpy(rows))

        on_threads = reader.store.is_remote and sum(k not in self._blocks for k in by_block) > 1
        with closing(map_ahead(read, by_block, on_threads)) as found:
            yield from zip(by_block.values(), found, strict=True)

    def _visit(self, shard: int, index: int) -> LikelyBytes | None:
        """Fetch a remote shard's block table, and meanwhile where a sample likely lies."""
        reader = self._reader
        if shard in self._tables or not is_worth_guessing(reader, shard):
            return None

        def guess() -> LikelyBytes | None:
            if self._tables:
                return fetch_around(reader, index)
            reader.runs  # noqa: B018  (A guess needs it, so the first one would save nothing.)
            return None

        requests: list[Callable[[], Any]] = [partial(reader.blocks, shard), guess]
        table, guessed = map_ahead(lambda request: request(), requests, is_remote=True)
        self._tables.put(shard, table, 1)
        return cast(LikelyBytes | None, guessed)

    def _block(self, spans: Spans, key: tuple[int, int], guess: LikelyBytes | None) -> pa.Table:
        if (block := self._blocks.get(key)) is None:
            block = self._reader.read(spans, key[1], guess.of(spans, key[1]) if guess else None)
            self._blocks.put(key, block, size := int(spans.raw_size[key[1]]))
            self.decoded += size
        return block

    def _tables_of(self, shards: set[int]) -> dict[int, Spans]:
        """The shards' block tables."""
        tables = {n: table for n in shards if (table := self._tables.get(n)) is not None}
        missing = sorted(shards.difference(tables))
        on_threads = self._reader.store.is_remote and len(missing) > 1
        fetched = map_ahead(self._reader.blocks, missing, on_threads)
        for shard, table in zip(missing, fetched, strict=True):
            self._tables.put(shard, table, 1)
            tables[shard] = table
        return tables
