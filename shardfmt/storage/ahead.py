"""Keeping several requests in flight, ahead of whoever needs their results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

from shardfmt.storage.activity import Activity, current
from shardfmt.storage.background import Background

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

SMALL_IN_FLIGHT = 32
"""For requests of a block or so, whose time is nearly all latency."""
_IN_FLIGHT = 8
_WAITING = 16


def map_ahead(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    is_remote: bool,
    activity: Activity | None = None,
    in_flight: int = _IN_FLIGHT,
) -> Generator[_Result, None, None]:
    """Like `map`, and for a remote store on threads. Closing it cancels `activity`.

    By default that is a new part of the caller's activity, so the requests also end with that one.
    """
    activity, left = activity or Activity(current()), iter(items)
    if not is_remote:
        yield from (activity.run(function, item) for item in left)
        return
    threads = Background("fetch", activity, in_flight)
    coming: deque[Future[_Result]] = deque()
    try:
        while True:
            for item in islice(left, in_flight + _WAITING - len(coming)):
                coming.append(threads.submit(function, item))
            if not coming:
                return
            coming[0].exception()  # It stays in `coming`, in case this wait is interrupted.
            yield coming.popleft().result()
    finally:
        if coming:
            activity.cancel()
