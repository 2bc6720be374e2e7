"""Finding the sources that a user's argument names, in a fixed order."""

import glob
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardfmt import options
from shardfmt.converters import arrow
from shardfmt.converters.jsonl import JsonLines
from shardfmt.converters.parquet import parquet_file
from shardfmt.converters.source import File, Source
from shardfmt.errors import InputError, UsageError
from shardfmt.storage import open_store

_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")
_DATA = (".jsonl", ".ndjson", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")


def find_sources(source: Any, out: str) -> list[Source]:
    """The sources in a path, glob, folder or Arrow table, or in a list of these."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        return [arrow.Table(pa.table(source))]
    if isinstance(source, str | os.PathLike):
        return [_recognise(file) for file in _files(os.fspath(source), out)]
    if isinstance(source, Sequence | Iterator) and not isinstance(source, bytes):
        if found := [each for item in source for each in find_sources(item, out)]:
            return found
        raise UsageError("The list of sources is empty.")
    raise UsageError(
        "A source must be a path, a glob, an Arrow table or a list of these, not a "
        f"{type(source).__name__}. To write Python records, use shardfmt.Writer."
    )


def _recognise(file: File) -> Source:
    head = file.store.read(file.name, 0, 8) if file.size else b""
    if head.startswith(b"PAR1"):
        return parquet_file(file)
    if head.startswith(b"ARROW1"):
        return arrow.ipc_file(file)
    if head.startswith(b"\xff\xff\xff\xff"):
        return arrow.ipc_stream(file)
    if file.name.lower().endswith(_DATA[2:]) and not head.lstrip().startswith(b"{"):
        raise arrow.unreadable(file, ValueError("it does not start as Parquet or Arrow does."))
    return JsonLines(file, head)


def _files(given: str, out: str) -> list[File]:
    open_store(given)  # Refuses what is not a local path.
    path = os.path.expanduser(given)
    # A path that exists is taken literally, even if it looks like a pattern.
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:
        raise InputError(f"{given}: no such file or folder. Check the path.")
    if "**" in path and not os.path.exists(path):  # It matches the files in its folders too.
        matches = [match for match in matches if not os.path.isdir(match)]
    paths = [each for match in matches for each in _expand(match, out)]
    return [
        File(open_store(os.path.dirname(p) or "."), os.path.basename(p), os.path.getsize(p), p)
        for p in paths
    ]


def _expand(path: str, out: str) -> list[str]:
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise InputError(f"{path} is a pipe, a device or a broken link. Save the data to a file.")
    output = Path(out).expanduser().resolve()
    inside = [
        name
        for name in open_store(path).files()
        if not Path(path, name).resolve().is_relative_to(output)
    ]
    return [os.path.join(path, name) for name in _data_files(path, inside)]


def _data_files(folder: str, names: list[str]) -> list[str]:
    """The data among a folder's files. Names that start with a dot or _ are tools' own files."""
    visible = sorted(n for n in names if not any(p.startswith((".", "_")) for p in n.split("/")))
    # Beside other data, .json files are metadata; alone, they are JSON Lines under another name.
    chosen = _ending_in(visible, _DATA) or _ending_in(visible, (".json",))
    if not chosen:
        raise InputError(
            f"{folder} holds no files that end in {', '.join(_DATA)} or .json. "
            "Name the files themselves, or pass a glob."
        )
    if skipped := sorted(set(visible).difference(chosen)):
        warnings.warn(
            f"Skipped in {folder}, by their endings: {options.quoted(skipped, 5)}. "
            "Name a file to convert it.",
            stacklevel=2,
        )
    return chosen


def _ending_in(names: list[str], endings: tuple[str, ...]) -> list[str]:
    compressed = tuple(ending + more for ending in endings for more in _COMPRESSED)
    return [name for name in names if name.lower().endswith(endings + compressed)]
