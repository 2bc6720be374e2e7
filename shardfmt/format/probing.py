"""Finding the newest manifest in a store that cannot be listed, by asking for numbers."""

import warnings
from collections.abc import Iterable

from shardfmt.errors import DeniedError, StorageError
from shardfmt.format.manifest import manifest_file
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store

_WIDTH = 3
"""The history ends only where this many numbers in a row have no manifest."""

_MOST_VERSIONS = 2**30


class Probes:
    """A search that doubles the number until it is past the end, and then bisects.

    Each step asks for a few neighbours at once, so a lost manifest does not pass for the end.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: set[int] = set()
        self._missing: set[int] = set()
        self._denied: dict[int, DeniedError] = {}
        self._ask(range(1, 2 + _WIDTH))  # One round trip settles a dataset of one version.
        self._newest = self._search()

    def has_met_a_fault(self) -> bool:
        """Whether a manifest was lost or refused, so that a listing might show more."""
        has_gap = any(number < self._newest for number in (*self._missing, *self._denied))
        return has_gap or bool(self._denied and self._missing)

    def newest_number(self) -> int:
        """The highest number that was found, unless a refusal may hide a higher one."""
        refused = [number for number in self._denied if number > self._newest]
        if refused and not self._found:
            raise self._denied[min(refused)]
        # If no number was called missing, then a refusal is this store's word for that.
        if refused and self._missing:
            error = self._denied[min(refused)]
            if not self._store.hides_missing_files:
                raise error
            warnings.warn(
                f"Version @{self._newest} of {self._store.location} may not be the newest. {error}",
                stacklevel=2,
            )
        return self._newest

    def _search(self) -> int:
        low, high = 0, 1
        while self._reaches(high):
            low, high = high, high * 2
            if high > _MOST_VERSIONS:
                raise StorageError(
                    f"The server of {self._store.location} answers for any name, so the newest "
                    "version cannot be found.\nCheck the URL, and have it answer 404 for a "
                    "missing file."
                )
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._reaches(middle) else (low, middle)
        return low

    def _reaches(self, number: int) -> bool:
        """Whether the history goes as far as `number`."""
        if number > max(self._found, default=0):
            self._ask(range(number, number + _WIDTH))
        return number <= max(self._found, default=0)

    def _ask(self, numbers: Iterable[int]) -> None:
        def ask(number: int) -> None:
            try:
                exists = self._store.exists(manifest_file(number))
            except DeniedError as error:
                self._denied[number] = error
            else:
                (self._found if exists else self._missing).add(number)

        new = set(numbers).difference(self._found, self._missing, self._denied)
        list(map_ahead(ask, sorted(new), self._store.is_remote))
