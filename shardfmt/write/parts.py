"""Parts that make one version together, written by processes that never talk to each other.

Each part leaves a record, and whoever sees all records of a group commits them.

One attempt may overwrite or append again and again, in *rounds* that have the same name or none.
Rounds are told apart by the version that they follow, which is known only once the round before
is committed. So a part may start a round early, but must not close it early.
"""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec

from shardfmt import options
from shardfmt.errors import InputError, NotFoundError, StorageError, UsageError
from shardfmt.format import pending
from shardfmt.format.combine import combine
from shardfmt.format.manifest import Manifest, encode_manifest
from shardfmt.format.pending import PartGroup
from shardfmt.format.versions import read_sealed
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.per_process import PerProcess
from shardfmt.write.publisher import Publisher


class _Closed(NamedTuple):
    record: str
    newest: int
    """The dataset's newest version at the time."""


_LAST_CLOSED: PerProcess[dict[tuple[str, str, int], _Closed]] = PerProcess(dict)
"""What this process closed last, for each dataset, attempt and part."""


class Part:
    """One writer's place in a group of parts."""

    def __init__(self, publisher: Publisher, group: PartGroup, number: int) -> None:
        self._publisher, self._store = publisher, publisher.store
        self._given, self._number = group, number
        self._key = self._store.location, group.attempt, number
        self._is_early = False
        if publisher.intent.has_rounds:
            last = _LAST_CLOSED.get().get(self._key)
            records = {self._record, last.record} if last else {self._record}
            self._is_early = any(map(self._store.exists, records))
            self._follow()  # The round before may have been committed and cleared just now.
        else:
            self._store.delete(self._record)  # It is run again, so its earlier result is void.

    @property
    def claims_folder(self) -> str:
        """The folder of this part's claims.

        It is named for the group, so that `gc` spares closed parts while another is at work.
        """
        return f"{pending.CLAIMS}/{self._group.folder}/{self._number}"

    def close(self, manifest: Manifest, publish: Callable[[Manifest], int]) -> int | None:
        """Record this part. If it is the last, publish them all, and give the version's number."""
        noted = manifest.made_with | {"attempt": self._given.attempt}
        data = encode_manifest(msgspec.structs.replace(manifest, made_with=noted))
        if self._publisher.intent.has_rounds:
            self._catch_up(data, publish)
            if not self._store.create(self._record, data) and self._recorded() not in (data, None):
                raise self._too_early()
        else:
            self._store.put(self._record, data)
        number = self._commit_if_whole(publish)
        _LAST_CLOSED.get()[self._key] = _Closed(self._record, self._publisher.newest)
        return number

    @property
    def _group(self) -> PartGroup:
        publisher = self._publisher
        return replace(self._given, purpose=f" {publisher.followed} {publisher.intent.append}")

    @property
    def _record(self) -> str:
        return self._group.record(self._number)

    def _catch_up(self, data: bytes, publish: Callable[[Manifest], int]) -> None:
        """Move on to this writer's own round, if it began while an earlier one was open."""
        last = _LAST_CLOSED.get().get(self._key)
        is_next_round = last is not None and last.record == self._record
        if not (self._is_early or is_next_round):
            return
        # Records are cleared after their commit, so they are looked for before it is.
        recorded, is_last_open = self._recorded(), last and self._store.exists(last.record)
        if self._follow():
            return
        if recorded is None:
            # An open round of another kind will also change what a version without a name follows.
            is_unnamed = self._given.version is None
            if last and is_last_open and is_unnamed and last.newest == self._publisher.newest:
                raise self._too_early()
        elif is_next_round or recorded != data:  # Otherwise this part has only been run twice.
            try:
                self._commit_if_whole(publish)
            except InputError:  # The parts clash, and running one again is the cure.
                if not is_next_round:
                    self._store.delete(self._record)
                    return
            if not self._follow():
                raise self._too_early()

    def _follow(self) -> bool:
        """Join the round after the newest version. Whether that is another round than before."""
        before = self._publisher.followed
        self._publisher.look()
        return self._publisher.followed != before

    def _recorded(self) -> bytes | None:
        with suppress(NotFoundError):
            return self._store.read(self._record)
        return None

    def _commit_if_whole(self, publish: Callable[[Manifest], int]) -> int | None:
        store, group = self._store, self._group
        names = [group.record(part) for part in range(group.parts)]
        folder = f"{pending.PARTS}/{group.folder}"
        if not {f"{folder}/{name}" for name in store.child(folder).files()}.issuperset(names):
            return None
        try:
            records = list(map_ahead(lambda name: read_sealed(store, name), names, store.is_remote))
        except NotFoundError:  # Another part has committed and cleared them.
            return None
        whole = combine({f"Part {n} of {store.location}": r for n, r in enumerate(records) if r})
        del whole.made_with["attempt"]
        number = publish(whole)
        store.delete_all(names)
        return number

    def _too_early(self) -> StorageError:
        return StorageError(
            f"An earlier part {self._number} of {self._store.location}, of attempt "
            f"{self._given.attempt!r}, is still waiting for the others. This one was not "
            "published, as it could be mixed with theirs.\n"
            "Give each round a version name or an attempt of its own."
        )


def group_of(
    version: str | None, part: int, count: int, attempt: str | int | None
) -> PartGroup | None:
    """The group that a user's arguments describe; None for a writer that is the only part."""
    if options.whole("part", part, 0) >= options.whole("parts", count):
        raise UsageError(f"There is no part {part} of {count}. Parts start at 0.")
    if count == 1:
        return None
    if attempt is None and not (attempt := _launcher_attempt()):
        warnings.warn(
            "No launcher identifies this run, so parts left by a dead one could be mixed in. "
            "Pass attempt=, the same for all parts and new for each restart.",
            stacklevel=3,
        )
    return PartGroup(version, str(attempt), int(count))


def _launcher_attempt() -> str:
    """What torchrun and Slurm say of this run and restart. It is the same on all ranks."""
    get, names = os.environ.get, []
    if array := get(
        "SLURM_ARRAY_JOB_ID"
    ):  # Its tasks are jobs of their own, with their own restarts.
        names.append(f"slurm-{array}")
    elif job := get("SLURM_JOB_ID"):
        names.append(f"slurm-{job}.{get('SLURM_STEP_ID', '')}-{get('SLURM_RESTART_COUNT', '0')}")
    if run := get("TORCHELASTIC_RUN_ID"):
        names.append(f"torchrun-{run}-{get('TORCHELASTIC_RESTART_COUNT', '0')}")
    return "+".join(names)
