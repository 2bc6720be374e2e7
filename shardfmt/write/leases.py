"""A folder through which processes share out tasks, without ever talking to each other.

Whoever creates a task's lease runs it, and the first result stands. If the holder dies, the next
lease is up for the taking. So a task may run twice, and a wrong verdict of death does no harm.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from shardfmt.errors import InputError, NotFoundError, StorageError
from shardfmt.format import pending
from shardfmt.storage.deadline import try_briefly
from shardfmt.storage.store import Store
from shardfmt.write.members import Members

_LEASE = re.compile(r"(.+)-(\d+)\.lease")


def result_file(task: str) -> str:
    return f"{task}.done"


def lease_file(task: str, number: int) -> str:
    return f"{task}-{number}.lease"


class TaskLeases:
    """One process's view of who runs which task of a conversion, and of which are done."""

    def __init__(self, root: Store, name: str, outputs: list[Store]) -> None:
        """`outputs` are the datasets that the conversion `name` writes to."""
        self._root, self.name, self._outputs = root, name, outputs
        self.folder = root.child(f"{pending.CONVERSIONS}/{name}")
        self.members = Members(self.folder)
        self.done: dict[str, int] = {}
        """The size of each finished task's result; 0 until it has been listed."""
        self._leases: dict[str, int] = {}
        self._holders: dict[str, str] = {}
        self._old_errors: set[str] | None = None
        self._next_look = 0.0

    @contextmanager
    def joined(self) -> Iterator[None]:
        """On leaving, this member's leases lapse at once."""
        try:
            with self.members.present():
                self.look()
                yield
        except InputError as error:
            # The others need not each find it, one after another.
            message = str(error).encode(errors="replace")
            try_briefly(self.folder.put, f"{self.members.me}.error", message)
            raise
        finally:
            member = f"{pending.CONVERSIONS}/{self.name}/{self.members.me}.member"
            try_briefly(self._root.delete, member)

    def is_stale(self, is_waiting: bool) -> bool:
        """Whether it is time to list the folder again.

        A member that has work needs news less often. Listing takes 5% of the time at most.
        """
        return time.monotonic() >= self._next_look + (0 if is_waiting else 1)

    def look(self) -> None:
        """Catch up with the others, and raise the error of any that has met bad data since."""
        start, entries = time.monotonic(), list(self.folder.entries())
        pause = max(0.5 if self.folder.is_remote else 0.05, 20 * (time.monotonic() - start))
        self._next_look = time.monotonic() + min(pause, 10)
        self.members.update(entries)
        self.done |= {e.name[:-5]: e.size for e in entries if e.name.endswith(".done")}
        for match in filter(None, (_LEASE.fullmatch(entry.name) for entry in entries)):
            self._leases[match[1]] = max(int(match[2]), self._leases.get(match[1], 0))
        errors = {entry.name for entry in entries if entry.name.endswith(".error")}
        if self._old_errors is None:  # Their cause may be gone, so a newcomer tries for itself.
            self._old_errors = errors
        for name in sorted(errors - self._old_errors):
            raise InputError(self.folder.read(name).decode(errors="replace"))

    def take(self, tasks: Iterable[str]) -> str | None:
        """Lease the first of these that is neither done nor held by a living member."""
        for task in tasks:
            while task not in self.done and not self._is_held(task):
                number = self._leases[task] = self._leases.get(task, 0) + 1
                if self.folder.create(lease := lease_file(task, number), self.members.me.encode()):
                    self._holders[lease] = self.members.me
                # If it was refused, it may still be ours: the reply to a first try can be lost.
                if self._holder(task) != self.members.me:
                    self.look()
                elif number > 1 and self.folder.exists(result_file(task)):
                    self.done[task] = 0
                else:
                    return task
        return None

    def clear(self) -> None:
        self._clear(self.name)

    def clear_if_deserted(self) -> None:
        """If no member is alive, remove the files, even those written after the commit."""
        with suppress(StorageError):
            self.members.update(self.folder.entries())
            if not self.members.alive():
                self.clear()

    def clear_abandoned(self) -> None:
        """Give up the other conversions to this folder on which nobody is working."""
        others = defaultdict(list)
        for entry in self._root.child(pending.CONVERSIONS).entries():
            if re.fullmatch(pending.PATTERN, f"{pending.CONVERSIONS}/{entry.name}"):
                name, _, file = entry.name.partition("/")
                others[name].append(entry._replace(name=file))
        for name, entries in others.items():
            if name != self.name and not self.members.any_alive_in(entries):
                self._clear(name)

    def _clear(self, name: str) -> None:
        # Results go first, so that none is ever trusted without its shards.
        self._root.clear(f"{pending.CONVERSIONS}/{name}")
        for store in self._outputs:
            store.clear(f"{pending.CLAIMS}/{name}")

    def _is_held(self, task: str) -> bool:
        return task in self._leases and self.members.is_alive(self._holder(task))

    def _holder(self, task: str) -> str:
        name = lease_file(task, self._leases[task])
        if not self._holders.get(name):
            with suppress(NotFoundError):
                self._holders[name] = self.folder.read(name).decode(errors="replace")
        return self._holders.get(name, "")
