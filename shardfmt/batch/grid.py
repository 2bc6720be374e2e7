"""Where each piece and each row's padding lie in some batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardfmt.batch import kernel
from shardfmt.batch.kernel import Origin
from shardfmt.batch.rows import HELD, LENGTH, ByHeld, Rows, spans
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of, ranges

Widths = Callable[[Ints, Ints], Ints]
"""Gives each batch's width, from the tokens in each row and the rows in each batch."""


class Grid:
    """The rows of some batches as the kernel's segments: each row's pieces, and then its padding.

    It is worked out once for many batches, and serves all their keys. A filler row is all padding.
    """

    def __init__(
        self, rows: Rows, sizes: list[int], filler: Flags, widths: Widths, narrow: bool
    ) -> None:
        self.held, self.sizes, self.filler, self.narrow = rows.held, sizes, filler, narrow
        self._rows, self.counts = rows, rows.count

        # Each row takes one line more than it has pieces, which becomes its padding.
        lines = rows.count + 1
        self._segments = rows.pieces.take(ranges(rows.first, lines), axis=0, mode="clip")
        self._pads = lines.cumsum() - 1
        origins, lengths = self._segments[:, HELD], self._segments[:, LENGTH]
        if filler.any():
            lengths[filler.repeat(lines)] = 0
        lengths[self._pads] = 0
        used, batch_sizes = np.add.reduceat(lengths, self._pads - rows.count), np.array(sizes)
        batch_widths = widths(used, batch_sizes)
        lengths[self._pads] = batch_widths.repeat(batch_sizes) - used
        # The second half of the origins that `tensors` passes on has the padding of each `held`.
        origins[self._pads] = origins[self._pads - 1] + len(self.held)

        self._shapes = list(zip(sizes, batch_widths.tolist(), strict=True))
        self._gathered: kernel.Gathered = {}
        self._widest = int(batch_widths.max())

    @cached_property
    def pieces(self) -> Ints:
        """The pieces of all the rows, row after row."""
        return self._rows.in_order()

    def tensors(
        self,
        of_pieces: Sequence[Origin],
        padding: Origin | list[int],
        dtype: np.dtype[Any] | None = None,
        first: int | None = None,
        room_for: Sequence[int] = (),
    ) -> Iterator[Array]:
        """One key of each batch.

        Args:
            of_pieces: For each of `held`, where its pieces come from.
            padding: The same for the padding, or one origin for all.
            dtype: None for integers, which are int64 unless the grid is narrow.
            first: Replaces the first value of each piece, and of the padding.
            room_for: Numbers that the caller will put in, which a narrow type must hold.
        """
        paddings = padding if isinstance(padding, list) else [padding] * len(of_pieces)
        origins = (*of_pieces, *paddings)
        if dtype is None:
            dtype = np.dtype(np.int64)
            if self.narrow:
                dtype = kernel.narrowest(origins, self._widest, first or 0, *room_for)
        return kernel.tensors(origins, self._segments, self._shapes, dtype, first, self._gathered)

    def index_of_rows(self) -> Iterator[Ints]:
        """The sample of each row, which must be one piece; -1 for filler."""
        indices = np.where(self.filler, -1, ByHeld(self.held, self.pieces).indices())
        return (indices[span] for span in spans(self.sizes))

    def index_of_tokens(self) -> Iterator[Ints]:
        """Each token's sample; -1 on padding."""
        indices = ByHeld(self.held, self.pieces).indices()
        indices = np.insert(indices, self.counts.cumsum(), -1)
        ends = self._pads[offsets_of(np.array(self.sizes))[1:] - 1] + 1
        for span, shape in zip(spans(np.diff(ends, prepend=0).tolist()), self._shapes, strict=True):
            yield indices[span].repeat(self._segments[span, LENGTH]).reshape(shape)
