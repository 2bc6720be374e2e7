"""What the reads of one consumer have cost, and whether it still wants them."""

import threading
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

_Result = TypeVar("_Result")

COUNTERS = ("bytes_fetched", "requests", "cache_hits", "retries")


class Cancelled(Exception):
    """The consumer has gone, so nobody sees this."""


class Activity:
    """Storage code finds it through `current`, so that it need not pass through every call."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._lock = threading.Lock()
        self._cancelled = threading.Event()

    def run(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        token = _CURRENT.set(self)
        try:
            self.pause(0)
            return function(*arguments)
        finally:
            _CURRENT.reset(token)

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    def take_counts(self) -> dict[str, int] | None:
        """What was counted since the last call, if anything."""
        if not self._counts:
            return None
        with self._lock:
            counts, self._counts = dict(self._counts), Counter()
        return counts

    def cancel(self) -> None:
        self._cancelled.set()

    def pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise Cancelled


_CURRENT: ContextVar[Activity | None] = ContextVar("activity", default=None)


def current() -> Activity:
    return _CURRENT.get() or Activity()
