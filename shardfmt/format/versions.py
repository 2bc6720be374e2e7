"""Finding a dataset's manifests without listing its folder."""

from collections.abc import Callable

from shardfmt.format.manifest import Manifest, decode_manifest, manifest_file
from shardfmt.storage.store import Store


def newest_number(store: Store) -> int:
    """The number of the newest manifest, or 0 if there is none. Numbers have no gaps."""
    return _last_true(lambda number: store.exists(manifest_file(number)))


def read_manifest(store: Store, number: int) -> Manifest | None:
    """The manifest of a version, or None if that version was removed."""
    name = manifest_file(number)
    return decode_manifest(store.read(name), store.locate(name))


def _last_true(test: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while test(high):
        low, high = high, high * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if test(middle) else (low, middle)
    return low
