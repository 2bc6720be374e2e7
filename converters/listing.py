"""The files that a path, folder, glob or URL names, in a fixed order.

A name that exists is taken literally, even if it looks like a pattern.
"""

import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from shardfmt.converters.folders import data_files
from shardfmt.errors import DeniedError, InputError, NotFoundError
from shardfmt.storage import open_store
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

_WILDCARD = re.compile(r"[*?\[]")


def list_files(given: str, out: Store) -> list[Store]:
    """A store at each file, and at least one. What lies in `out` is not part of a folder."""
    store = open_store(given)
    files = _remote(given, store, out) if store.is_remote else _local(store.location, out)
    if not files:
        raise InputError(f"{store.location}: no such file or folder. Check the path.")
    return files


def _local(given: str, out: Store) -> list[Store]:
    path = os.path.expanduser(given)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    output = Path(out.location).expanduser().resolve()
    files: list[Store] = []
    for match in matches:
        store = LocalStore(match)
        if os.path.isfile(match):
            files.append(store)
        elif not os.path.isdir(match):
            raise InputError(f"{match} is a pipe, a device or a broken link. Pass a file.")
        elif match == path or "**" not in path:  # That matches the files in its folders too.
            names = [
                n for n in store.files() if not Path(match, n).resolve().is_relative_to(output)
            ]
            files += data_files(store, names)
    return files


def _remote(given: str, store: Store, out: Store) -> list[Store]:
    try:
        store.size("")
        return [store]
    except (NotFoundError, DeniedError) as error:
        try:
            output = out.location.rstrip("/") + "/"
            names = [name for name in store.files() if not store.locate(name).startswith(output)]
        except DeniedError:
            raise error from None
    if names:
        return data_files(store, names)
    if not (wildcard := _WILDCARD.search(given)):
        return []
    cut = given.rindex("/", 0, wildcard.start())
    folder, pattern = open_store(given[:cut]), given[cut + 1 :].split("/")
    return [folder.child(n) for n in sorted(folder.files()) if _matches(n.split("/"), pattern)]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As `glob` matches paths, with ** for any folders, and no wildcard for a leading dot."""
    if not parts or not pattern:
        return not parts and not pattern
    if parts[0].startswith(".") and not pattern[0].startswith("."):
        return pattern[0] == "**" and _matches(parts, pattern[1:])
    if pattern[0] == "**":
        rests = [(parts, pattern[1:]), (parts[1:], pattern), (parts[1:], pattern[1:])]
        return any(_matches(*rest) for rest in rests)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
