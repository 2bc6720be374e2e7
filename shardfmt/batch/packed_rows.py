"""Rows that are made of pieces of samples."""

from dataclasses import dataclass

import numpy as np

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.gather import gather


@dataclass(frozen=True)
class PackedRows:
    """Row `r` is made of the pieces from `first[r]` up to `first[r] + count[r]`."""

    values: dict[str, Array]
    """Each column. It starts with `width` values of padding."""
    width: int
    pieces: Ints
    """A line for each piece: its start in `values`, its length, and its sample's position."""
    first: Ints
    count: Ints

    def __len__(self) -> int:
        return len(self.count)

    def in_order(self) -> Ints:
        """The starts, the lengths and the samples of all the rows' pieces."""
        return self.pieces.take(arrays.ranges(self.first, self.count), axis=0).T

    def take(self, rows: Ints) -> "PackedRows":
        return PackedRows(self.values, self.width, self.pieces, self.first[rows], self.count[rows])

    def compact(self) -> "PackedRows":
        return self.followed_by([])

    def followed_by(self, others: list["PackedRows"]) -> "PackedRows":
        parts = [self, *others]
        pieces = [part.in_order() for part in parts]
        values = {}
        for name, ours in self.values.items():
            taken = (gather(p.values[name], *at[:2]) for p, at in zip(parts, pieces, strict=True))
            values[name] = np.concatenate([ours[: self.width], *taken])
        _, lengths, indices = np.concatenate(pieces, axis=1)
        joined = np.stack([self.width + offsets_of(lengths)[:-1], lengths, indices], axis=1)
        count = np.concatenate([part.count for part in parts])
        return PackedRows(values, self.width, joined, offsets_of(count)[:-1], count)
