"""A dataset's history: finding its newest manifest, and reading the others."""

import re
from collections.abc import Callable
from contextlib import suppress

from shardfmt import options
from shardfmt.errors import DamageError, DeniedError, NotFoundError, UsageError
from shardfmt.format.manifest import Manifest, decode_manifest, manifest_file
from shardfmt.format.probing import Probes
from shardfmt.storage.store import Store

_FOLDER = "versions"
_FILE = re.compile(rf"{_FOLDER}/([0-9]{{6}}|[1-9][0-9]{{6,}})\.json")


def manifest_number(file: str) -> int:
    """The reverse of `manifest_file`; 0 for any other file."""
    return int(match[1]) if (match := _FILE.fullmatch(file)) else 0


def newest_number(store: Store) -> int:
    """The number of the newest manifest, or 0 if there is none.

    It comes from a listing, which a lost or unreadable manifest cannot mislead. Whatever commits
    or deletes must use this.
    """
    numbers = {manifest_number(f"{_FOLDER}/{name}") for name in store.child(_FOLDER).files()} - {0}
    newest = max(numbers, default=0)
    if len(numbers) < newest:
        read_manifest(store, newest)  # Past a gap, a file must prove that it is a manifest.
    if not (newest and store.is_remote):  # A mount may cache listings, and a store may have none.
        with suppress(DeniedError):
            while store.exists(manifest_file(newest + 1)):
                newest += 1
    return newest


def newest_number_for_reading(store: Store) -> int:
    """Like `newest_number`, but also on web servers and for those who may not list."""
    is_public = store.is_public(manifest_file(1))
    if not is_public:
        with suppress(DeniedError):
            return newest_number(store)
    probes = Probes(store)
    if is_public and probes.has_met_a_fault():  # Few public buckets can be listed, but some can.
        with suppress(DeniedError):
            return newest_number(store)
    return probes.newest_number()


def newest_manifest(
    store: Store, find: Callable[[Store], int] = newest_number
) -> tuple[int, Manifest | None]:
    """The newest version's number and manifest; 0 and None if there is none."""
    while number := find(store):
        if manifest := read_manifest(store, number):
            return number, manifest
        if find(store) == number:  # Otherwise it was replaced just now.
            raise missing_manifest(store, number + 1)
    return 0, None


def read_manifest(store: Store, number: int) -> Manifest | None:
    """The manifest of a version that was committed, or None if `gc` has removed that version."""
    try:
        return read_sealed(store, manifest_file(number))
    except NotFoundError:
        raise missing_manifest(store, number) from None


def missing_manifest(store: Store, number: int) -> DamageError:
    return DamageError(
        f"{store.locate(manifest_file(number))} is missing, so the history has a gap.\n"
        "Restore the file from a copy. If later versions are there, `shardfmt gc --keep N` can "
        "remove this one with the other old ones."
    )


def read_sealed(store: Store, name: str) -> Manifest | None:
    """A manifest or a part's record, checked against its own checksum."""

    def read() -> Manifest | None:
        if not (data := store.read(name)):
            raise DamageError(
                f"{store.locate(name)} is empty. Restore it from a copy, or delete it if its "
                "commit was killed.\nOther versions still open by number, such as '@1'."
            )
        return decode_manifest(data, store.locate(name))

    return store.rereading(name, read)


def version_name(version: str | int) -> str:
    """Check a user's `version`. The number 3 and the text "3" are the same name."""
    name = version if isinstance(version, str) else str(options.whole("version", version, 0))
    if not (name and name.isprintable() and len(name) <= 200):
        raise UsageError(f"A version's name must be 1 to 200 printable characters, not {name!r}.")
    return name


def version_label(number: int, manifest: Manifest) -> str:
    """The name that `manifest` gives a version, or else its number after an @."""
    return next((name for name, named in manifest.names.items() if named == number), f"@{number}")
