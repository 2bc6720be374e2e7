"""`Library`: finding the datasets and selections that a run's history names."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from shardfmt.batch.sources import PlannedSource, plan_sources, selection_digest
from shardfmt.errors import UsageError
from shardfmt.plan.history import Data, Setup
from shardfmt.plan.setups import Choices
from shardfmt.read.join import sides_of, with_selection
from shardfmt.read.reader import Reader
from shardfmt.read.selection import Selection


class Library:
    """Today's sources, their earlier versions, and whatever the user passes as `earlier`."""

    def __init__(self, setup: Setup | None, sources: Sequence[PlannedSource]) -> None:
        self._setup, self._sources = setup, sources
        self._planned: dict[tuple[Setup, Data, int], PlannedSource] = {}

    def planned(
        self, earlier: Sequence[Reader], setup: Setup, data: Data, twin: int = 0
    ) -> PlannedSource:
        """A source as a recipe planned it. `twin` is as in `Leg.twins_before`."""
        todays = [source for source in self._sources if source.data == data][: twin + 1][-1:]
        if todays and setup == self._setup:
            return todays[0]
        if (name := (setup, data, twin)) not in self._planned:
            if data.joined:
                self._planned[name] = self._planned_join(earlier, setup, data, twin)
            else:
                views = [*earlier, *(source.whole for source in todays)]
                self._planned[name] = _plan(self._view(views, data), setup)
        return self._planned[name]

    def dataset(self, earlier: Sequence[Reader], data: Data) -> Reader | None:
        """The version that `data` names, with any selection."""
        known = [(each, each) for each in earlier if not self._has_other_files(each)]
        known += [(source.whole, source.reader) for source in self._sources]
        # The very view is best, since it has the columns that were joined to it.
        known.sort(key=lambda pair: selection_digest(pair[0]) != data.selection)
        for whole, read in known:
            if data.fingerprint in (whole.manifest.fingerprint, read.manifest.fingerprint):
                return whole
        return next(filter(None, (read.earlier(data.fingerprint) for _, read in known)), None)

    def selection(self, earlier: Sequence[Reader], data: Data) -> Selection | None:
        """The selection that `data` names. A view made after an append may begin with it."""
        views = [*earlier, *(source.whole for source in self._sources)]
        known = [each.selection for each in views if each.selection is not None]
        if data.selection is None or (version := self.dataset(earlier, data)) is None:
            return None
        before = Selection.first(len(version))
        candidates = chain(known, (each & before for each in known))
        return next((each for each in candidates if each.digest == data.selection), None)

    def forget(self) -> None:
        """Let go of the plans of earlier recipes."""
        self._planned = {}

    def _has_other_files(self, reader: Reader) -> bool:
        """Whether today's sources have its samples, but compressed, and so placed, otherwise."""
        todays = [source.reader.manifest for source in self._sources]
        twins = [each.shards for each in todays if each.fingerprint == reader.manifest.fingerprint]
        return bool(twins) and reader.manifest.shards not in twins

    def _planned_join(
        self, earlier: Sequence[Reader], setup: Setup, data: Data, twin: int
    ) -> PlannedSource:
        """Only planning a join shows whether its columns give the sizes that they gave then."""
        selection = self.selection(earlier, data)

        def fitting(views: Iterable[Reader]) -> Iterator[PlannedSource]:
            for view in views:
                if data.fingerprint not in (side.manifest.fingerprint for side in sides_of(view)):
                    continue
                if selection_digest(view) != data.selection:
                    view = with_selection(view, selection)
                with suppress(UsageError):  # It may lack the columns.
                    planned = _plan(view, setup)
                    if planned.data == data and not self._has_other_files(planned.reader):
                        yield planned

        todays = fitting(source.whole for source in self._sources)
        if found := list(islice(todays, twin + 1)) or list(islice(fitting(earlier), 1)):
            return found[-1]
        raise UsageError(
            f"The run has read the dataset {data} with joined columns that decided its rows, and "
            "no view here has them as they were.\nMake that join again, with the versions and any "
            "selection that it had, and pass it with earlier=[view]."
        )

    def _view(self, earlier: Sequence[Reader], data: Data) -> Reader:
        reader, selection = self.dataset(earlier, data), self.selection(earlier, data)
        if reader is None:
            raise UsageError(
                f"The run has read the dataset {data}, which is not among today's sources or their "
                "earlier versions.\nPass it too, with earlier=[dataset]."
            )
        if data.selection and selection is None:
            raise UsageError(
                f"The run has read {reader.store.location} with the selection {data.selection}, of "
                "which a state holds only the digest.\nMake that view again, with the same "
                "select() and exclude(), and pass it with earlier=[view]."
            )
        return with_selection(reader, selection)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planned": {}}


def _plan(reader: Reader, setup: Setup) -> PlannedSource:
    choices = Choices.of(setup)
    if choices.columns is not None:  # Some may be those of other sources.
        own = tuple(each for each in choices.columns if each in reader.schema.names)
        choices = replace(choices, columns=own)
    with warnings.catch_warnings():  # They were given when this was the recipe.
        warnings.simplefilter("ignore")
        return plan_sources([reader], choices, False)[1][0]
