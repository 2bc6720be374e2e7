"""Trying again, with jittered back-off, for a time that ends before a collective's time-out."""

import logging
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from shardfmt.errors import UsageError
from shardfmt.storage import activity
from shardfmt.storage.faults import Transient

_Result = TypeVar("_Result")

_SETTING = "SHARDFMT_RETRY_SECONDS"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_QUIET_SECONDS = 5
_SLOWEST_RATE = 50_000  # Bytes a second. Below it, a new connection is the better bet.
_JITTER = random.SystemRandom()  # Seeding or forking must not make ranks retry in step.
_LOG = logging.getLogger("shardfmt")


def patience() -> float:
    """Seconds to retry a request for. NCCL gives up on a rank after 600."""
    try:
        seconds = float(os.environ.get(_SETTING) or 300)
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise UsageError(
            f"{_SETTING} is {os.environ[_SETTING]!r}, but must be a number of seconds."
        )
    return seconds


def short_patience() -> float:
    """Seconds to retry faults that seldom pass: wrong bytes, or a server that never answered."""
    return patience() / 10


def silence() -> float:
    """Seconds without a byte after which an attempt is given up."""
    return min(30.0, max(1.0, patience() / 10))


def transfer_seconds(size: int) -> float:
    """Seconds after which an attempt to move `size` bytes is given up, even if some still come."""
    return 2 * silence() + size / _SLOWEST_RATE


def jittered(longest: float) -> float:
    return _JITTER.uniform(longest / 4, longest)


def retry(
    attempt: Callable[[], _Result],
    fault: type[Exception],
    seconds: Callable[[], float],
    place: str,
    least_attempts: int = 1,
) -> _Result:
    """The result of the first attempt that does not raise `fault`; else the last one's error."""
    start, longest, has_warned = time.monotonic(), _FIRST_PAUSE, False
    while True:
        try:
            return attempt()
        except fault as error:
            spent = time.monotonic() - start
            least_attempts -= 1
            asked = error.pause if isinstance(error, Transient) else 0
            if spent + asked >= seconds() and least_attempts <= 0:
                raise
            if spent > _QUIET_SECONDS and not has_warned:
                has_warned, cause = True, str(error).splitlines()[0].removeprefix(place).strip(" .")
                _LOG.warning("%s: %s. Retrying for up to %.0f s.", place, cause, seconds())
        activity.current().count(retries=1)
        activity.current().pause(min(asked + jittered(longest), seconds() - spent))
        longest = min(2 * longest, _LONGEST_PAUSE)
