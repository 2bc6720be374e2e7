"""Where each piece and each row's padding lie in some batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardfmt.batch import kernel
from shardfmt.batch.kernel import Origin
from shardfmt.batch.rows import HELD, LENGTH, SAMPLE, ByHeld, Rows, spans
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of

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
        self.pieces, self.counts = rows.in_order(), rows.count
        lengths = self.pieces[:, LENGTH]
        if filler.any():
            lengths = np.where(filler.repeat(rows.count), 0, lengths)
        row_ends, batch_sizes = offsets_of(rows.count), np.array(sizes)
        used = np.diff(offsets_of(lengths)[row_ends])
        batch_widths = widths(used, batch_sizes)
        self._shapes = list(zip(sizes, batch_widths.tolist(), strict=True))
        self._gathered: kernel.Gathered = {}
        self._widest = int(batch_widths.max())

        # A row's padding starts as a copy of its last piece. Its origin is then moved to the second
        # half of those that `tensors` passes on, which has one for the padding of each `held`.
        copies = np.ones(len(lengths), np.int64)
        copies[row_ends[1:] - 1] = 2
        self._pads = row_ends[1:] + np.arange(len(rows))
        self._copies, self._segments = copies, self.pieces[:, :SAMPLE].repeat(copies, axis=0)
        if filler.any():
            self._segments[:, LENGTH] = lengths.repeat(copies)
        self._segments[self._pads, HELD] += len(self.held)
        self._segments[self._pads, LENGTH] = batch_widths.repeat(batch_sizes) - used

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
        indices = ByHeld(self.held, self.pieces).indices().repeat(self._copies)
        indices[self._pads] = -1
        ends = self._pads[offsets_of(np.array(self.sizes))[1:] - 1] + 1
        for span, shape in zip(spans(np.diff(ends, prepend=0).tolist()), self._shapes, strict=True):
            yield indices[span].repeat(self._segments[span, LENGTH]).reshape(shape)
