"""Loading a state: under the recipe that saved it, or with `allow_changes`, under any other."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from shardfmt.batch.change_log import changes
from shardfmt.batch.library import Library
from shardfmt.batch.sources import PlannedSource
from shardfmt.errors import UsageError
from shardfmt.format.versions import newest_number_for_reading, read_manifest
from shardfmt.plan import state as states
from shardfmt.plan.blend import Blend
from shardfmt.plan.history import Data, History, Leg, Position, Source
from shardfmt.plan.setups import Choices
from shardfmt.plan.state import Identity
from shardfmt.plan.stints import steps_done
from shardfmt.read.join import sides_of
from shardfmt.read.reader import Reader
from shardfmt.read.selection import Selection

_LOG = logging.getLogger("shardfmt")
_SOURCE_OF_VERSION_1 = re.compile(r"(?:(\d{1,18}) rows of )?([0-9a-f]{32})")


class Resuming:
    """Turns a saved state into a position for today's pipeline. One instance serves one load.

    1. It reads the state, and refuses another recipe unless changes are allowed.
    2. If the recipe differs, it matches today's sources with the run's, and starts a new leg.
    3. It works out the unfinished passes, so that any error comes before the first batch.
    """

    def __init__(
        self,
        blend: Blend,
        identity: Identity,
        sources: Sequence[PlannedSource],
        library: Library,
        earlier: tuple[Reader, ...],
    ) -> None:
        self._blend, self._identity, self._sources = blend, identity, sources
        self._library, self._earlier = library, earlier

    def position(self, state: Mapping[str, Any], allow_changes: bool) -> Position:
        saved, position = states.read(state)
        if not allow_changes:
            states.refuse_changes(saved, self._identity)
        self._warn_of_too_few_steps(position)
        position = replace(position, earlier=self._earlier)
        self._blend.forget()
        self._library.forget()
        if saved == self._identity:
            states.check_place(position, self._blend.rows)
            position = self._with_same_recipe(position)
        else:
            position = self._with_other_recipe(position, saved)
        self._open_passes(position)
        return position

    def _warn_of_too_few_steps(self, position: Position) -> None:
        """Whoever gives the steps that are to come, and not the total, would get no batch."""
        history, steps = position.history, self._blend.steps
        if steps is None or not history.stints:
            return
        if steps < (done := steps_done(history, position.epoch, position.progress)):
            _LOG.warning(
                f"The run has done {done:,} steps, so steps={steps} leaves none. It counts the "
                "whole run, with the steps before a resume."
            )

    def _with_same_recipe(self, position: Position) -> Position:
        legs, leg = position.history.legs, self._blend.recipe.first_leg
        if legs and [s.data for s in legs[-1].sources] != [s.data for s in leg.sources]:
            raise states.malformed("its 'progress' is from a run on other data")
        if legs or not position.progress:
            return position
        if leg.goes_by_turns or leg.balance:
            raise states.malformed("it does not tell on which cluster it was saved")
        return replace(position, history=History(lacks_start=True))

    def _with_other_recipe(self, position: Position, saved: Identity) -> Position:
        if not position.history.legs:
            leg = self._leg_of_version_1(saved, position)
            position = replace(position, history=History((leg,), lacks_start=True))
        states.check_place(position, 0)
        legs, keys = position.history.legs, self._keys(position.history.legs)
        if position.is_mid_epoch or legs[-1].stages:
            removed = {each.data.fingerprint for each in legs[-1].sources if each.key not in keys}
            for source, key in zip(self._sources, keys, strict=True):
                if removed and all(leg.place_of(key) is None for leg in legs):
                    _refuse_other_version(source, removed)
                    _refuse_other_side(source, removed)
                    _refuse_other_leader(source, removed, self._earlier)
        position = self._blend.taking_over(position, keys)
        names = [source.location for source in self._sources]
        lines = changes(saved, self._identity, position.history.legs, names)
        _LOG.warning("The run goes on with changes:\n%s", "\n".join(f"  {each}" for each in lines))
        return position

    def _leg_of_version_1(self, saved: Identity, position: Position) -> Leg:
        setup, sources, quotas = Choices.described(saved).setup(), list[Source](), list[int]()
        for key, text in enumerate(saved.dataset.split(", ")):
            if not (match := _SOURCE_OF_VERSION_1.fullmatch(text)):
                raise states.malformed(f"it has the dataset {text!r:.200}")
            data, quota = Data(match[2]), match[1] and int(match[1])
            source = Source(key, data, None)
            # The state of a single dataset does not say how long its epoch is.
            if self._library.dataset(self._earlier, data) or (quota is None and position.progress):
                plan = self._library.planned(self._earlier, setup, data).plan
                source = Source(key, data, plan.rows, plan.kept_samples, plan.kept_tokens)
            sources.append(source)
            quotas.append((source.rows or 0) if quota is None else int(quota))
        return Leg(setup, tuple(sources), tuple(quotas), tuple(quotas))

    def _keys(self, legs: Sequence[Leg]) -> list[int]:
        """Which of the run's sources each of today's is. One that is new gets a new key.

        A source is the same if it is the same dataset, or that with appends. Where a mix has one
        dataset several times, the selections that are most alike belong together.
        """
        latest = {each.key: (n, each.data) for n, leg in enumerate(legs) for each in leg.sources}
        known = {data.fingerprint for _, data in latest.values()}
        pairs = [
            (-self._likeness(source, data), -number, place, key)
            for place, source in enumerate(self._sources)
            for key, (number, data) in latest.items()
            if data.fingerprint == source.data.fingerprint
            or (source.data.fingerprint not in known and source.reader.earlier(data.fingerprint))
        ]
        keys: dict[int, int] = {}
        for *_, place, key in sorted(pairs):
            if place not in keys and key not in keys.values():
                keys[place] = key
        added = [place for place in range(len(self._sources)) if place not in keys]
        keys |= {place: max(latest) + 1 + n for n, place in enumerate(added)}
        return [keys[place] for place in range(len(self._sources))]

    def _likeness(self, source: PlannedSource, data: Data) -> Fraction:
        """The share of samples that two selections have in common, or 2 for the very same data."""
        if data == source.data:
            return Fraction(2)
        old = self._library.selection(self._earlier, data)
        if data.selection and old is None:
            return Fraction(1, 2)  # If it is the one, the error will say that it is missing.
        everything = Selection.first(len(source.whole))
        old, new = old or everything, source.whole.selection or everything
        common = (old & new).count
        return Fraction(common, max(1, old.count + new.count - common))

    def _open_passes(self, position: Position) -> None:
        """Work out the unfinished passes now, so that an error comes before the first batch."""
        epoch = self._blend.epoch(position)
        for place, series in enumerate(epoch.series):
            for group in range(series.fresh_group):
                turns = series.turns_in(group)
                if epoch.taken(place, group, position.progress, exact=False).count < turns.count:
                    series.passes_of(turns.starts)


def _refuse_other_version(source: PlannedSource, removed: set[str]) -> None:
    """Refuse a dataset that was rolled back. As a new source, it would repeat its samples."""
    store = source.reader.store
    for number in range(newest_number_for_reading(store), 0, -1):
        if (manifest := read_manifest(store, number)) and manifest.fingerprint in removed:
            raise UsageError(
                f"The change cannot be honoured: the run has read version @{number} of "
                f"{store.location}, and @{source.reader.number} is not that with appends. So "
                f'nothing tells which of its samples are left.\nOpen it with version="@{number}", '
                "and leave out what is unwanted with select()."
            )


def _refuse_other_side(source: PlannedSource, removed: set[str]) -> None:
    """Refuse a join whose other side now decides the order, since samples would be repeated."""
    for side in sides_of(source.whole):
        if side.manifest.fingerprint in removed:
            raise UsageError(
                f"The change cannot be honoured: the run has read a join in the order of "
                f"{side.store.location}, but would now read it in that of "
                f"{source.reader.store.location}.\nKeep its columns, or start a new run."
            )


def _refuse_other_leader(
    source: PlannedSource, removed: set[str], earlier: Sequence[Reader]
) -> None:
    """Refuse a join that is an earlier one, but for the dataset that decides the order."""
    ours = {side.manifest.fingerprint for side in sides_of(source.whole)}
    for view in earlier:
        theirs = {side.manifest.fingerprint for side in sides_of(view)}
        if theirs & removed and theirs & ours:
            raise UsageError(
                "The change cannot be honoured: the run has read a join in the order of a dataset "
                f"that {source.reader.store.location} has now replaced.\nGo on with the old join "
                "until its pass has ended. To start the new one from its beginning, leave the old "
                "one out of earlier."
            )
