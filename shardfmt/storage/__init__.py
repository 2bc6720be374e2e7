"""Places that hold files."""

import os
import re

from shardfmt.errors import UsageError
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def open_store(location: Location) -> Store:
    """The store at a folder. Nothing is read or created yet."""
    path = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not path:
        raise UsageError(f"Expected a path, not {location!r}.")
    if scheme := _SCHEME.match(path):
        raise UsageError(f"{scheme[0]} is not supported. Pass a local path.")
    return LocalStore(path)
