"""`Ranges`: a set of whole numbers, such as the rows that a run has delivered."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of, ranges

_BEYOND = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Ranges:
    """The numbers from each start up to its stop. The ranges ascend, and none is empty."""

    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, starts: Ints, stops: Ints) -> "Ranges":
        """From ranges that do not overlap, in any order. Those that touch are joined."""
        used = np.flatnonzero(stops > starts)
        used = used[starts[used].argsort(kind="stable")]
        starts, stops = starts[used], stops[used]
        is_edge = np.ones(len(used) + 1, bool)
        is_edge[1:-1] = starts[1:] != stops[:-1]
        return cls(starts[is_edge[:-1]], stops[is_edge[1:]])

    @classmethod
    def between(cls, start: int, stop: int) -> "Ranges":
        edges = np.array([start, stop] if stop > start else [], np.int64)
        return cls(edges[:1], edges[1:])

    @classmethod
    def of_numbers(cls, numbers: Ints) -> "Ranges":
        return cls.of(numbers, numbers + 1)

    @property
    def count(self) -> int:
        return int(self._offsets[-1])

    def numbers(self) -> Ints:
        return ranges(self.starts, self.stops - self.starts)

    def at(self, places: Ints) -> Ints:
        """The numbers at these places in the set, which count from 0."""
        which = self._offsets.searchsorted(places, side="right") - 1
        return self.starts[which] + places - self._offsets[which]

    def pick(self, places: "Ranges") -> "Ranges":
        """`at` for ranges of places."""
        parts = Ranges(self._offsets[:-1], self._offsets[1:]) & places
        starts = self.at(parts.starts)
        return Ranges(starts, starts + parts.stops - parts.starts)

    def below(self, numbers: Ints) -> Ints:
        """How many of the set's numbers are less than each of these."""
        which = self.stops.searchsorted(numbers, side="right")
        begun = numbers - np.append(self.starts, _BEYOND)[which]
        below: Ints = self._offsets[which] + np.maximum(begun, 0)
        return below

    def inside(self, start: int, stop: int) -> "Ranges":
        """The numbers from `start` up to `stop`, counted from `start`."""
        return (Ranges.between(start, stop) & self).shifted(-start)

    def shifted(self, amount: int) -> "Ranges":
        return Ranges(self.starts + amount, self.stops + amount)

    def __add__(self, other: "Ranges") -> "Ranges":
        """The union of sets that have nothing in common."""
        return Ranges.of(np.append(self.starts, other.starts), np.append(self.stops, other.stops))

    def __and__(self, other: "Ranges") -> "Ranges":
        """The common numbers. Ranges that touch stay apart."""
        firsts = other.stops.searchsorted(self.starts, side="right")
        counts = other.starts.searchsorted(self.stops) - firsts
        theirs = ranges(firsts, counts)
        return Ranges(
            np.maximum(self.starts.repeat(counts), other.starts[theirs]),
            np.minimum(self.stops.repeat(counts), other.stops[theirs]),
        )

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self & Ranges.of(np.append(0, other.stops), np.append(other.starts, _BEYOND))

    @cached_property
    def _offsets(self) -> Ints:
        return offsets_of(self.stops - self.starts)


NOTHING = Ranges.between(0, 0)
