"""Which pieces of a window's samples make which row."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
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
    """The rows of one window, as pieces of its samples.

    Row `r` is made of the pieces `order[first[r] : first[r] + count[r]]`.
    """

    pieces: Pieces
    order: Ints
    first: Ints
    count: Ints

    def samples_in(self, rows: Ints) -> Ints:
        """The sample of each piece of these rows."""
        return self.pieces.sample[self.order[ranges(self.first[rows], self.count[rows])]]

    def part(self, rows: Ints, samples: Ints) -> "Arrangement":
        """Some rows, in a window of only `samples`. Those ascend, and hold all that the rows do."""
        count, owners = self.count[rows], self.pieces.sample
        used = self.order[ranges(self.first[rows], count)]
        starts = owners.searchsorted(samples)
        counts = owners.searchsorted(samples, side="right") - starts
        kept = ranges(starts, counts)
        order = kept.searchsorted(used)
        pieces = Pieces(np.arange(len(samples)).repeat(counts), self.pieces.length[kept], order)
        return Arrangement(pieces, order, offsets_of(count)[:-1], count)

    def with_rows(self, rows: int) -> "Arrangement":
        """The same tokens in this many rows, by halving the shortest rows."""
        arranged = self
        for _ in range(rows - len(self.count)):
            arranged = arranged._with_a_row_halved()
        return arranged

    def _with_a_row_halved(self) -> "Arrangement":
        sample, length = self.pieces.sample, self.pieces.length
        offsets = offsets_of(length[self.order])
        used = offsets[self.first + self.count] - offsets[self.first]
        row = int(np.where(used > 1, used, used.max() + 1).argmin())
        middle = offsets[self.first[row]] + used[row] // 2
        order, first, count = self.order, self.first, self.count.copy()
        place = int(offsets.searchsorted(middle, side="right")) - 1
        if head := middle - offsets[place]:  # The piece there becomes two.
            piece = order[place]
            sample, length = np.insert(sample, piece, sample[piece]), np.insert(length, piece, head)
            length[piece + 1] -= head
            order = np.insert(order + (order > piece), place + 1, piece + 1)
            first, place = first + (first > place), place + 1
            count[row] += 1
        rest = first[row] + count[row] - place
        count[row] -= rest
        pieces = Pieces(sample, length, order)
        return Arrangement(pieces, order, np.append(first, place), np.append(count, rest))


@dataclass(frozen=True)
class Parts:
    """Stretches of a window's samples, in stored order and without overlap."""

    sample: Ints
    start: Ints
    length: Ints

    @classmethod
    def whole(cls, lengths: Ints) -> "Parts":
        return cls(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    def take(self, chosen: Array) -> "Parts":
        return Parts(self.sample[chosen], self.start[chosen], self.length[chosen])

    def without(self, pieces: Pieces, delivered: Ints) -> "Parts":
        """What is left when some of the pieces into which these parts were cut are delivered.

        A part that gave nothing is left whole. Of any other, what was truncated is gone too.
        """
        part, has_given = pieces.sample, np.zeros(len(self.sample), bool)
        has_given[part[delivered]] = True
        is_left = np.zeros(len(part), bool)
        is_left[pieces.kept] = has_given[part[pieces.kept]]
        is_left[delivered] = False
        # Neighbouring pieces that are left become one part again.
        goes_on = is_left & np.append(is_left[1:] & (part[1:] == part[:-1]), False)
        firsts = np.flatnonzero(is_left & ~np.roll(goes_on, 1))
        offsets, owners = offsets_of(pieces.length), part[firsts]
        start = self.start[owners] + offsets[firsts] - offsets_of(self.length)[owners]
        length = offsets[np.flatnonzero(is_left & ~goes_on) + 1] - offsets[firsts]
        return self.take(~has_given) + Parts(self.sample[owners], start, length)

    def __add__(self, other: "Parts") -> "Parts":
        both = Parts(*map(np.append, vars(self).values(), vars(other).values()))
        return both.take(np.lexsort((both.start, both.sample))) if len(other.sample) else self


def among(lengths: Ints, chosen: Ints, arrange: Callable[[Ints], Arrangement]) -> Arrangement:
    """Arrange only the `chosen` samples of a window. Each other is a piece that no row has."""
    inner = arrange(lengths[chosen])
    counts, is_chosen = np.ones(len(lengths), np.int64), np.zeros(len(lengths), bool)
    counts[chosen], is_chosen[chosen] = np.bincount(inner.pieces.sample, None, len(chosen)), True
    sample = np.arange(len(lengths)).repeat(counts)
    places, length = np.flatnonzero(is_chosen[sample]), lengths[sample]
    length[places] = inner.pieces.length
    pieces = Pieces(sample, length, places[inner.pieces.kept])
    return replace(inner, pieces=pieces, order=places[inner.order])


def within(lengths: Ints, parts: Parts, arrange: Callable[[Ints], Arrangement]) -> Arrangement:
    """Arrange only some parts of a window's samples, as if those were the samples.

    What lies between the parts becomes pieces that no row has.
    """
    inner = arrange(parts.length)
    is_left_out = np.ones(len(lengths), bool)
    is_left_out[parts.sample] = False
    is_first = np.diff(parts.sample, prepend=-1) != 0
    is_last, ends = np.roll(is_first, -1), parts.start + parts.length
    before = parts.start - np.where(is_first, 0, np.roll(ends, 1))
    after = np.where(is_last, lengths[parts.sample] - ends, 0)

    # A piece's place counts all that precede it: whole samples, gaps and the pieces of parts.
    own = np.bincount(inner.pieces.sample, minlength=len(parts.sample))
    has_before, has_after = before > 0, after > 0
    of_parts = offsets_of(own + has_before + has_after)
    firsts = of_parts[:-1] + offsets_of(is_left_out)[parts.sample] + has_before
    places = ranges(firsts, own)
    counts = is_left_out + np.bincount(parts.sample, np.diff(of_parts), len(lengths)).astype(int)
    sample = np.arange(len(lengths)).repeat(counts)
    length = lengths[sample]
    length[places] = inner.pieces.length
    length[firsts[has_before] - 1] = before[has_before]
    length[(firsts + own)[has_after]] = after[has_after]
    pieces = Pieces(sample, length, places[inner.pieces.kept])
    return replace(inner, pieces=pieces, order=places[inner.order])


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
