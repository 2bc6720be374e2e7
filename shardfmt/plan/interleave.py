"""`Interleave`: the order in which an epoch's list takes its rows from the sources."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardfmt.format.arrays import Flags, Ints, divided, offsets_of
from shardfmt.plan.ranges import Ranges

STRETCH = 16


class Interleave:
    """A list with a quota of rows from each source, in which any row is found by arithmetic."""

    def __init__(self, quotas: Sequence[int]) -> None:
        self.quotas, self.rows = list(quotas), sum(quotas)
        self.bases = offsets_of(np.array(quotas))
        """Where each source starts if the quotas are put end to end."""

    def numbers(self, positions: Ints) -> Ints:
        """The row at each position, counted through the quotas end to end."""
        if len(self.quotas) == 1:
            return positions
        stretches, which = np.unique(positions // STRETCH, return_inverse=True)
        numbers: Ints = self._stretches(stretches)[which, positions % STRETCH]
        return numbers

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The source of each position, and which of that source's rows it is."""
        if len(self.quotas) == 1:
            return np.zeros_like(positions), positions
        numbers = self.numbers(positions)
        sources = self.bases.searchsorted(numbers, side="right") - 1
        return sources, numbers - self.bases[sources]

    def positions_of(self, source: int, own: Ints) -> Ints:
        """The reverse of `find`."""
        return first_where(lambda at: self._before(source, at + 1) > own, len(own), self.rows)

    def taken(self, source: int, positions: Ranges) -> Ranges:
        """A source's rows among those at some positions."""
        starts, stops = (self._before(source, each) for each in (positions.starts, positions.stops))
        return Ranges.of(starts, stops)

    def _before(self, source: int, positions: Ints) -> Ints:
        """How many of one source's rows come before each position."""
        if len(self.quotas) == 1:
            return positions
        stretches, places = divided(positions, STRETCH)
        numbers = self._stretches(stretches) - self.bases[source]
        ours = (numbers >= 0) & (numbers < self.quotas[source])
        counts = list(self.counts_before(stretches * STRETCH))[source]
        before: Ints = counts + (ours & (np.arange(STRETCH) < places[:, None])).sum(axis=1)
        return before

    def counts_before(self, positions: Ints) -> Iterator[Ints]:
        """For each source, how many of its rows come before each position, but for scrambling.

        The first source's rows are spread evenly over the list, the second's over the places that
        are left, and so on. So the shares hold over any stretch, and so in every lane.
        """
        left = self.rows
        for quota in self.quotas:
            counts = scaled(positions, quota, left)
            yield counts
            positions, left = positions - counts, left - quota

    def _stretches(self, stretches: Ints) -> Ints:
        """The numbers in some stretches of the list; -1 past its end.

        Within each, the sources take their turns in a scrambled order. A regular one could be in
        step with the ranks, and give one rank nothing but one source.
        """
        edges = stretches[:, None] * STRETCH + np.arange(STRETCH + 1)
        places = edges[:, :-1]
        # For each place, the number of the first row that its source has in that stretch.
        firsts = np.full(places.shape, -1)
        for base, counts in zip(self.bases, self.counts_before(edges), strict=False):
            np.copyto(firsts, base + counts[:, :1], where=counts[:, 1:] > counts[:, :-1])
        firsts[places >= self.rows] = -1
        keys = np.where(places < self.rows, scrambled(places), 2**63 - 1)
        firsts = np.take_along_axis(firsts, keys.argsort(axis=1, kind="stable"), axis=1)
        earlier = np.tril(firsts[:, :, None] == firsts[:, None, :], -1).sum(axis=2)
        return np.where(firsts < 0, -1, firsts + earlier)


def first_where(holds: Callable[[Ints], Flags], count: int, stop: int) -> Ints:
    """For each of `count` tests, the least number below `stop` from which on it holds."""
    low, high = np.zeros(count, np.int64), np.full(count, stop - 1)
    while (low < high).any():
        middle = (low + high) // 2
        is_so = holds(middle)
        low, high = (
            np.where(is_so, low, np.minimum(middle + 1, high)),
            np.where(is_so, middle, high),
        )
    return low


def scrambled(values: Ints) -> Ints:
    """A fixed hash of each value: SplitMix64's mixing, without its lowest two bits."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(2)).astype(np.int64)


def scaled(values: Ints, times: int, over: int, plus: Ints | int = 0) -> Ints:
    """`(values * times + plus) // over`, even beyond 64 bits. `plus` is less than `over`."""
    if times in (0, over):
        return values * bool(times)
    guess = (values * (times / over)).astype(np.int64)
    # Both products may wrap around, but their difference is small, and so comes out right.
    exact: Ints = guess + (values * times - guess * over + plus) // over
    return exact
