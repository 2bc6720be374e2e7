"""Ending a run's last leg, and starting one that goes on with what that has not delivered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from msgspec.structs import replace as changed

from shardfmt.plan.course import Course
from shardfmt.plan.history import Leg, Position, Source, rows_taken
from shardfmt.plan.planned import Planned
from shardfmt.plan.ranges import Ranges
from shardfmt.plan.recipe import Recipe, mean_row


def with_new_leg(
    position: Position,
    recipe: Recipe,
    keys: Sequence[int],
    course_of: Callable[[Sequence[Leg]], Course],
) -> Position:
    """The start of a leg under `recipe`. `keys` say which of the run's sources each of its is."""
    *legs, last = position.history.legs
    legs.append(changed(last, end=(position.epoch, position.progress)))
    course = course_of(legs)
    sources = [_continued(course, recipe, place, key) for place, key in enumerate(keys)]
    leg = changed(recipe.leg(sources, *_delivered(last, position)), epoch=position.epoch)
    if not leg.stages:
        quotas = _RestOfEpoch(course, position, recipe).quotas(leg)
        leg = changed(leg, first_quotas=quotas, is_mid_epoch=position.is_mid_epoch)
    return replace(position, progress=(), history=changed(position.history, legs=(*legs, leg)))


def _continued(course: Course, recipe: Recipe, place: int, key: int) -> Source:
    """A source's record for the new leg, from the last leg that had it."""
    for number, leg in reversed(list(enumerate(course.legs))):
        if (old_place := leg.place_of(key)) is None:
            continue
        series, carried = course.series(number)[old_place], []
        old = series.source
        for origin in _origins(old, number):
            passes = course.carried(len(course.legs), key, origin, recipe.sources[place])
            if passes:
                carried.append((origin, sum(each.rows for each in passes)))
        begun = series.begun(course.taken(number, old_place, series.fresh_group))
        first_pass = old.first_pass + int(begun.stops.max(initial=0))
        return recipe.source(place, key, tuple(carried), first_pass, old.begun + begun.count)
    return recipe.source(place, key)


def _origins(source: Source, number: int) -> list[int]:
    """The legs in which the passes began that a source may have open after the leg `number`."""
    return [*(origin for origin, _ in source.carried), number]


def _delivered(leg: Leg, position: Position) -> tuple[int, int]:
    """The samples and tokens of the whole run so far, going by planned averages."""
    taken = rows_taken(position.progress)
    stretches: list[tuple[int, Sequence[int]]]
    if leg.stages:
        edges = [*(min(stage.planned, taken) for stage in leg.stages), taken]
        stretches = [(edges[n + 1] - edges[n], each.weights) for n, each in enumerate(leg.stages)]
    else:
        stretches = [(taken, leg.quotas_in(position.epoch))]
        if (epochs := position.epoch - leg.epoch) > 0:
            stretches.append((leg.rows_in(leg.epoch), leg.quotas_in(leg.epoch)))
            stretches.append(((epochs - 1) * leg.rows_in(position.epoch), leg.quotas))
    samples, tokens = Fraction(leg.samples), Fraction(leg.tokens)
    for rows, weights in stretches:
        means = mean_row(leg.sources, weights)
        samples, tokens = samples + rows * means[0], tokens + rows * means[1]
    return math.floor(samples), math.floor(tokens)


@dataclass(frozen=True)
class _RestOfEpoch:
    """How many rows each source gives to the epoch in which a change is made."""

    course: Course
    position: Position
    recipe: Recipe

    def quotas(self, new: Leg) -> tuple[int, ...]:
        """What is left of the epoch is shared by the new weights.

        But a source that gives whole passes to an epoch ends this one with a whole pass too, so
        that the epoch has each of its samples equally often.
        """
        old, epoch, share = self.course.legs[-1], self.position.epoch, Fraction(1)
        if not old.stages:
            left = old.rows_in(epoch) - rows_taken(self.position.progress)
            share = min(share, Fraction(left, old.rows_in(epoch + 1) or 1))
            if _shares(old) == _shares(new):
                return tuple(map(self._rows_left, range(len(old.sources))))
        return tuple(
            self._quota(source, planned, quota, share) if share and quota else 0
            for source, planned, quota in zip(
                new.sources, self.recipe.sources, new.quotas, strict=True
            )
        )

    def _quota(self, source: Source, planned: Planned, quota: int, share: Fraction) -> int:
        old, number = self.course.legs[-1], len(self.course.legs)
        place = None if old.stages else old.place_of(source.key)
        rows, carried = source.rows or 1, sum(rows for _, rows in source.carried)
        old_rows = 1 if place is None else self.course.series(number - 1)[place].pass_rows or 1
        repeats = Fraction(quota, rows)
        old_repeats = 0 if place is None else Fraction(old.quotas[place], old_rows)
        if repeats.denominator > 1 or (self.recipe.by != "repeats" and repeats != old_repeats):
            return round(share * quota)
        if place is None:
            more = int(repeats) - self._passes_carried(source, planned)
        else:
            not_begun = Fraction(self._rows_left(place) - self._rows_open(place), old_rows)
            more = round(repeats - old_repeats + not_begun)
        return carried + max(0, min(more, int(repeats) - self._begun_in_epoch(source))) * rows

    def _begun_in_epoch(self, source: Source) -> int:
        """The passes over a source that all the legs of this epoch have begun."""
        epoch, before = self.position.epoch, source.begun
        for number, leg in reversed(list(enumerate(self.course.legs))):
            if leg.stages or not leg.end or leg.end[0] < epoch:
                break
            if (place := leg.place_of(source.key)) is not None:
                earlier = Ranges.between(0, _rows_before(leg, place, epoch))
                series = self.course.series(number)[place]
                before = series.source.begun + series.begun(earlier).count
        return source.begun - before

    def _passes_carried(self, source: Source, planned: Planned) -> int:
        number, origins = len(self.course.legs), dict(source.carried)
        return sum(len(self.course.carried(number, source.key, each, planned)) for each in origins)

    def _rows_open(self, place: int) -> int:
        """What is left of the passes that a source has begun, in the rows of the old leg."""
        number = len(self.course.legs) - 1
        series = self.course.series(number)[place]
        begun = series.begun(self.course.taken(number, place, series.fresh_group)).count
        carried = sum(rows for _, rows in series.source.carried)
        return carried + begun * series.pass_rows - self._rows_taken(place)

    def _rows_left(self, place: int) -> int:
        """Of a source of the old leg, in this epoch."""
        old, epoch = self.course.legs[-1], self.position.epoch
        return _rows_before(old, place, epoch + 1) - self._rows_taken(place)

    def _rows_taken(self, place: int) -> int:
        """From a source, by the whole of the old leg."""
        old, number = self.course.legs[-1], len(self.course.legs) - 1
        groups = range(len(old.sources[place].carried) + 1)
        return sum(self.course.taken(number, place, n, exact=False).count for n in groups)


def _rows_before(leg: Leg, place: int, epoch: int) -> int:
    """What a source gives to a leg's epochs before this one."""
    if epoch <= leg.epoch:
        return 0
    later = (epoch - leg.epoch - 1) * leg.quotas_in(leg.epoch + 1)[place]
    return leg.quotas_in(leg.epoch)[place] + later


def _shares(leg: Leg) -> object:
    return leg.setup, leg.quotas, [(source.key, source.data) for source in leg.sources]
