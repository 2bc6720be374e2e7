"""Finding the blocks that hold some samples."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from shardfmt.format.arrays import Ints
from shardfmt.format.manifest import FORMAT
from shardfmt.read.likely_bytes import LikelyBytes, fetch_around, is_worth_guessing
from shardfmt.read.reader import Reader
from shardfmt.read.recent import Recent
from shardfmt.read.spans import Spans
from shardfmt.storage.ahead import map_ahead

_KEPT_BLOCKS = 2**19  # Their tables take 40 MB.
_KEPT_TABLE_BYTES = 16 * 2**20


class BlockFinder:
    """Finds the blocks that hold given samples.

    It reads and keeps whole shards' block tables. If those are too large to keep, it reads only the
    records of the runs that it needs.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._tables = reader, Recent[Spans](_KEPT_BLOCKS)
        shards = reader.manifest.shards
        is_large = sum(shard.index_size for shard in shards) > _KEPT_TABLE_BYTES
        self._goes_by_run = np.array([is_large and s.format == FORMAT for s in shards], bool)

    def find(self, ascending: Ints) -> tuple[Spans, bytes | None]:
        """The blocks of these samples. If that is one, perhaps also its unchecked bytes."""
        reader = self._reader
        shards = reader.first_samples.searchsorted(ascending, side="right") - 1
        if len(ascending) == 1:
            guess = self._visit(shards.item(), ascending.item())
            block = _holding(self._table(shards.item()), ascending)
            return block, guess.of(block, 0) if guess else None
        by_run = self._goes_by_run[shards]
        parts = self._by_shard(ascending[~by_run], shards[~by_run])
        if not by_run.any():
            return Spans.joined(parts), None
        runs = reader.runs.first_sample.searchsorted(ascending[by_run], side="right") - 1
        parts.append(_holding(reader.blocks_of(np.unique(runs)), ascending[by_run]))
        blocks = Spans.joined(parts)
        return blocks.take(np.argsort(blocks.first_sample)), None

    def _by_shard(self, ascending: Ints, shards: Ints) -> list[Spans]:
        distinct, firsts = (each.tolist() for each in np.unique(shards, return_index=True))
        missing = sum(self._tables.get(shard) is None for shard in distinct)
        tables = map_ahead(self._table, distinct, self._reader.store.is_remote and missing > 1)
        ends = pairwise([*firsts, len(shards)])
        return [_holding(table, ascending[a:b]) for table, (a, b) in zip(tables, ends, strict=True)]

    def _table(self, shard: int) -> Spans:
        if (table := self._tables.get(shard)) is None:
            table = self._reader.blocks(shard)
            self._tables.put(shard, table, len(table))
        return table

    def _visit(self, shard: int, index: int) -> LikelyBytes | None:
        """Fetch a remote shard's block table, and meanwhile where a sample likely lies."""
        reader, is_first = self._reader, not self._tables
        if self._tables.get(shard) is not None or not is_worth_guessing(reader, shard):
            return None

        def guess() -> LikelyBytes | None:
            if not is_first:
                return fetch_around(reader, index)
            reader.runs  # noqa: B018  (A guess needs it, so the first one would save nothing.)
            return None

        requests: list[Callable[[], Any]] = [guess, partial(self._table, shard)]
        guessed, _ = map_ahead(lambda request: request(), requests, is_remote=True)
        return cast(LikelyBytes | None, guessed)


def _holding(blocks: Spans, ascending: Ints) -> Spans:
    return blocks.take(np.unique(blocks.first_sample.searchsorted(ascending, side="right") - 1))
