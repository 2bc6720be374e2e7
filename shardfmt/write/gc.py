"""`gc`: removing old versions, and files that no version and no writer needs."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from shardfmt import options
from shardfmt.errors import NotFoundError, UsageError
from shardfmt.format import pending
from shardfmt.format.manifest import FILE_PATTERN, digest_of, encode_manifest, manifest_file
from shardfmt.format.versions import (
    newest_manifest,
    newest_number,
    read_manifest,
    read_sealed,
    version_label,
)
from shardfmt.read.opening import open_reader
from shardfmt.storage import Location, open_store
from shardfmt.storage.local import DRAFT_PATTERN
from shardfmt.storage.store import Entry, Store
from shardfmt.write.target import Sweep

GRACE_HOURS = 24

_SWEEP_SECONDS = 120
_DELETES_A_ROUND = 256


def gc(
    path: Location,
    *,
    split: str | None = None,
    keep: int | None = None,
    pin: Iterable[str | int] = (),
    grace_hours: float = GRACE_HOURS,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Delete what no kept version and no running writer needs.

    Args:
        keep: Keep this many of the newest versions; by default all.
        pin: Keep these versions too.
        grace_hours: A writer that has written nothing for this long counts as dead.
        dry_run: Change nothing.

    Returns:
        The `versions` and `files` that were removed, or would be, and the files' `bytes`.
    """
    if not grace_hours >= 0:
        raise UsageError(f"grace_hours must be 0 or more, not {grace_hours!r}.")
    store = open_store(path) if split is None else open_store(path).child(split)
    number, newest = newest_manifest(store)
    if (
        newest is None
        and not any(store.child(pending.CLAIMS).files())
        and not any(store.child(pending.PARTS).files())
    ):
        open_reader(path, split)  # Says why there is nothing here to collect.
    pins = [pin] if isinstance(pin, str | int) else pin
    pinned = {open_reader(path, split, version=version).number for version in pins}
    old = {}
    if keep is not None and newest:
        present = [n for n in range(1, number + 1) if read_manifest(store, n)]
        older = present[: -options.whole("keep", keep)]
        old = {n: version_label(n, newest) for n in older if n not in pinned}
    files = collect(store, set(old), grace_hours, dry_run)
    return {
        "versions": list(old.values()),
        "files": sorted(file.name for file in files),
        "bytes": sum(file.size for file in files),
    }


def collect(store: Store, old: set[int], grace_hours: float, dry_run: bool = False) -> list[Entry]:
    """Remove the versions numbered in `old`, and then every file that is not needed."""
    deadline = time.time() - grace_hours * 3600
    if not dry_run:
        for number in old:
            store.put(manifest_file(number), encode_manifest(None))
    entries = list(store.entries())
    needed, dead = _survey(store, old, deadline)
    unneeded = [
        e for e in entries if re.fullmatch(FILE_PATTERN, e.name) and digest_of(e.name) not in needed
    ]
    litter = re.compile(rf"{DRAFT_PATTERN}|{pending.SWEEPS}/[0-9a-f]{{16}}\.json")
    stale = [e for e in entries if litter.fullmatch(e.name) and e.modified <= deadline]
    if dry_run:
        return [*dead, *stale, *unneeded]
    # Dead parts go first, so that none is committed without its files.
    store.delete_all([entry.name for entry in (*dead, *stale)])
    return [*dead, *stale, *_sweep(store, unneeded)]


def _sweep(store: Store, files: list[Entry]) -> list[Entry]:
    """Delete those of `files` that are still not needed once writers can see what is to go."""
    name, swept, renewal = f"{pending.SWEEPS}/{secrets.token_hex(8)}.json", [], 0.0
    try:
        while files:
            if time.time() > renewal:
                renewal = time.time() + _SWEEP_SECONDS / 2
                sweep = Sweep(time.time() + _SWEEP_SECONDS, {digest_of(f.name) for f in files})
                store.put(name, msgspec.json.encode(sweep))
                needed, _ = _survey(store, set(), 0)
                files = [file for file in files if digest_of(file.name) not in needed]
            now, files = files[:_DELETES_A_ROUND], files[_DELETES_A_ROUND:]
            store.delete_all([file.name for file in now])
            swept += now
    finally:
        if renewal:
            store.delete(name)
    return swept


def _survey(store: Store, old: set[int], deadline: float) -> tuple[set[str], list[Entry]]:
    """The digests of the files that are needed, and the pending files of dead writers.

    A writer names a file in a claim, then in a part's record, then in a manifest, and makes each
    before it deletes the one before. Looking in that order cannot miss it.
    """
    jobs: dict[str, list[Entry]] = defaultdict(list)
    for folder in (pending.CLAIMS, pending.PARTS):
        for entry in store.child(folder).entries():
            if re.fullmatch(pending.PATTERN, name := f"{folder}/{entry.name}"):
                jobs[entry.name.partition("/")[0]].append(entry._replace(name=name))
    needed, dead = set(), []
    for entries in jobs.values():
        if max(entry.modified for entry in entries) <= deadline:
            dead += entries
            continue
        for entry in entries:
            if entry.name.startswith(pending.CLAIMS):
                needed.add(digest_of(entry.name))
                continue
            with suppress(NotFoundError):
                record = read_sealed(store, entry.name)
                needed.update(map(digest_of, record.files() if record else ()))
    for number in range(1, newest_number(store) + 1):
        if number not in old and (manifest := read_manifest(store, number)):
            needed.update(map(digest_of, manifest.files()))
    return needed, dead
