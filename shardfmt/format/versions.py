"""Finding a dataset's manifests without listing its folder."""

from collections.abc import Callable

from shardfmt.errors import DeniedError
from shardfmt.format.manifest import Manifest, decode_manifest, manifest_file
from shardfmt.storage.store import Store


def newest_number(store: Store) -> int:
    """The number of the newest manifest, or 0 if there is none. Numbers have no gaps."""

    def exists(number: int) -> bool:
        try:
            return store.exists(manifest_file(number))
        except DeniedError:
            if number == 1:
                raise
            return False  # The first could be read, so this is how the store says "missing".

    return _last_true(exists)


def read_manifest(store: Store, number: int) -> Manifest | None:
    """The manifest of a version, or None if that version was removed."""
    name = manifest_file(number)
    return store.rereading(name, lambda: decode_manifest(store.read(name), store.locate(name)))


def _last_true(test: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while test(high):
        low, high = high, high * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if test(middle) else (low, middle)
    return low
