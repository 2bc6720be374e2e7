"""Samples by position, as stored, from blocks that are kept for a while."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice, pairwise, repeat

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.read.finding import BlockFinder
from shardfmt.read.reader import Reader
from shardfmt.read.recent import Recent
from shardfmt.read.spans import Spans

# Blocks are decoded in groups, since each call into Arrow costs as much as several small blocks.
_GROUP_BYTES = 2**22
_FEW_IN_A_BLOCK = 3
_CALLS_KEPT = 2  # Of a dataset that does not fit, there must be room for so many calls' blocks.


class Blocks:
    """Random access to stored samples, which keeps the blocks that were decoded last.

    `kept` is the cache for those blocks, or its size in bytes.
    """

    def __init__(self, reader: Reader, kept: int | Recent[pa.Table]) -> None:
        self._reader, self._lead = reader, reader.lead
        self._kept = Recent[pa.Table](kept) if isinstance(kept, int) else kept
        self._finder = BlockFinder(self._lead)
        limit, stored = self._kept.limit, sum(shard.size for shard in self._lead.manifest.shards)
        self._most_kept = limit if stored <= limit else limit // _CALLS_KEPT
        self.decoded = 0

    def pick(self, indices: Sequence[int] | Ints) -> Iterator[tuple[Ints, pa.Table]]:
        """The samples at these stored positions, in stored order and some at a time.

        With each table come the places in `indices` that it is for. Each block is read once.
        """
        order = np.argsort(indices, kind="stable")
        if not len(order):
            return
        ascending = np.asarray(indices, np.int64)[order]
        blocks, guess = self._finder.find(ascending)
        firsts = np.append(ascending.searchsorted(blocks.first_sample), len(order))
        # Each sample's row, if all the blocks were one table.
        block_rows = offsets_of(blocks.samples)
        rows = ascending - (blocks.first_sample - block_rows[:-1]).repeat(np.diff(firsts))
        edges, picked, done = self._group_edges(blocks), list[pa.Table](), 0
        sample_sizes = (blocks.raw_size // blocks.samples).repeat(np.diff(firsts))
        sizes = offsets_of(sample_sizes)
        with closing(self._decoded(blocks, edges, guess)) as tables:
            for (start, stop), table in zip(pairwise(edges), tables, strict=True):
                end = firsts[stop]
                picked.append(_rows_of(table, rows[firsts[start] : end] - block_rows[start]))
                is_last = stop == len(blocks) or self._schema_changes(blocks, stop)
                if is_last or sizes[end] - sizes[done] >= _GROUP_BYTES:
                    table = self._reader.with_joined(pa.concat_tables(picked), ascending[done:end])
                    yield order[done:end], table
                    picked, done = [], end

    def _group_edges(self, blocks: Spans) -> list[int]:
        """Where the blocks are cut into groups, each of one schema."""
        is_cut = np.diff(blocks.raw_size.cumsum() // _GROUP_BYTES) > 0
        for place in np.flatnonzero(np.diff(blocks.shard)).tolist():
            is_cut[place] |= self._schema_changes(blocks, place + 1)
        return [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(blocks)]

    def _schema_changes(self, blocks: Spans, number: int) -> bool:
        """Whether a block has another schema than the one before it."""
        before, after = (self._lead.manifest.shards[blocks.shard[n]] for n in (number - 1, number))
        return bool(before.schema != after.schema)

    def _decoded(
        self, blocks: Spans, edges: list[int], guess: bytes | None
    ) -> Generator[pa.Table, None, None]:
        """The blocks of each group, as one table. `guess` may be the bytes of an only block."""
        lead, sizes = self._lead, blocks.raw_size.tolist()
        keys = list(zip(repeat(lead.store), blocks.shard.tolist(), blocks.offset.tolist()))
        found = list(map(self._kept.get, keys))
        missing = [number for number, block in enumerate(found) if block is None]
        self.decoded += sum(map(sizes.__getitem__, missing))
        # More blocks would soon push each other out, and they decode faster together.
        has_room = sum(sizes) <= self._most_kept
        if len(missing) == 1:  # It is not worth a thread.
            fetched = (lead.fetch(blocks, number, guess) for number in missing)
        else:
            fetched = lead.fetch_each(blocks, missing)

        def table_of(number: int) -> pa.Table:
            if (table := found[number]) is None:
                table = lead.decode(blocks, number, next(fetched))
                if has_room:
                    self._kept.put(keys[number], table, sizes[number])
            return table

        with closing(fetched):
            for group in map(range, edges, edges[1:]):
                if has_room or any(found[number] is not None for number in group):
                    yield pa.concat_tables(map(table_of, group))
                else:
                    yield lead.decode_together(blocks, group, list(islice(fetched, len(group))))


def _rows_of(table: pa.Table, rows: Ints) -> pa.Table:
    """Like `table.take`, which first copies all the blocks into one."""
    blocks = table.to_batches()
    if not 1 < len(blocks) >= len(rows) / _FEW_IN_A_BLOCK:
        return table.take(arrays.from_numpy(rows))
    firsts = offsets_of(np.array(list(map(len, blocks))))
    numbers = firsts.searchsorted(rows, side="right") - 1
    places = zip(numbers.tolist(), (rows - firsts[numbers]).tolist(), strict=True)
    picked = [blocks[number].slice(row, 1) for number, row in places]
    return pa.Table.from_batches([pa.concat_batches(picked)])
