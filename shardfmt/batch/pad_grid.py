"""Laying out the rows of several padded batches at once, since one is too small to repay NumPy."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardfmt.batch.columns import holding
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of


class PadGrid:
    """The cells of some batches, end to end. A row is `lengths` real cells and then padding."""

    def __init__(self, lengths: Ints, sizes: Ints, widths: Ints) -> None:
        self._shapes = list(zip(sizes.tolist(), widths.tolist(), strict=True))
        self._bounds = offsets_of(sizes * widths).tolist()
        self._lengths, row_widths = lengths, widths.repeat(sizes)
        self.row_starts = offsets_of(row_widths)[:-1]
        runs = np.stack([lengths, row_widths - lengths], axis=1).ravel()
        self.real: Flags = np.tile([True, False], len(lengths)).repeat(runs)

    def spread(self, values: Array, fill: int, *others: int) -> Array:
        """`values` in the real cells and `fill` elsewhere, in a type that holds `others` too."""
        cells = np.full(len(self.real), fill, holding(values.dtype, fill, *others))
        cells[self.real] = values
        return cells

    def positions(self) -> Array:
        counted = np.arange(self._lengths.sum()) - offsets_of(self._lengths)[:-1].repeat(
            self._lengths
        )
        return self.spread(counted.astype(np.min_scalar_type(self._lengths.max())), 0)

    def by_batch(self, cells: Array) -> Iterator[Array]:
        places = zip(pairwise(self._bounds), self._shapes, strict=True)
        return (cells[start:stop].reshape(shape) for (start, stop), shape in places)
