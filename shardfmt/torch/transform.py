"""Running users' functions on rows: seeding them if asked, and dealing with a row that fails."""

import copy
import logging
import random
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
import xxhash

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.types import INDEX
from shardfmt.torch.origin import Origin, Place, Row, rows_in
from shardfmt.torch.random_state import random_state_kept

OnError = Literal["raise", "filler"]

_LOG = logging.getLogger("shardfmt")
_RUN = 16
"""So many rows that fail one after another show a fault in the code, or in much of the data."""


@dataclass(frozen=True)
class Transform:
    """Runs a dataset's `transform`, with its `on_error`, and a seed if `seed_transform` is on."""

    function: Callable[[Row], Any] | None
    seed: int | None
    by_sample: bool
    """Whether each row is a whole sample that comes once in an epoch, so that it names the row."""
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise UsageError(f"transform must be a function of a row, not {self.function!r}.")
        options.choice("on_error", self.on_error, ["raise", "filler"])

    def transformed(self, batch: Any, origin: Origin) -> tuple[list[Any], list[str]]:
        """A batch's transformed rows, and a message for each that failed and became filler."""
        rows = rows_in(batch)
        if self.function is None:
            return rows, []
        errors: dict[int, Exception] = {}
        try:
            with self._generators_kept():
                changed = self._each(rows, origin, errors)
                if errors:
                    filler = self._filler(rows, errors, origin)
                    for number in errors:
                        changed[number] = self._or_raise(copy.deepcopy(filler), number, origin)
            failures = [
                f"transform failed on {origin.name(number, rows[number])}, so its row is filler: "
                f"{errors[number]!r:.500}{_if_unmarked(changed[number], origin)}"
                for number in errors
                if not origin.filler[number]
            ]
            # Filler from another batch may be far longer, so a budget has room for only one row.
            is_borrowed = len(errors) == len(rows)
        finally:
            errors.clear()  # They refer to this frame, and the cycle would keep the pass alive.
        if any(row is None for row in changed):
            raise UsageError(
                "transform returned None. It must return the row: leaving rows out would give "
                "ranks unequal batches. Select the samples that you want, or for a damaged one, "
                'raise an error and pass on_error="filler".'
            )
        return changed[:1] if is_borrowed and origin.pipeline.budget else changed, failures

    def collated(self, collate_fn: Callable[[list[Any]], Any], rows: list[Any], at: Place) -> Any:
        with self._generators_kept():
            if self.seed is not None:
                _seed_all("batch", self.seed, at.epoch, *at.origins.tolist())
            return collate_fn(rows)

    def _each(self, rows: list[Row], origin: Origin, errors: dict[int, Exception]) -> list[Any]:
        """The results. For each row that has none, `errors` gets the error."""
        changed, run = [*rows], 0
        for number, row in enumerate(rows):
            try:
                changed[number], run = self._call(row, number, origin.place), 0
            except Exception as error:
                errors[number], run = error, run + (not origin.filler[number])
                if self.on_error == "raise" or run == _RUN:
                    _add_name(error, origin.name(number, row), self.on_error == "filler")
                    raise
        return changed

    def _filler(self, rows: list[Row], errors: dict[int, Exception], origin: Origin) -> Row:
        """Filler is made from a real row that works: the batch's first, or the next in the epoch.

        So neither it nor the end of a run depends on what this process has seen before.
        """
        real = np.flatnonzero(~origin.filler).tolist()
        if working := [number for number in real if number not in errors]:
            return origin.filler_from(working[0])
        for row, filler in islice(origin.following(), _RUN - len(real)):
            with suppress(Exception):
                self._call(row, 0, origin.place)
                return filler
        first = min(errors)
        _add_name(errors[first], origin.name(first, rows[first]), is_in_run=True)
        raise errors[first]

    def _or_raise(self, filler: Row, number: int, origin: Origin) -> Any:
        try:
            return self._call(filler, number, origin.place)
        except Exception as error:
            _add_name(error, f"the filler in place of {origin.name(number, {})}", is_in_run=False)
            raise

    def _call(self, row: Row, number: int, place: Place) -> Any:
        assert self.function is not None
        if self.seed is not None:
            # The rows of a `Budget`'s batch share one position, so their numbers tell them apart.
            at = min(number, len(place.origins) - 1)
            position = f"{place.origins[at]}+{number}" if at < number else place.origins[at]
            _seed_all("row", self.seed, place.epoch, row[INDEX] if self.by_sample else position)
        try:
            return self.function(row)
        except StopIteration as error:  # It would end this rank's epoch early, without a word.
            raise RuntimeError("transform raised StopIteration.") from error

    def _generators_kept(self) -> AbstractContextManager[None]:
        return nullcontext() if self.seed is None else random_state_kept()


def log_failures(messages: Iterable[str]) -> None:
    for message in messages:
        _LOG.warning(message)


def _if_unmarked(filler: Any, origin: Origin) -> str:
    """Without a layout, filler is a copy of another sample, and only its index tells."""
    if origin.pipeline.layout is not None or (isinstance(filler, Mapping) and INDEX in filler):
        return ""
    return (
        f"\nThe filler is a copy of another sample. To mark it for real_mask, have transform "
        f"return a dict that keeps {INDEX!r}."
    )


def _add_name(error: Exception, name: str, is_in_run: bool) -> None:
    """Put the sample's name in the user's own error, since programs catch that by its type."""
    note = f"transform failed on {name}."
    if is_in_run:
        note += f' So did {_RUN - 1} rows next to it, which is too many for on_error="filler".'
    if all(isinstance(each, str) for each in error.args) and "".join(error.args) == str(error):
        error.args = (f"{error}\n{note}".lstrip(),)
    else:  # Its arguments have a meaning, as a KeyError's has, and Python 3.10 shows no notes.
        cause = RuntimeError(note)
        cause.__cause__, error.__cause__ = error.__cause__ or error.__context__, cause


def _seed_all(*labels: object) -> None:
    # All three are Mersenne Twisters, so one seed would give them the same numbers.
    words = np.frombuffer(xxhash.xxh3_128_digest("/".join(map(str, labels)).encode()), "<u4")
    torch.default_generator.manual_seed(int(words[0]))  # `torch.manual_seed` would seed GPUs too.
    np.random.seed(words)
    random.seed(int(words[2]) << 32 | int(words[3]))
