"""What the reads of one consumer have cost, and whether it still wants them."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

_Result = TypeVar("_Result")

COUNTERS = ("bytes_fetched", "requests", "cache_hits", "retries")

_LONGEST_SLEEP = 0.05  # Seconds that a pause may take to notice that it was cancelled.


class Cancelled(Exception):
    """The consumer has gone, so nobody sees this."""


class Activity:
    """The reads of one consumer, such as a pass over a dataset: their counts, and their cancelling.

    Storage code finds it through `current`, so that it need not pass through every call.

    An activity with a `parent` is a part of that one's work. It counts towards the parent and is
    cancelled with it, but can also be cancelled alone.
    """

    def __init__(self, parent: "Activity | None" = None) -> None:
        self._parent = parent
        self._counts = dict[str, int]()
        self._lock = threading.Lock()
        # Not an Event: the garbage collector may cancel while its thread holds the Event's lock.
        self._is_cancelled = False

    def run(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Call `function` as a part of this activity, unless it has been cancelled."""
        token = _CURRENT.set(self)
        try:
            self._check()
            return function(*arguments)
        finally:
            _CURRENT.reset(token)

    def count(self, **amounts: int) -> None:
        if self._parent:
            self._parent.count(**amounts)
            return
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] = self._counts.get(name, 0) + amount

    def take_counts(self) -> dict[str, int] | None:
        """What was counted since the last call, if anything."""
        if not self._counts:
            return None
        with self._lock:
            counts, self._counts = self._counts, {}
        return counts

    def cancel(self) -> None:
        self._is_cancelled = True

    def pause(self, seconds: float) -> None:
        """Sleep, and raise `Cancelled` as soon as the work is no longer wanted."""
        end = time.monotonic() + seconds
        self._check()
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _LONGEST_SLEEP))
            self._check()

    def _check(self) -> None:
        if self._is_cancelled:
            raise Cancelled
        if self._parent:
            self._parent._check()


_CURRENT: ContextVar[Activity | None] = ContextVar("activity", default=None)


def current() -> Activity:
    return _CURRENT.get() or Activity()
