"""Places that hold files: local folders, S3, web servers and fsspec's stores."""

import os
import re
from urllib.parse import unquote, urlsplit

from shardfmt.errors import UsageError
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def open_store(location: Location, split: str | None = None) -> Store:
    """The store at a folder or URL, or at a split in it. Nothing is read or created yet."""
    if split is not None:
        return open_store(location).child(split)
    path = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not path:
        raise UsageError(f"Expected a path or a URL, not {location!r}.")
    if re.match(r"(s3|https?|gs):/[^/]", path):
        raise UsageError("A URL needs two slashes. A pathlib.Path drops one: pass it as a str.")
    match = _SCHEME.match(path)
    scheme = match[1].lower() if match else None
    # Imported here, so that local work does not wait for network libraries to load.
    if scheme is None:
        return LocalStore(path)
    if scheme == "file":
        return LocalStore(unquote(urlsplit(path).path))
    if scheme in ("s3", "s3a"):
        from shardfmt.storage.s3 import S3Store

        return S3Store(path)
    if scheme in ("http", "https"):
        from shardfmt.storage.http import HttpStore

        return HttpStore(path)
    from shardfmt.storage.fsspec import FsspecStore

    return FsspecStore(path)
