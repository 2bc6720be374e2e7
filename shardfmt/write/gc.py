"""`gc`: removing old versions, and files that no version and no writer needs."""

import re
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from shardfmt import options
from shardfmt.errors import DamageError, NotFoundError, UnreachableError, UsageError
from shardfmt.format import history, pending
from shardfmt.format import manifest as manifests
from shardfmt.format.manifest import Manifest, digest_of, encode_manifest, manifest_file
from shardfmt.format.versions import (
    newest_manifest,
    newest_number,
    read_manifest,
    read_sealed,
    version_label,
)
from shardfmt.read.opening import open_reader
from shardfmt.storage import Location, open_store
from shardfmt.storage.deadline import try_briefly, within
from shardfmt.storage.faults import Transient
from shardfmt.storage.local import DRAFT_PATTERN
from shardfmt.storage.store import Entry, Store
from shardfmt.write.target import SWEEP_SECONDS, Sweep

GRACE_HOURS = 24

_PLAN_PATTERN = r"plans/[0-9a-f]{32}-[0-9a-f]{32}\.plan"
FILE_PATTERN = f"{manifests.FILE_PATTERN}|{history.BAD_ROWS_PATTERN}|{_PLAN_PATTERN}"
"""The files that stay for as long as a version needs them."""

_WORK = (pending.CLAIMS, pending.PARTS, pending.CONVERSIONS)
_DELETES_A_ROUND = 64


def gc(
    path: Location,
    *,
    split: str | None = None,
    keep: int | None = None,
    pin: Iterable[str | int] = (),
    grace_hours: float = GRACE_HOURS,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Remove a dataset's old versions, and the files that no kept version or running writer needs.

    It is safe beside writers, but cannot see readers: keep or pin the versions that jobs are
    reading. A stored plan or a file of bad rows goes with the last version that it belongs to.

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
    store = open_store(path, split)
    number, newest = newest_manifest(store)
    if newest is None and not any(any(store.child(folder).files()) for folder in _WORK):
        open_reader(path, split)  # Says why there is nothing here to collect.
    pins = [pin] if isinstance(pin, str | int) else pin
    pinned = {open_reader(path, split, version=version).number for version in pins}
    old, versions = {}, _Versions(store, {number: _needs(newest)})
    if keep is not None and newest:
        present = [n for n in range(1, number + 1) if not versions.is_removed(n)]
        older = present[: -options.whole("keep", keep)]
        old = {n: version_label(n, newest) for n in older if n not in pinned}
    files = _collect(versions, set(old), grace_hours, dry_run)
    return {
        "versions": list(old.values()),
        "files": sorted(file.name for file in files),
        "bytes": sum(file.size for file in files),
    }


def collect(store: Store, old: set[int], grace_hours: float) -> None:
    """Remove the versions numbered in `old`, and then every file that is not needed."""
    _collect(_Versions(store, {}), old, grace_hours, dry_run=False)


@dataclass
class _Versions:
    """Reads each manifest once: one never changes, except to need nothing."""

    store: Store
    known: dict[int, set[str]]

    def needs(self, number: int) -> set[str]:
        if number not in self.known:
            self.known[number] = _needs(read_manifest(self.store, number))
        return self.known[number]

    def is_removed(self, number: int) -> bool:
        """A lost or damaged version is not. If it is among those to keep, `needs` will raise."""
        with suppress(DamageError):
            return not self.needs(number)
        return False


def _needs(manifest: Manifest | None) -> set[str]:
    if manifest is None:
        return set()
    digests = {manifest.fingerprint, *map(digest_of, manifest.files()), *history.digests(manifest)}
    return set(map(sys.intern, digests))  # Appended versions share most of them.


def _key(file: Entry) -> str:
    """A file's digest; for a plan, the fingerprint of the version that it is for."""
    return digest_of(file.name).partition("-")[0]


def _collect(versions: _Versions, old: set[int], grace_hours: float, dry_run: bool) -> list[Entry]:
    store, deadline = versions.store, time.time() - grace_hours * 3600
    versions.known |= {number: set() for number in old}
    entries = list(store.entries())
    needed, dead = _survey(versions, deadline)  # If a manifest is unreadable, nothing has changed.
    unneeded = [e for e in entries if re.fullmatch(FILE_PATTERN, e.name) and _key(e) not in needed]
    litter = re.compile(rf"{DRAFT_PATTERN}|{pending.SWEEPS}/[0-9a-f]{{16}}\.json")
    stale = [e for e in entries if litter.fullmatch(e.name) and e.modified <= deadline]
    if dry_run:
        return [*dead, *stale, *unneeded]
    for number in old:
        store.put(manifest_file(number), encode_manifest(None))
    # Dead parts go first, so that none is committed without its files.
    store.delete_all([entry.name for entry in (*dead, *stale)])
    return [*dead, *stale, *_sweep(versions, unneeded)]


def _sweep(versions: _Versions, files: list[Entry]) -> list[Entry]:
    """Delete those of `files` that are still not needed once writers can see what is to go."""
    store = versions.store
    name, swept, until = f"{pending.SWEEPS}/{secrets.token_hex(8)}.json", [], 0.0
    try:
        while files:
            if time.time() > until - SWEEP_SECONDS / 2:
                until = time.time() + SWEEP_SECONDS
                store.put(name, msgspec.json.encode(Sweep(until, set(map(_key, files)))))
                needed, _ = _survey(versions, 0)
                files = [file for file in files if _key(file) not in needed]
            now, files = files[:_DELETES_A_ROUND], files[_DELETES_A_ROUND:]
            # Once writers stop waiting, a late delete could take a file that they have rewritten.
            left = until - SWEEP_SECONDS / 4 - time.time()
            within(left, store.delete_all, [file.name for file in now])
            swept += now
    except Transient:
        raise UnreachableError(
            f"Deleting files from {store.location} took too long to be safe beside writers.\n"
            "Run gc again to delete the rest."
        ) from None
    finally:
        if until:
            try_briefly(store.delete, name)
    return swept


def _survey(versions: _Versions, deadline: float) -> tuple[set[str], list[Entry]]:
    """The digests of the files that are needed, and the pending files of dead writers.

    A writer names a file in a claim, then in a part's record, then in a manifest, and makes each
    before it deletes the one before. Looking in that order cannot miss it.
    """
    store = versions.store
    jobs: dict[str, list[Entry]] = defaultdict(list)
    for folder in _WORK:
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
            elif entry.name.startswith(pending.PARTS):
                with suppress(NotFoundError):
                    needed |= _needs(read_sealed(store, entry.name))
    for number in range(1, newest_number(store) + 1):
        needed |= versions.needs(number)
    return needed, dead
