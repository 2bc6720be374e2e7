"""Clients and threads that must not cross a fork."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class PerProcess(Generic[_Value]):
    """One value for the current process and settings.

    A forked child shares its parent's sockets and would read the parent's replies.
    """

    def __init__(
        self, make: Callable[[], _Value], settings: Callable[[], Hashable] = tuple
    ) -> None:
        self._make, self._settings = make, settings
        self._held: tuple[Hashable, _Value] | None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def get(self) -> _Value:
        settings = self._settings()
        with self._lock:
            if self._held is None or self._held[0] != settings:
                self._held = settings, self._make()
            return self._held[1]

    def discard(self, value: _Value) -> bool:
        """Make a new value next time. False if another thread has seen to that already."""
        with self._lock:
            if self._held is None or self._held[1] is not value:
                return False
            self._held = None
            return True

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held = None
