"""Deciding which tokens get a label, and where a sample's sequences start, for every layout.

`columns.py` finds the columns in which a record states these, and all of them hold:

- stored `labels` replace the tokens as labels;
- a token gets no label where any mask is 0, `attention_mask` included;
- a record that was packed elsewhere holds several sequences. Its lengths, offsets, numbers or
  positions show where each starts. Built positions restart there, and that token gets no label;
- stored positions are kept.
"""

from collections.abc import Mapping

import numpy as np

from shardfmt.batch import kernel
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of
from shardfmt.format.label_columns import (
    IGNORE,
    PADDING,
    POSITIONS,
    SEQUENCE_LENGTHS,
    SEQUENCE_NUMBERS,
)
from shardfmt.format.trained import trained_flags

STARTS = "__starts__"
"""A batch's key for where sequences start. It is there if stored positions might not show it."""


class BoundsError(ValueError):
    """The lengths or offsets that a sample states do not fit its tokens."""

    def __init__(self, sample: int, column: str, values: Array, tokens: int) -> None:
        super().__init__(f"its {column!r} are {values[:8].tolist()}, but it has {tokens:,} tokens")
        self.sample, self.column = sample, column


class Statements:
    """What some samples state about their tokens.

    Args:
        indices: Each sample's position in its dataset.
        lengths: Each sample's tokens.
        per_token: The stated masks, `PADDING`, `POSITIONS` and `SEQUENCE_NUMBERS`, each with all
            the samples' values end to end.
        lists: For lengths or offsets of sequences: how many each sample has, and all of them.
        attends_to_padding: Whether the batches lack an `attention_mask`, so that only a bound can
            keep a sample from attending to stored padding before it.
    """

    def __init__(
        self,
        indices: Ints,
        lengths: Ints,
        per_token: Mapping[str, Array],
        lists: Mapping[str, tuple[Ints, Array]],
        attends_to_padding: bool,
    ) -> None:
        self.indices, self.offsets, self.per_token = indices, offsets_of(lengths), per_token
        self.inner_starts = self._find_starts(lists, attends_to_padding)
        """The tokens that start a sequence in the middle of a sample, in order."""

    def trained(self) -> Flags | None:
        """Which tokens may have a label; None if all may."""
        masks = {k: v for k, v in self.per_token.items() if k not in (POSITIONS, SEQUENCE_NUMBERS)}
        if not len(self.inner_starts) and all(mask.all() for mask in masks.values()):
            return None
        trained = trained_flags(masks, int(self.offsets[-1]))
        trained[self.inner_starts] = False
        return trained

    def prompts(self, trained: Flags) -> Flags:
        """The tokens that have no label, but for padding and the first of each sequence."""
        prompts = ~trained
        prompts[self.inner_starts] = False
        padding = self.per_token.get(PADDING)
        return prompts if padding is None else prompts & (padding != 0)

    def lost_labels(self, labels: Array, tokens: Array) -> str | None:
        """A warning if stored padding takes away labels that are a text of their own."""
        if (padding := self.per_token.get(PADDING)) is None or padding.all():
            return None
        lost = np.flatnonzero((padding == 0) & (labels != IGNORE) & (labels != tokens))
        if len(np.unique(labels[lost])) < 2:  # One value is the labels' own padding.
            return None
        return (
            f"sample {self.index_of(lost[0])} has 'labels' where its 'attention_mask' is 0, which "
            "become -100. If they are a target of their own, store the samples without padding."
        )

    def starts(self, pieces: Ints) -> Flags:
        """Which tokens start a sequence, given the offsets of the pieces that rows are made of."""
        starts = np.zeros(self.offsets[-1] + 1, bool)
        starts[pieces] = starts[self.inner_starts] = True
        return starts[:-1]

    def positions(self, pieces: Ints, restarts_pieces: bool) -> Array | None:
        """Each token's position; None if they simply count up from 0 in each piece.

        With `restarts_pieces`, what is cut off a stored sequence is numbered as if it began there.
        """
        stored = self.per_token.get(POSITIONS)
        if stored is None and not len(self.inner_starts):
            return None
        edges = np.union1d(pieces, self.inner_starts)
        firsts, lengths = edges[:-1], np.diff(edges)
        if stored is None:
            counting = np.arange(lengths.max(), dtype=np.min_scalar_type(lengths.max()))
            return kernel.joined(counting, np.zeros_like(lengths), lengths)
        if not restarts_pieces:
            return stored
        sequences = np.union1d(self.offsets, self.inner_starts)
        began = sequences[sequences.searchsorted(firsts, side="right") - 1]
        shifts = np.maximum(stored[firsts], stored[began]) - stored[began]
        shifted = shifts.repeat(lengths)
        return np.where(stored >= shifted, stored - shifted, stored)  # Padding may hold anything.

    def first_misleading(self, positions: Array, pieces: Ints) -> int | None:
        """The first sample in which a model would take the wrong bounds from `positions`.

        Models take a sequence to go on for exactly as long as its positions count up by one.
        """
        wrong = ~self.starts(pieces)
        wrong[1:] ^= (positions[1:] > positions[:-1]) & (positions[1:] - positions[:-1] == 1)
        # In a row, any piece may follow any other.
        edges = np.unique(pieces)
        following = positions[edges[1:] - 1].astype(np.int64) + 1
        wrong[edges[:-1]] = np.isin(positions[edges[:-1]], following)
        return self._first_real(wrong)

    def first_unusual_position(self) -> int | None:
        """The first sample whose stored positions are not just 0, 1, 2 and so on."""
        if (positions := self.per_token.get(POSITIONS)) is None:
            return None
        unusual = np.append(False, positions[1:] - positions[:-1] != 1)[: len(positions)]
        firsts = np.unique(self.offsets)[:-1]
        unusual[firsts] = positions[firsts] != 0
        return self._first_real(unusual)

    def index_of(self, token: int) -> int:
        """The position in the dataset of a token's sample."""
        return int(self.indices[self.offsets.searchsorted(token, side="right") - 1])

    def _first_real(self, tokens: Flags) -> int | None:
        if (padding := self.per_token.get(PADDING)) is not None:
            tokens = tokens & (padding != 0)
        return self.index_of(int(tokens.argmax())) if tokens.any() else None

    def _find_starts(
        self, lists: Mapping[str, tuple[Ints, Array]], attends_to_padding: bool
    ) -> Ints:
        found = [np.zeros(0, np.int64)]
        for name in (PADDING, SEQUENCE_NUMBERS):  # Some packers number the sequences in the mask.
            if (numbers := self.per_token.get(name)) is not None:
                found.append(1 + np.flatnonzero(numbers[1:] != numbers[:-1]))
        if (positions := self.per_token.get(POSITIONS)) is not None:
            # A position that is repeated or skipped, as round an image, starts nothing.
            restarts = (positions[1:] < positions[:-1]) | (positions[1:] == 0)
            found.append(1 + np.flatnonzero(restarts))
        found += [self._stated_ends(name, *stated) for name, stated in lists.items()]
        starts = np.unique(np.concatenate(found))
        starts = starts[self.offsets[self.offsets.searchsorted(starts)] != starts]
        if (padding := self.per_token.get(PADDING)) is not None:
            starts = starts[padding[starts] != 0]
            if not attends_to_padding:
                starts = starts[padding[starts - 1] != 0]
        return np.asarray(starts)

    def _stated_ends(self, name: str, counts: Ints, values: Array) -> Ints:
        """Where the sequences end that a list of lengths or of offsets describes."""
        firsts, sample = offsets_of(counts), np.arange(len(counts)).repeat(counts)
        within = values.astype(np.int64)
        if name == SEQUENCE_LENGTHS:
            totals = offsets_of(values)
            within = totals[1:] - totals[firsts[sample]]
        ends: Ints = self.offsets[sample] + within
        limits = self.offsets[sample + 1]
        is_wrong = (within < 0) | (ends > limits) | (np.diff(ends, prepend=0) < 0)
        # Only padding may follow a sample's last sequence.
        lasts = firsts[1:][counts > 0] - 1
        for last in lasts[ends[lasts] < limits[lasts]].tolist():
            padding = self.per_token.get(PADDING)
            is_wrong[last] |= padding is None or padding[ends[last] : limits[last]].any()
        if is_wrong.any():
            at = int(sample[is_wrong.argmax()])
            tokens = int(self.offsets[at + 1] - self.offsets[at])
            raise BoundsError(
                int(self.indices[at]), name, values[firsts[at] : firsts[at + 1]], tokens
            )
        return ends
