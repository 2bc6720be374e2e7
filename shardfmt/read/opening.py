"""Finding the version of a dataset that a user asks for."""

import time
from typing import Any

from shardfmt.errors import StorageError
from shardfmt.format.manifest import Manifest
from shardfmt.format.versions import (
    newest_manifest,
    newest_number_for_reading,
    read_manifest,
    version_label,
    version_name,
)
from shardfmt.read.absence import explain_absence
from shardfmt.read.reader import Reader
from shardfmt.storage import Location, open_store
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.cache import CacheOption, chosen_cache
from shardfmt.storage.store import Store


def open_reader(
    path: Location,
    split: str | None = None,
    cache: CacheOption = False,
    version: str | int | None = None,
    timeout: float = 0,
) -> Reader:
    store, chosen = open_store(path, split), chosen_cache(cache)
    name = None if version is None else version_name(version)
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        number, manifest = _find(store, name)
        if manifest:
            return Reader(store, number, manifest, chosen)
        if number and not timeout:  # Otherwise the name may be about to be used again.
            raise StorageError(f"Version {name!r} of {store.location} has been removed.")
        if (left := deadline - time.monotonic()) <= 0:
            raise StorageError(explain_absence(open_store(path), store, name, timeout))
        time.sleep(min(left, pause := min(2 * pause, 2 if store.is_remote else 0.2)))


def versions(path: Location, *, split: str | None = None) -> list[dict[str, Any]]:
    """List a dataset's versions, oldest first.

    Each is a dict of `version` (what to pass to `open`), `number`, `samples`, `bytes` and
    `fingerprint`.
    """
    newest = open_reader(path, split)
    store, numbers = newest.store, range(1, newest.number + 1)
    manifests = map_ahead(lambda number: read_manifest(store, number), numbers, store.is_remote)
    return [
        {
            "version": version_label(number, newest.manifest),
            "number": number,
            "samples": manifest.samples,
            "bytes": manifest.stored_size,
            "fingerprint": manifest.fingerprint,
        }
        for number, manifest in zip(numbers, manifests, strict=True)
        if manifest
    ]


def _find(store: Store, name: str | None) -> tuple[int, Manifest | None]:
    """A version's number, or 0 if there is none such, and its manifest unless it was removed."""
    if name and name[0] == "@" and name[1:].isdecimal():  # It needs no other manifest to be whole.
        number = int(name[1:])
        if not 0 < number <= newest_number_for_reading(store):
            return 0, None
        return number, read_manifest(store, number)
    newest, manifest = newest_manifest(store, newest_number_for_reading)
    number = manifest.names.get(name, 0) if manifest and name else newest
    if number == newest:
        return number, manifest
    return number, read_manifest(store, number) if number else None
