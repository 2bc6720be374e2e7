"""Laying out the pieces of several batches in rows of one width."""

from itertools import pairwise

import numpy as np

from shardfmt.batch.packed_rows import PackedRows
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.gather import gather


class Grid:
    """Rows as segments: the pieces of each row, and then its padding, which may be empty."""

    def __init__(self, rows: PackedRows) -> None:
        self._rows, self._width = rows, rows.width
        starts, lengths, self._indices = rows.in_order()
        row_ends = offsets_of(rows.count)
        self._pads = row_ends[1:] + np.arange(len(rows))
        self._pieces = np.arange(len(lengths)) + np.arange(len(rows)).repeat(rows.count)
        self._starts = self._by_segment(starts, 0)
        padding = rows.width - np.diff(offsets_of(lengths)[row_ends])
        self._lengths = self._by_segment(lengths, padding)

    def column(self, name: str) -> Array:
        return gather(self._rows.values[name], self._starts, self._lengths).reshape(-1, self._width)

    def positions(self) -> Array:
        """Each token's place in its segment."""
        ramp = np.arange(self._width, dtype=np.min_scalar_type(self._width - 1))
        return gather(ramp, np.zeros_like(self._starts), self._lengths).reshape(-1, self._width)

    def indices(self) -> Array:
        """Each token's sample; -1 on padding."""
        return self._by_segment(self._indices, -1).repeat(self._lengths).reshape(-1, self._width)

    def unlabelled(self, sizes: list[int]) -> list[Ints]:
        """For batches of these sizes, where padding is, and the first token of each piece."""
        counts = self._by_segment(1, self._lengths[self._pads])
        places = arrays.ranges(offsets_of(self._lengths)[:-1], counts)
        batch_starts = offsets_of(np.array(sizes)) * self._width
        bounds = places.searchsorted(batch_starts)
        places -= batch_starts[:-1].repeat(np.diff(bounds))
        return [places[start:stop] for start, stop in pairwise(bounds.tolist())]

    def _by_segment(self, of_pieces: Ints | int, of_padding: Ints | int) -> Ints:
        values = np.empty(len(self._pieces) + len(self._pads), np.int64)
        values[self._pieces], values[self._pads] = of_pieces, of_padding
        return values
