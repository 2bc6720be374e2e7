"""Finding the version of a dataset that a user asks for, and saying why it is not there."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

from shardfmt import options
from shardfmt.errors import DeniedError, NotFoundError, StorageError
from shardfmt.format import pending
from shardfmt.format.manifest import Manifest, manifest_file
from shardfmt.format.versions import (
    newest_manifest,
    read_manifest,
    read_sealed,
    version_label,
    version_name,
)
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
    root, chosen = open_store(path), chosen_cache(cache)
    store = root if split is None else root.child(split)
    name = None if version is None else version_name(version)
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        newest, manifest = newest_manifest(store)
        if manifest and (number := newest if name is None else _number_of(name, manifest, newest)):
            if found := manifest if number == newest else read_manifest(store, number):
                return Reader(store, number, found, chosen)
            if not timeout:  # Otherwise the name may be about to be used again.
                raise StorageError(f"Version {name!r} of {store.location} has been removed.")
        if (left := deadline - time.monotonic()) <= 0:
            raise StorageError(_absence(root, store, name, manifest, timeout))
        time.sleep(min(left, pause := min(2 * pause, 2 if store.is_remote else 0.2)))


def versions(path: Location, *, split: str | None = None) -> list[dict[str, Any]]:
    """Each version's `version`, `number`, `samples`, `bytes` and `fingerprint`, oldest first."""
    newest = open_reader(path, split)
    store, numbers = newest.store, range(1, newest.number + 1)
    manifests = map_ahead(lambda number: read_manifest(store, number), numbers, store.is_remote)
    return [
        {
            "version": version_label(number, newest.manifest),
            "number": number,
            "samples": manifest.samples,
            "bytes": sum(shard.size for shard in manifest.shards),
            "fingerprint": manifest.fingerprint,
        }
        for number, manifest in zip(numbers, manifests, strict=True)
        if manifest
    ]


def _number_of(name: str, newest: Manifest, highest: int) -> int | None:
    if name[0] == "@" and name[1:].isdecimal():
        return int(name[1:]) if int(name[1:]) <= highest else None
    return newest.names.get(name)


def _absence(
    root: Store, store: Store, name: str | None, newest: Manifest | None, waited: float
) -> str:
    after = f" after {waited:g} s" if waited else ""
    if name is None:
        first = store.locate(manifest_file(1))
        fault = f"{store.location} holds no dataset{after}: {first} is missing."
    else:
        fault = f"{store.location} has no version {name!r}{after}."
    with suppress(DeniedError, NotFoundError):
        if lines := _missing_parts(store, name):
            return "\n".join(
                [fault, *lines, "Wait longer (timeout=), or run those parts with that attempt."]
            )
        if newest is None:
            return f"{fault}\n{_advice(root)}"
    if newest is None:
        return f"{fault}\nCheck the path."
    return f"{fault}\n`shardfmt versions` lists the ones that it has."


def _missing_parts(store: Store, version: str | None) -> list[str]:
    closed = defaultdict(set)
    for name in store.child(pending.PARTS).files():
        folder, _, file = name.partition("/")
        closed[folder].add(file)
    lines = []
    for folder, files in sorted(closed.items()):
        if count := pending.parts_of(folder, version):
            record = read_sealed(store, f"{pending.PARTS}/{folder}/{min(files)}")
            attempt = record.made_with.get("attempt") if record else None
            missing = [str(part) for part in range(count) if f"{part}.json" not in files]
            state = (
                f"missing parts {options.first_few(missing, 20)}"
                if missing
                else "not committed: see the error of its last part, or run any part again"
            )
            lines.append(f"Attempt {attempt!r}, of {count} parts, is {state}.")
    return lines


def _advice(root: Store) -> str:
    names = list(islice(root.files(), 10_000))
    ending = "/" + manifest_file(1)
    if splits := sorted(name.removesuffix(ending) for name in names if name.endswith(ending)):
        return f"Pass --split (split=) with one of {options.quoted(splits)}."
    if any(name.startswith("shards/") for name in names):
        return "Its conversion has not finished, or the file was lost. Run the conversion again."
    return "Check the path, or make a dataset there with `shardfmt convert`."
