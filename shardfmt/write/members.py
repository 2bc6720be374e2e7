"""The processes that work on one conversion, and telling which of them are still alive."""

import functools
import itertools
import math
import os
import re
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path

from shardfmt.errors import StorageError
from shardfmt.format.checksums import digest
from shardfmt.storage.activity import Activity
from shardfmt.storage.background import Background
from shardfmt.storage.deadline import BRIEF_SECONDS
from shardfmt.storage.store import Entry, Store

LEASE_SECONDS = 30.0
"""A member that has been silent for this long is taken for dead. A mistake only repeats work."""

_FILE = re.compile(r"([0-9a-f]{16}-\d{1,9}-[0-9a-f]{8})\.member")


class Members:
    """The processes that work on one conversion.

    Each keeps rewriting a file that is named for its machine and process, to show that it is alive.
    """

    def __init__(self, folder: Store) -> None:
        self.me = f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._folder = folder
        self._seen: dict[str, tuple[Entry, float]] = {}
        self._now = -math.inf

    @contextmanager
    def present(self) -> Iterator[None]:
        """Keep this member's file fresh, from a thread, until the block ends."""
        name, activity = f"{self.me}.member", Activity()

        def beat() -> None:
            for count in itertools.count(1):
                activity.pause(LEASE_SECONDS / 6)
                with suppress(StorageError):  # The size changes too, for stores without times.
                    self._folder.put(name, bytes(count % 64))

        self._folder.put(name, b"")
        heart = Background("lease", activity).submit(beat)
        try:
            yield
        finally:
            activity.cancel()
            wait([heart], BRIEF_SECONDS)  # A beat that is on its way would bring the file back.

    def update(self, entries: Iterable[Entry]) -> None:
        """Take note of a listing of the folder."""
        found = {match[1]: entry for entry in entries if (match := _FILE.fullmatch(entry.name))}
        self._seen = {
            name: known
            if (known := self._seen.get(name)) and known[0] == entry
            else (entry, time.monotonic())
            for name, entry in found.items()
        }
        if self.me in found:
            self._now = found[self.me].modified  # The store's clock, as machines' clocks differ.

    def is_alive(self, member: str) -> bool:
        if member not in self._seen:  # It has left, or joined since the listing.
            return bool(_FILE.fullmatch(name := f"{member}.member")) and self._folder.exists(name)
        return self._shows_life(member, *self._seen[member])

    def alive(self) -> list[str]:
        return sorted(filter(self.is_alive, self._seen))

    def any_alive_in(self, entries: Iterable[Entry]) -> bool:
        """Judges the listing of another conversion's folder."""
        files = ((_FILE.fullmatch(entry.name), entry) for entry in entries)
        return any(self._shows_life(m[1], entry, time.monotonic()) for m, entry in files if m)

    def neighbours(self) -> list[str]:
        """The living members on this machine, including this one."""
        return sorted({self.me, *(name for name in self.alive() if name.startswith(_machine()))})

    def _shows_life(self, member: str, entry: Entry, since: float) -> bool:
        if member == self.me:
            return True
        machine, process, _ = member.split("-")
        if machine == _machine() and _has_ended(int(process)):
            return False
        silences = time.monotonic() - since, self._now - entry.modified
        return not any(silence > LEASE_SECONDS for silence in silences)


@functools.cache
def _machine() -> str:
    """The same for processes that can see each other's ids, which containers cannot."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names.append(os.readlink("/proc/self/ns/pid"))
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return digest(ascii(names).encode())[:16]


def _has_ended(process: int) -> bool:
    if os.name != "posix":  # There, `os.kill` would end it.
        return False
    try:
        os.kill(process, 0)
        # A killed process keeps its id until its parent waits for it.
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)
