"""Putting an end to calls that have no time-out of their own."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import TypeVar

from shardfmt.errors import StorageError
from shardfmt.storage.activity import Activity, current
from shardfmt.storage.background import Background
from shardfmt.storage.faults import Transient

_Result = TypeVar("_Result")

BRIEF_SECONDS = 10
"""How long a clean-up may hold up an error or a Ctrl-C."""


def within(seconds: float, function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call `function` on a thread, and raise `Transient` if it takes more than `seconds`.

    Its retries then stop, but a request that is under way is left to end by itself.
    """
    activity, deadline = Activity(current()), time.monotonic() + seconds
    try:
        if seconds > 0:
            call = Background("call", activity).submit(function, *arguments)
            while (left := deadline - time.monotonic()) > 0:
                if wait([call], min(left, 0.1)).done:
                    return call.result()
                activity.pause(0)  # Raises if the caller's own work was cancelled.
        raise Transient(f"no whole answer came within {seconds:.0f} s")
    finally:
        activity.cancel()


def try_briefly(clean_up: Callable[..., object], *arguments: object) -> None:
    """Try a clean-up for a few seconds. `gc` can do it later, so it is not worth long retries."""
    if sys.is_finalizing():  # A generator was left suspended. Starting a thread would now hang.
        return
    with suppress(StorageError, Transient):
        within(BRIEF_SECONDS, clean_up, *arguments)
