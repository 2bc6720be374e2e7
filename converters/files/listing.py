"""The files that a path, folder, glob or URL names, in a fixed order.

A name that exists is taken literally, even if it looks like a pattern.
"""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shardfmt.converters.files.bookkeeping import warn_of_named
from shardfmt.converters.files.folders import (
    MEDIA,
    Listed,
    data_files,
    is_dataset_file,
    listed,
    needs_folder,
)
from shardfmt.converters.formats import all_formats
from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.converters.formats.media.splits import shared_levels
from shardfmt.converters.formats.token_files.source import DATA, INDEX
from shardfmt.converters.options import Options
from shardfmt.errors import DeniedError, InputError, NotFoundError
from shardfmt.storage import open_store
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def list_files(given: str, out: Store, options: Options) -> list[Listed]:
    """The files that `given` names, of which there is at least one.

    A search of a folder passes over what lies in `out`.
    """
    store = open_store(given)
    if store.is_remote:
        files = _remote(given, store, out, options)
    else:
        files = _local(store.location, out, options)
    if not files and (numbers := _RANGE.search(given)):
        first, last = numbers.groups()
        for number in range(int(first), int(last) + 1):
            name = f"{given[: numbers.start()]}{number:0{len(first)}}{given[numbers.end() :]}"
            files += list_files(name, out, options)
    if not files and open_store(given + INDEX).exists(""):  # Megatron names a corpus by its prefix.
        files = list_files(given + DATA, out, options)
    if not files:
        raise InputError(f"{store.location}: no such file or folder. Check the path.")
    return files


def media_together(paths: Sequence[Any], options: Options) -> Listed | None:
    """Files that are all media, as one folder's members, so that their folders can be classes."""
    are_media = all(isinstance(path, str) and kind_of(path) for path in paths)
    if not paths or not are_media or options.format not in (None, MEDIA):
        return None
    if any(_WILDCARD.search(path) or _RANGE.search(path) for path in paths):
        if not all(map(os.path.isfile, paths)):
            return None
    elif any(map(os.path.isdir, paths)):
        return None
    paths = [path if "://" in path else os.path.abspath(os.path.expanduser(path)) for path in paths]
    top = paths[0].split("/")[: shared_levels([path.split("/")[:-1] for path in paths])]
    if len(top) < 3 and any("://" in path for path in paths):  # They lie on several servers.
        return None
    names = ["/".join(path.split("/")[len(top) :]) for path in paths]
    return Listed(open_store("/".join(top) or "/"), members=names)


def _one_file(given: str, store: Store, options: Options) -> Listed:
    folder, slash, name = given.rpartition("/")
    beside = open_store(folder or slash or ".") if needs_folder(name, options) else None
    return Listed(store, beside, is_named=True)


def _local(given: str, out: Store, options: Options) -> list[Listed]:
    path = os.path.expanduser(given)
    matches = [path] if os.path.exists(path) else _local_matches(path)
    if together := media_together(matches, options):
        return [together]
    output = Path(out.location).expanduser().resolve()
    files: list[Listed] = []
    for match in matches:
        store = LocalStore(match)
        if os.path.isfile(match):
            files.append(_one_file(match, store, options))
        elif not os.path.isdir(match):
            raise InputError(f"{match} is a pipe, a device or a broken link. Pass a file.")
        else:
            names = [
                n for n in store.files() if not Path(match, n).resolve().is_relative_to(output)
            ]
            files += data_files(match, names, options)
    return files


def _local_matches(pattern: str) -> list[str]:
    """Datasets that lie among the sources are passed over, unless nothing else matches."""
    matches = sorted(glob.glob(pattern, recursive=True))
    if "**" in pattern:  # That matches the files in its folders too.
        matches = [match for match in matches if not os.path.isdir(match)]
    return [match for match in matches if not _is_dataset(match)] or matches


def _is_dataset(path: str) -> bool:
    return all(map(is_dataset_file, LocalStore(path).files() if os.path.isdir(path) else [path]))


def _remote(given: str, store: Store, out: Store, options: Options) -> list[Listed]:
    layout = all_formats()[options.format].folder if options.format else None
    if layout:  # So it need not be listed.
        with suppress(DeniedError):
            if store.exists(layout.index):
                return [listed(store, layout.index, options)]
    try:
        store.size("")
        return [_one_file(given, store, options)]
    except (NotFoundError, DeniedError) as error:
        try:
            output = out.location.rstrip("/") + "/"
            names = [name for name in store.files() if not store.locate(name).startswith(output)]
        except DeniedError:
            if _RANGE.search(given):
                return []
            raise error from None
    if names:
        return data_files(given, names, options)
    if not (wildcard := _WILDCARD.search(given)):
        return []
    cut = given.rindex("/", 0, wildcard.start())
    folder, pattern = open_store(given[:cut]), given[cut + 1 :].split("/")
    names = sorted(folder.files())
    matches = [name for name in names if _matches(name.split("/"), pattern)]
    warn_of_named(folder, names, matches)
    if matches and all(map(kind_of, matches)) and options.format in (None, MEDIA):
        return [Listed(folder, members=matches)]
    data = [name for name in matches if not is_dataset_file(name)] or matches
    return [listed(folder, name, options) for name in data]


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
