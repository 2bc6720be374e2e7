"""What a folder's own records say of its files: which are stale, and whether any are missing.

A folder that is converted whole gives its current files, or is refused. Files that the user names,
one by one or by a glob, are taken as named, with a warning.
"""

import os
import re
import sys
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from shardfmt.converters.files.bookkeeping import delta, logs
from shardfmt.converters.files.bookkeeping.unfinished import check_finished, check_series
from shardfmt.converters.files.recognise import format_by_ending
from shardfmt.errors import InputError, StorageError
from shardfmt.options import quoted
from shardfmt.storage import open_store
from shardfmt.storage.store import Store


class Log(NamedTuple):
    """One tool's way of recording which of a folder's files count."""

    name: str
    marker: str
    """A pattern for the names that show it, from the top of the folder that it covers."""
    current: Callable[[Store, list[str]], Iterable[str] | None]
    """Takes that folder and its files, and gives those that count; None if it is no such log.

    Raises `ValueError`, with the cause and a way out, if no choice of files gives the data.
    """


_LOGS = [
    Log("the Delta log", r"_delta_log/", delta.current_files),
    Log("the Iceberg metadata", r"metadata/[^/]+\.metadata\.json", logs.iceberg),
    Log("the Hudi timeline", r"\.hoodie/", logs.hudi),
    Log("the log of Spark's stream", r"_spark_metadata/", logs.spark_stream),
    Log("Databricks' commit files", r"_(started|committed)_\d+\Z", logs.databricks),
    Log("Hugging Face's state.json", r"state\.json\Z", logs.saved_dataset),
    Log("Hugging Face's dataset_info.json", r"dataset_info\.json\Z", logs.dataset_cache),
]
_LOG_FOLDERS = ("_delta_log", "metadata", ".hoodie", "_spark_metadata")
_INNER_FOLDER = re.compile(r"data|[^=]+=.*")
"""The names of folders that may lie inside a table: its partitions, and Iceberg's data."""


def current_files(given: str, names: list[str]) -> list[str]:
    """The files among `names` that the logs of the folder `given` call current.

    Raises `InputError` if the folder is incomplete, or if its files alone would give wrong rows.
    """
    top, inner = _table_around(given)
    if not inner:
        return _current(open_store(given), names)
    table = open_store(top)
    current = set(_current(table, table.files()))
    return [name for name in names if inner + name in current]


def warn_of_named(folder: Store, names: list[str], named: Collection[str]) -> None:
    """Warn if the files that the user `named`, among the folder's `names`, are stale or too few."""
    # The logs of folders that hold none of the named files are no concern.
    holders = {str(above) for name in named for above in PurePosixPath(name).parents}
    try:
        if stale := sorted(set(named).difference(_current(folder, names, holders))):
            raise InputError(
                f"The records of {folder.location} do not count {quoted(stale, 3)} among "
                "its data. To leave out such files, name the folder."
            )
        if len(named) > 1:
            check_series(folder, names, named)
        kinds = set(map(format_by_ending, named)) - {None}
        others = (name for name in set(names).difference(named) if not name.startswith((".", "_")))
        if kinds.isdisjoint(map(format_by_ending, others)):  # So the user wants all there is.
            check_finished(folder, names, named)
    except InputError as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"{cause}\nThe named files are converted all the same.", stacklevel=2)


def warn_of_local(paths: Iterable[str]) -> None:
    """`warn_of_named` for local files, without searching the folders that they happen to be in."""
    by_folder = defaultdict(list)
    for folder, name in map(os.path.split, paths):
        by_folder[folder or "."].append(name)
    by_top = defaultdict[str, list[str]](list)
    for folder, named in by_folder.items():
        top, inner = _table_around(folder)
        by_top[top if inner else folder] += [inner + name for name in named]
    for top, named in by_top.items():
        store = open_store(top)
        with suppress(OSError, StorageError):  # A file may be readable in a folder that is not.
            names = list(store.files()) if _is_table(store) else list(_near_files(store, top))
            warn_of_named(store, names, named)


def _near_files(store: Store, path: str) -> Iterator[str]:
    yield from os.listdir(path)
    for folder in ("_temporary", ".cache/huggingface/download"):
        yield from (f"{folder}/{name}" for name in store.child(folder).files())


def _current(folder: Store, files: Iterable[str], only: set[str] | None = None) -> list[str]:
    """The files that all logs count, or the logs of `only` these subfolders."""
    names = sorted(files)
    for log in _LOGS:
        marked = map(re.compile(rf"((?:[^/._][^/]*/)*?)(?:{log.marker})").match, names)
        for top in sorted({match[1] for match in marked if match}):
            if only is not None and (top.rstrip("/") or ".") not in only:
                continue
            inside = slice(bisect_left(names, top), bisect_left(names, top + chr(sys.maxunicode)))
            covered = folder.child(top.rstrip("/")) if top else folder
            kept = _read(log, covered, [name.removeprefix(top) for name in names[inside]])
            names[inside] = [top + name for name in kept]
    return names


def _read(log: Log, folder: Store, names: list[str]) -> list[str]:
    try:
        if (found := log.current(folder, names)) is None:
            return names
        if missing := sorted((current := set(found)).difference(names)):
            raise ValueError(f"lists {quoted(missing, 3)}, not found. Get a whole copy.")
    except ValueError as error:
        raise InputError(
            f"{folder.location}: {log.name} {error}\n"
            "To convert the files as they lie, name them with a glob."
        ) from None
    return sorted(current)


def _table_around(folder: str) -> tuple[str, str]:
    """The table that `folder` is a partition of, and the way down from there; else "" twice."""
    inner = ""
    while True:
        above, slash, name = folder.rstrip("/").rpartition("/")
        if not _INNER_FOLDER.fullmatch(name) or above.endswith(":/"):  # Or it is a bucket's name.
            break
        folder, inner = above or slash or ".", f"{name}/{inner}"
        if _is_table(open_store(folder)):
            return folder, inner
    return "", ""


def _is_table(folder: Store) -> bool:
    marker = re.compile("|".join(log.marker for log in _LOGS))
    with suppress(StorageError):  # It may not be ours to list.
        below = (f"{name}/{file}" for name in _LOG_FOLDERS for file in folder.child(name).files())
        return any(map(marker.match, below))
    return False
