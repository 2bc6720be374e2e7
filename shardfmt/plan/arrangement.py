"""Which pieces of a window's samples make which row."""

from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of, ranges
from shardfmt.plan.layouts import Overlong


@dataclass(frozen=True)
class Pieces:
    """Samples cut to fit rows. End to end, the pieces are all the tokens in stored order."""

    sample: Ints
    length: Ints
    kept: Ints
    """The pieces that are not dropped."""


@dataclass(frozen=True)
class Arrangement:
    """Row `r` is made of the pieces `order[first[r] : first[r] + count[r]]`."""

    pieces: Pieces
    order: Ints
    first: Ints
    count: Ints

    def part(self, rows: Ints) -> tuple[Ints, "Arrangement"]:
        """The samples in some rows, and those rows in a window of only these samples."""
        count, owners = self.count[rows], self.pieces.sample
        used = self.order[ranges(self.first[rows], count)]
        samples = np.unique(owners[used])
        starts = owners.searchsorted(samples)
        counts = owners.searchsorted(samples, side="right") - starts
        kept = ranges(starts, counts)
        order = kept.searchsorted(used)
        pieces = Pieces(np.arange(len(samples)).repeat(counts), self.pieces.length[kept], order)
        return samples, Arrangement(pieces, order, offsets_of(count)[:-1], count)


def cut(lengths: Ints, limit: int | None, overlong: Overlong, keeps_empty: bool) -> Pieces:
    """Samples as pieces of at most `limit` tokens, as the `overlong` policy says."""
    sample = np.arange(len(lengths))
    keep = np.ones(len(lengths), bool) if keeps_empty else lengths > 0
    over = np.flatnonzero(lengths > limit) if limit else sample[:0]
    if overlong == "drop":
        keep[over] = False
    elif limit and len(over):
        # Whole rows are cut off the front. What is left of a truncated sample is dropped.
        wholes = (lengths[over] - 1) // limit if overlong == "split" else np.ones_like(over)
        lengths = lengths.copy()
        lengths[over] -= wholes * limit
        keep[over] = overlong == "split"
        before = over.repeat(wholes)
        sample, lengths = np.insert(sample, before, before), np.insert(lengths, before, limit)
        keep = np.insert(keep, before, True)
    return Pieces(sample, lengths, np.flatnonzero(keep))
