"""`Rota`: which source gives each row in a run by steps."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardfmt.format.arrays import Flags, Ints, divided, ranges
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.history import Stage
from shardfmt.plan.interleave import STRETCH, first_where, scaled, scrambled
from shardfmt.plan.randomness import random_for
from shardfmt.plan.ranges import Ranges

_NO_CAP = 2**62
_MOST_TURNS = 2**48
_JITTER = 2**16


class Rota:
    """An endless sequence of sources for each lane, in which any place is found by arithmetic.

    Every lane keeps the shares by itself, so it reads on through its own part of each source, and
    nothing depends on where the run will end. The price is that the lanes are a row or two apart
    in a source, so what a source has given is not quite a prefix of its turns.

    1. Turn t is round `t // lanes` of lane `t % lanes`.
    2. In a stage, the rarest source takes evenly spread rounds, the next takes evenly spread ones
       of those that are left, and so on. Each lane starts at another phase, so a round is mixed.
       A source that has reached its cap leaves its rounds to the later ones.
    3. A lane's c-th row of a source is that source's turn `c * lanes + seat`. The seats are in the
       order of the phases, so that even a rare source gives its turns about in order.

    Rounds that no source can take, because of the caps, go to the source `len(caps)`.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        caps: Sequence[int | None],
        lanes: int,
        labels: Sequence[int | str],
    ) -> None:
        self._stages, self._lanes, self._labels = stages, lanes, labels
        self._starts = np.array([stage.start for stage in stages])
        self._nobody = len(caps)
        self._caps = np.array([_NO_CAP if cap is None else cap for cap in caps])
        draws = random_for("seats", *labels).randint(lanes, size=(len(caps) + 1, 2)).tolist()
        self._seating = np.array([(1, 0), *((_coprime(a, lanes), b) for a, b in draws[1:])])
        self._before = {0: np.zeros((len(caps) + 1, lanes), np.int64)}
        """For each stage, the rows that each lane has had of each source when it starts."""
        self._is_one_source = list(caps) == [None]
        self._latest: tuple[int, Ints] | None = None
        self._nests: dict[int, list[tuple[int, int]]] = {}

    def find(self, turns: Ints) -> tuple[Ints, Ints]:
        """The source of each turn, and which of that source's turns it is."""
        if self._is_one_source:
            return np.zeros_like(turns), turns
        sources, counts = self._had(turns, None)
        return sources, counts * self._lanes + self._seats(sources, turns % self._lanes)

    def positions_of(self, source: int, own: Ints) -> Ints:
        """The reverse of `find`, for turns of a source that the run has had."""
        counts, seats = divided(own, self._lanes)
        lanes = np.argsort(self._seats(source, self._all_lanes()))[seats]

        def has_had(rounds: Ints) -> Flags:
            return self._had((rounds + 1) * self._lanes + lanes, source)[1] > counts

        return first_where(has_had, len(own), _MOST_TURNS // self._lanes) * self._lanes + lanes

    def taken(self, source: int, turns: int) -> Ranges:
        """The source's own turns among the first so many."""
        counts, seats = self._counts(turns)[source], self._seats(source, self._all_lanes())
        least = int(counts.min())
        ahead = ranges(np.full_like(counts, least), counts - least) * self._lanes
        ahead += seats.repeat(counts - least)
        return Ranges.between(0, least * self._lanes) + Ranges.of_numbers(ahead)

    def end(self) -> int | None:
        """The first turn that no source can take, if there is one."""
        is_capped = (self._caps < _NO_CAP).tolist()
        stops = [*self._starts[1:].tolist(), _MOST_TURNS]
        for stage, stop in zip(self._stages, stops, strict=True):
            all_capped = all(c or not w for c, w in zip(is_capped, stage.weights, strict=True))
            if all_capped and self.given(stop)[-1]:
                return bisect_left(range(stop), 1, key=lambda turn: self.given(turn + 1)[-1])
        return None

    def given(self, turns: int) -> Ints:
        """The rows that each source gives in this many turns, and then the missing rows."""
        totals: Ints = self._counts(turns).sum(axis=1)
        return totals

    def _had(self, turns: Ints, source: int | None) -> tuple[Ints, Ints]:
        """Each turn's source, and the rows that its lane had before it of `source`, or of that."""
        sources, had = np.empty_like(turns), np.empty_like(turns)
        for stage, here in groups_of(self._stage_of(turns)):
            rounds, lanes = divided(turns[here], self._lanes)
            size = self._stretch(stage)
            stretches, places = divided(rounds - self._rounds(self._starts[stage], lanes), size)
            wanted, which = np.unique(stretches * self._lanes + lanes, return_inverse=True)
            order, counts = self._stretches(stage, *divided(wanted, self._lanes))
            sources[here] = order[which, places]
            whose = sources[here] if source is None else np.full_like(places, source)
            earlier = (order[which] == whose[:, None]) & (np.arange(size) < places[:, None])
            had[here] = counts[whose, which] + earlier.sum(axis=1)
        return sources, had

    def _counts(self, turns: int) -> Ints:
        if self._latest is None or self._latest[0] != turns:  # Each source asks for the same.
            self._latest = turns, self._counts_in(int(self._stage_of(np.array(turns))), turns)
        return self._latest[1]

    def _counts_in(self, stage: int, turns: int) -> Ints:
        """The rows that each lane has had of each source, at a turn that is within a stage."""
        lanes, size = self._all_lanes(), self._stretch(stage)
        rounds = self._rounds(turns, lanes) - self._rounds(self._starts[stage], lanes)
        stretches, places = divided(rounds, size)
        order, counts = self._stretches(stage, stretches, lanes)
        lanes, done = np.nonzero(np.arange(size) < places[:, None])
        np.add.at(counts, (order[lanes, done], lanes), 1)
        return counts

    def _stretches(self, stage: int, stretches: Ints, lanes: Ints) -> tuple[Ints, Ints]:
        """The sources of some lanes' stretches of rounds, and each source's rows before those.

        Where all ranks share one lane, the order within a stretch is scrambled. A regular one could
        be in step with the ranks, and give one of them nothing but one source.
        """
        size, nest = self._stretch(stage), self._nest(stage)
        rounds = left = stretches[:, None] * size + np.arange(size + 1)
        order = np.full((len(lanes), size), self._nobody)
        counts, total = self._before[stage][:, lanes], sum(weight for _, weight in nest)
        jitter = random_for("phases", *self._labels, stage).randint(_JITTER, size=self._nobody)
        for source, weight in nest:
            seats = self._seats(source, lanes)
            phases = (self._lanes - 1 - seats) * _JITTER + jitter[source]
            phases = scaled(phases, total, self._lanes * _JITTER)
            room = self._rounds(self._caps[source], seats) - counts[source]
            ours = np.minimum(scaled(left, weight, total, phases[:, None]), room[:, None])
            order[ours[:, 1:] > ours[:, :-1]] = source
            counts[source] += ours[:, 0]
            left, total = left - ours, total - weight
        counts[self._nobody] += left[:, 0]
        keys = scrambled(rounds[:, :-1] * self._lanes + lanes[:, None] + jitter[0])
        keys[order == self._nobody] = 2**63 - 1
        return np.take_along_axis(order, keys.argsort(axis=1, kind="stable"), axis=1), counts

    def _nest(self, stage: int) -> list[tuple[int, int]]:
        """A stage's sources and weights: first those that will reach a cap, then the rarest."""
        for number in range(len(self._nests), stage + 1):
            if number:
                self._before[number] = self._counts_in(number - 1, int(self._starts[number]))
            rooms = (self._caps - self._before[number][:-1].sum(axis=1)).tolist()
            keyed = [
                (Fraction(room, weight) if cap < _NO_CAP else math.inf, weight, source)
                for source, (weight, room, cap) in enumerate(
                    zip(self._stages[number].weights, rooms, self._caps.tolist(), strict=True)
                )
                if weight
            ]
            self._nests[number] = [(source, weight) for _, weight, source in sorted(keyed)]
        return self._nests[stage]

    def _stretch(self, stage: int) -> int:
        return STRETCH if self._lanes == 1 and len(self._nest(stage)) > 1 else 1

    def _stage_of(self, turns: Ints) -> Ints:
        return self._starts.searchsorted(turns, side="right") - 1

    def _rounds(self, turns: int, lanes: Ints) -> Ints:
        """How many of the first `turns` turns are in each of these lanes."""
        return (turns - lanes + self._lanes - 1) // self._lanes

    def _seats(self, sources: Ints | int, lanes: Ints) -> Ints:
        seats: Ints = (lanes * self._seating[sources, 0] + self._seating[sources, 1]) % self._lanes
        return seats

    def _all_lanes(self) -> Ints:
        return np.arange(self._lanes)


def _coprime(number: int, other: int) -> int:
    while math.gcd(number, other) != 1:
        number += 1
    return number
