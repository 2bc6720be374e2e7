"""Putting shards and index files in a store that `gc` may be sweeping.

A writer claims a file and then looks for sweeps; `gc` announces a sweep and then looks for claims.
So one of them always sees the other. This matters because files are named by content: a new
version can need the very file that an old one is about to lose.
"""

import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from shardfmt.errors import NotFoundError, StorageError
from shardfmt.format import pending
from shardfmt.format.manifest import digest_of
from shardfmt.storage import activity
from shardfmt.storage.store import Draft, Store

SWEEP_SECONDS = 120
"""How long the announcement of a sweep holds, unless it is renewed."""


class Sweep(msgspec.Struct):
    """The announcement of the files that `gc` is about to delete."""

    until: float
    """When to stop waiting for it, since it may have been killed."""
    digests: set[str]


@dataclass(frozen=True)
class Target:
    """Where one writer puts its files. It claims each first, so that `gc` leaves the file alone."""

    store: Store
    claims_folder: str | None
    """This writer's folder of claims. The first writer of a dataset needs none."""

    def draft(self) -> Draft:
        return self.store.draft(self.claims_folder or "")

    def put(self, name: str, data: bytes) -> None:
        self._claim(name)
        self.store.put(name, data)

    def publish(self, draft: Draft, name: str) -> Future[object] | None:
        self._claim(name)
        return draft.publish(name)

    def claimed_digests(self) -> set[str]:
        """The files that this writer still keeps from `gc`."""
        return set(self.store.child(self.claims_folder).files()) if self.claims_folder else set()

    def check_claims(self, names: list[str]) -> set[str]:
        """Check that these files are still claimed, and return the other claims."""
        needed = set(map(digest_of, names))
        claimed = self.claimed_digests() if self.claims_folder else needed
        if not claimed >= needed:
            raise StorageError(
                f"gc took this writer for dead, and removed its files from {self.store.location}."
                "\nWrite them again, and give gc a longer grace period."
            )
        return claimed - needed

    def release(self) -> None:
        """Give up the claims, once a manifest names the files or nothing ever will."""
        if self.claims_folder:
            self.store.clear(self.claims_folder)

    def _claim(self, name: str) -> None:
        if self.claims_folder:
            try:
                self.store.child(self.claims_folder).put(digest_of(name), b"")
            except StorageError as error:
                raise type(error)(f"Cannot write {self.store.locate(name)}.\n{error}") from None
            # Any later announcement spares what is claimed by now. So the wait can end even if
            # the clock of the machine that runs `gc` is far ahead.
            deadline = time.monotonic() + SWEEP_SECONDS
            while self._is_being_swept(digest_of(name)) and time.monotonic() < deadline:
                activity.current().pause(0.1)

    def _is_being_swept(self, digest: str) -> bool:
        sweeps = self.store.child(pending.SWEEPS)
        for name in sweeps.files():
            with suppress(NotFoundError):
                try:
                    sweep = msgspec.json.decode(sweeps.read(name), type=Sweep)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue
                if digest in sweep.digests and time.time() < sweep.until:
                    return True
        return False
