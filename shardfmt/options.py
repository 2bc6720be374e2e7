"""Checks of users' arguments, shared by every layer."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shardfmt.errors import UsageError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, which must be `least` or more."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}.")
    return number


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(f"{name} must be one of {quoted(allowed)}, not {value!r}.")
    return value


def byte_size(name: str, value: int | str) -> int:
    """A number of bytes, given as a number or as text such as "64MiB" or "1.5GB"."""
    if not isinstance(value, str):
        return whole(name, value)
    match = _SIZE.fullmatch(value)
    if not match:
        raise UsageError(f'{name} must be a size such as "64MiB" or "2GB", not {value!r}.')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return whole(name, int(float(number) * (1024 if binary else 1000) ** power))


def names(name: str, value: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """One name or several as a tuple without repeats."""
    if value is None:
        return None
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in found):
        raise UsageError(f"{name} must be a list of names, not {value!r}.")
    return tuple(dict.fromkeys(found))


def quoted(items: Iterable[str], most: int = 12) -> str:
    """Names for a message: quoted, with control characters escaped, and not too many."""
    return first_few(list(map(repr, items)), most) or "none"


def first_few(items: Sequence[object], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
