"""Finding a dataset's manifests without listing its folder."""

from collections.abc import Callable

from shardfmt import options
from shardfmt.errors import DeniedError, UsageError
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


def newest_manifest(store: Store) -> tuple[int, Manifest | None]:
    """The newest version's number and manifest; 0 and None if there is none."""
    while number := newest_number(store):
        if manifest := read_manifest(store, number):
            return number, manifest
        if newest_number(store) == number:  # Otherwise it was replaced just now.
            raise store.damage(manifest_file(number + 1), "is missing")
    return 0, None


def read_manifest(store: Store, number: int) -> Manifest | None:
    """The manifest of a version, or None if that version was removed."""
    return read_sealed(store, manifest_file(number))


def read_sealed(store: Store, name: str) -> Manifest | None:
    return store.rereading(name, lambda: decode_manifest(store.read(name), store.locate(name)))


def version_name(version: str | int) -> str:
    """From a user's argument. The number 3 and the text "3" are the same name."""
    name = version if isinstance(version, str) else str(options.whole("version", version, 0))
    if not (name and name.isprintable() and len(name) <= 200):
        raise UsageError(f"A version's name must be 1 to 200 printable characters, not {name!r}.")
    return name


def version_label(number: int, manifest: Manifest) -> str:
    """The name that `manifest` gives a version, or else its number after an @."""
    return next((name for name, named in manifest.names.items() if named == number), f"@{number}")


def _last_true(test: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while test(high):
        low, high = high, high * 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if test(middle) else (low, middle)
    return low
