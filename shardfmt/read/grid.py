"""Laying out the pieces of several batches in rows of one width.

This is the hot path. Where everything goes is worked out for all the batches at once. Then each
array of each batch is written in one pass, while it is in the CPU's cache.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.read.packed_rows import PackedRows

# From this mean length on, a slice for each piece costs less than another pass over the tokens.
_LONG = 512


class Grid:
    """Rows as segments: their pieces, and the padding of each row that has any."""

    def __init__(self, rows: PackedRows, sizes: list[int], width: int) -> None:
        self._width, self._rows, self._pieces = width, rows, rows.pieces()
        self._is_long = len(self._pieces) * _LONG <= len(rows) * width
        if self._is_long:
            self._values, sources = rows.values, rows.offsets[self._pieces]
            lengths = rows.offsets[self._pieces + 1] - sources
            ends = offsets_of(lengths)
        else:
            self._values, lengths = rows.gather(self._pieces)
            ends = offsets_of(lengths)
            sources = ends[:-1]

        row_ends = rows.count.cumsum()
        row_padding = width - (ends[row_ends] - ends[row_ends - rows.count])
        short = row_padding.nonzero()[0]
        self._is_piece = np.ones(len(lengths) + len(short), bool)
        pads = row_ends[short] + np.arange(len(short))
        self._is_piece[pads] = False
        self._lengths = self._by_segment(lengths, row_padding[short])
        self._starts = offsets_of(self._lengths)
        self._batch_starts = offsets_of(np.array(sizes)) * width
        self._bounds = self._starts.searchsorted(self._batch_starts)

        # Segments that lie side by side in memory are copied together. Padding lies before 0.
        sources = self._by_segment(sources, np.full(len(short), -2 * width))
        is_first = np.ones(len(sources) + 1, bool)
        is_first[1:-1] = sources[1:] != (sources + self._lengths)[:-1]
        is_first[self._bounds] = True
        firsts = is_first.nonzero()[0]
        self._copy_starts = sources[firsts[:-1]]
        self._copy_stops = self._copy_starts + np.diff(self._starts[firsts])
        self._copy_bounds = firsts.searchsorted(self._bounds)

    def spread(self, name: str, fill: int, dtype: np.dtype[Any]) -> Iterator[Array]:
        """For each batch, a column in rows, padded with `fill`."""
        values = self._values[name]
        data, blank = _bytes(values), _bytes(np.full(2 * self._width, fill, values.dtype))
        starts = (self._copy_starts * values.itemsize).tolist()
        stops = (self._copy_stops * values.itemsize).tolist()
        parts = [data[a:b] if a >= 0 else blank[a:b] for a, b in zip(starts, stops, strict=True)]
        for rows in self._joined(parts, self._copy_bounds, values.dtype):
            yield rows.astype(dtype, copy=False)

    def positions(self, narrow: bool) -> Iterator[Array]:
        """For each batch, each token's place in its segment."""
        small = np.min_scalar_type(self._width - 1)
        dtype = small if narrow else np.dtype(np.int64)
        if self._is_long:
            ramp = _bytes(np.arange(self._width, dtype=dtype))
            parts = [ramp[:size] for size in (self._lengths * dtype.itemsize).tolist()]
            return self._joined(parts, self._bounds, dtype)
        starts = (self._starts[:-1] % self._width).astype(small).repeat(self._lengths)
        positions = starts.reshape(-1, self._width)
        np.subtract(np.arange(self._width, dtype=small), positions, out=positions)
        return (rows.astype(dtype) for rows in self._by_batch(positions))

    def indices(self) -> Iterator[Array]:
        """For each batch, each token's sample; -1 on padding."""
        indices = self._by_segment(self._rows.indices[self._pieces], -1)
        return self._by_batch(np.repeat(indices, self._lengths).reshape(-1, self._width))

    def unlabelled(self) -> Iterator[Ints]:
        """For each batch, where its padding is, and the first token of each piece."""
        places = arrays.ranges(self._starts[:-1], np.where(self._is_piece, 1, self._lengths))
        bounds = places.searchsorted(self._batch_starts)
        places -= np.repeat(self._batch_starts[:-1], np.diff(bounds))
        yield from (places[start:stop] for start, stop in pairwise(bounds.tolist()))

    def _by_segment(self, of_pieces: Ints, of_padding: Ints | int) -> Ints:
        values = np.empty(len(self._is_piece), np.int64)
        values[self._is_piece], values[~self._is_piece] = of_pieces, of_padding
        return values

    def _by_batch(self, rows: Array) -> Iterator[Array]:
        return (rows[a:b] for a, b in pairwise((self._batch_starts // self._width).tolist()))

    def _joined(
        self, parts: list[memoryview], bounds: Ints, dtype: np.dtype[Any]
    ) -> Iterator[Array]:
        # Joining bytes takes half the time of `np.concatenate`.
        join, size = bytearray().join, self._width * dtype.itemsize
        for start, stop in pairwise(bounds.tolist()):
            data = join(parts[start:stop])
            yield np.ndarray((len(data) // size, self._width), dtype, data)


def _bytes(values: Array) -> memoryview:
    return values.view(np.uint8).data
