"""Interrupting reads that take too long, with one thread for all of a process's reads."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardfmt.storage.per_process import PerProcess

_LOOK_SECONDS = 0.1


@dataclass(eq=False)
class Watch:
    """One read, and how to stop it."""

    deadline: float
    interrupt: Callable[[], None]
    is_late: bool = False


class _Watchdog:
    """Its thread ends at the first look that finds nothing to watch.

    A thread for each read would cost a tenth of what a request to S3 does.
    """

    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self._is_running = False
        self._lock = threading.Lock()

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="shardfmt-watchdog", daemon=True).start()
                self._is_running = True
            self._watches.add(watch)

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)

    def _run(self) -> None:
        time.sleep(_LOOK_SECONDS)
        while self._look():
            time.sleep(_LOOK_SECONDS)

    def _look(self) -> bool:
        with self._lock:
            now = time.monotonic()
            for watch in [each for each in self._watches if each.deadline < now]:
                self._watches.remove(watch)
                watch.is_late = True
                watch.interrupt()
            self._is_running = bool(self._watches)
            return self._is_running


_WATCHDOG = PerProcess(_Watchdog)


@contextmanager
def watched(seconds: float, interrupt: Callable[[], None]) -> Iterator[Watch]:
    """Call `interrupt` if the block takes over `seconds`. It must not wait, and must not raise."""
    watchdog, watch = _WATCHDOG.get(), Watch(time.monotonic() + seconds, interrupt)
    watchdog.add(watch)
    try:
        yield watch
    finally:
        watchdog.remove(watch)
