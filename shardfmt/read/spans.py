"""Runs and blocks as columns of numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from shardfmt.format.arrays import Array, Flags, Ints, ranges
from shardfmt.format.block_table import TOKENS
from shardfmt.format.shard import MAX_SAMPLE_SIZE


@dataclass(frozen=True)
class Spans:
    """Runs or blocks: ranges of shards that can be fetched, checked and decoded alone."""

    shard: Ints
    offset: Ints
    size: Ints
    raw_size: Ints
    checksum: Array
    first_sample: Ints
    samples: Ints
    run: Ints
    """The run that each is, or lies in. It is -1 for a block of a shard of format 1 or 2."""
    ends_in_ids: Flags
    """Whether each is a block of format 3, whose last bytes are its ids."""
    ids_checksum: Array
    counts: Mapping[str, Array]
    """The table's columns that count the items of lists."""

    @classmethod
    def of(cls, table: Mapping[str, Array], shard: Ints, first_sample: Ints, run: Ints) -> "Spans":
        """From a run or block table with a column of offsets. Raises `ValueError`."""
        if table["raw_size"].max(initial=0) >= 4 * MAX_SAMPLE_SIZE - 1:
            raise ValueError("it claims a block of 4 GiB or more")
        offset = table["offset"].astype(np.int64)
        if table["size"].max(initial=0) > 5 * MAX_SAMPLE_SIZE or offset.min(initial=0) < 0:
            raise ValueError("it claims a block that lies outside its shard")
        return cls(
            shard=shard,
            offset=offset,
            size=table["size"].astype(np.int64),
            raw_size=table["raw_size"].astype(np.int64),
            checksum=table["checksum"].astype(np.uint64, copy=False),
            first_sample=first_sample,
            samples=table["samples"].astype(np.int64),
            run=run,
            ends_in_ids=np.full(len(shard), "ids_checksum" in table),
            ids_checksum=table.get("ids_checksum", np.zeros(len(shard), np.uint64)),
            counts={name: each for name, each in table.items() if name.startswith(TOKENS)},
        )

    @classmethod
    def joined(cls, parts: Sequence["Spans"]) -> "Spans":
        """The spans of at least one part, one part after another."""
        if len(parts) == 1:
            return parts[0]
        columns = {name: np.concatenate([getattr(p, name) for p in parts]) for name in _COLUMNS}
        counted = dict.fromkeys(name for part in parts for name in part.counts)
        counts = {name: np.concatenate([part._count(name) for part in parts]) for name in counted}
        return cls(**columns, counts=counts)

    def __len__(self) -> int:
        return len(self.size)

    def take(self, numbers: Ints) -> "Spans":
        columns = {name: getattr(self, name)[numbers] for name in _COLUMNS}
        return Spans(**columns, counts={name: each[numbers] for name, each in self.counts.items()})

    def indices(self, numbers: Ints) -> Ints:
        """The positions in the dataset of these spans' samples."""
        return ranges(self.first_sample[numbers], self.samples[numbers])

    def tokens(self, column: str) -> Ints:
        """The items that each has in a column of lists. Blocks of formats 1 and 2 do not say."""
        return self._count(TOKENS + column)

    def _count(self, name: str) -> Ints:
        counts = self.counts.get(name)
        return np.zeros(len(self), np.int64) if counts is None else counts.astype(np.int64)


_COLUMNS = [field.name for field in fields(Spans) if field.name != "counts"]
