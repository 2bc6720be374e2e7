"""`Course`: a run's legs, with the data to work out what each of them delivered."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import msgspec

from shardfmt.errors import UsageError
from shardfmt.format.checksums import digest
from shardfmt.plan.epoch import Epoch
from shardfmt.plan.history import Data, Leg, Setup
from shardfmt.plan.planned import Planned
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.rests import OpenPass
from shardfmt.plan.series import Series

_KEPT_EPOCHS, _KEPT_LEGS = 128, 3

Find = Callable[[Setup, Data, int], Planned]
"""Plans a source as an earlier recipe did, or says which dataset or selection is missing."""


@dataclass
class _Left:
    """What some legs have left of the passes from one origin, and that under the next recipes."""

    passes: list[OpenPass]
    laid_out: dict[Hashable, list[OpenPass]] = field(default_factory=dict)


Known = dict[tuple[int, int], dict[str, _Left]]
"""The latest results for each source's key and origin. Courses of one run can share them."""


class Course:
    """Works out what each leg of a run delivered, and so what is left of unfinished passes.

    It follows a pass from the leg that began it, its origin, through the later legs. Only passes
    that are asked for are followed, so finished ones need neither time nor data.
    """

    def __init__(self, legs: Sequence[Leg], find: Find, known: Known) -> None:
        self.legs, self._find, self._known = legs, find, known
        encoded = map(msgspec.json.encode, legs)
        self._names = list(accumulate(encoded, lambda a, b: digest(a.encode() + b), initial=""))
        """For each leg, a name for all that came before it."""
        self._series: dict[int, list[Series]] = {}
        self._epochs: dict[tuple[int, int], Epoch] = {}

    def epoch(self, number: int, epoch: int) -> Epoch:
        """An epoch of the leg of this number."""
        if (number, epoch) not in self._epochs:
            if len(self._epochs) >= _KEPT_EPOCHS:
                del self._epochs[next(iter(self._epochs))]
            self._epochs[number, epoch] = Epoch(
                self.legs[number], number, epoch, self.series(number)
            )
        return self._epochs[number, epoch]

    def series(self, number: int) -> list[Series]:
        if number not in self._series:
            leg = self.legs[number]
            self._series[number] = [
                Series(
                    leg,
                    source,
                    partial(self._planned, number, place),
                    partial(self._carried, number, place),
                )
                for place, source in enumerate(leg.sources)
            ]
        return self._series[number]

    def taken(self, number: int, place: int, group: int, exact: bool = True) -> Ranges:
        """`Epoch.taken` at the end of a leg."""
        end = self.legs[number].end
        assert end is not None
        return self.epoch(number, end[0]).taken(place, group, end[1], exact)

    def left(self, number: int, key: int, origin: int) -> list[OpenPass]:
        """What the legs before `number` have left of the passes that began in the leg `origin`."""
        known = self._known.setdefault((key, origin), {})
        starts = (n for n in range(number, origin, -1) if self._names[n] in known)
        start = next(starts, origin)
        left = known[self._names[start]].passes if start > origin else []
        # Passes that have ended need no following, so their data may be gone.
        latest_first = reversed(range(start, number))
        ended = next((n for n in latest_first if self._has_ended(n, key, origin)), None)
        for each in range(start if ended is None else ended, number):
            changed = [] if each == ended else self._left_by(each, key, origin)
            left = left if changed is None else changed
            known[self._names[each + 1]] = _Left(left)
            # Each leg leaves a range for each lane, so a long run's earlier results would add up.
            if len(known) > _KEPT_LEGS:
                del known[next(iter(known))]
        return left

    def carried(self, number: int, key: int, origin: int, planned: Planned) -> list[OpenPass]:
        """The same, laid out for the leg `number`, which has this plan for the source."""
        passes = self.left(number, key, origin)
        laid_out = self._known[key, origin][self._names[number]].laid_out
        if (name := (planned.data, planned.key, planned.plan.order)) not in laid_out:
            laid_out[name] = [new for each in passes if (new := each.under(planned)).rows]
        return laid_out[name]

    def _left_by(self, number: int, key: int, origin: int) -> list[OpenPass] | None:
        """None if that leg took nothing from these passes. Its data is then not needed."""
        if (place := self.legs[number].place_of(key)) is None:
            return None
        series, group = self.series(number)[place], self._group(number, place, origin)
        taken = self.taken(number, place, group, exact=False)
        if not taken.count:
            return None
        if self.legs[number].balance:
            taken = self.taken(number, place, group)
        left = series.left(group, taken)
        series.forget()
        return left

    def _has_ended(self, number: int, key: int, origin: int) -> bool:
        """Whether a leg has taken all that it carried from an origin. This needs no data."""
        if number == origin or (place := self.legs[number].place_of(key)) is None:
            return False
        group = self._group(number, place, origin)
        taken = self.taken(number, place, group, exact=False)
        return taken.count == self.series(number)[place].turns_in(group).count

    def _group(self, number: int, place: int, origin: int) -> int:
        """The group of a source's series that holds the passes from an origin."""
        carried = self.legs[number].sources[place].carried
        return [*(each for each, _ in carried), number].index(origin)

    def _planned(self, number: int, place: int) -> Planned:
        leg = self.legs[number]
        planned = self._find(leg.setup, leg.sources[place].data, leg.twins_before(place))
        _expect(planned, leg.sources[place].rows, planned.plan.rows)
        return planned

    def _carried(self, number: int, place: int, origin: int) -> list[OpenPass]:
        source, planned = self.legs[number].sources[place], self._planned(number, place)
        passes = self.carried(number, source.key, origin, planned)
        _expect(planned, dict(source.carried)[origin], sum(each.rows for each in passes))
        return passes


def _expect(planned: Planned, saved: int | None, found: int) -> None:
    if saved not in (None, found):
        raise UsageError(
            f"The state has {saved:,} rows for a pass over {planned.location}, but the data gives "
            f"{found:,}.\n"
            "Pass the dataset that the run had then, with earlier=[...]."
        )
