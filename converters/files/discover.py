"""The sources that a user's argument names."""

import os
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardfmt.converters.files.folders import Listed, is_description
from shardfmt.converters.files.listing import list_files
from shardfmt.converters.files.opening import HEAD_SIZE, Content
from shardfmt.converters.files.pipes import piped_file
from shardfmt.converters.files.recognise import format_of, stem_of
from shardfmt.converters.formats.arrow import ipc as arrow
from shardfmt.converters.formats.arrow.expansion import check_depth
from shardfmt.converters.formats.arrow.parquet import parquet_file
from shardfmt.converters.formats.csv.source import delimited
from shardfmt.converters.formats.json.document import json_document
from shardfmt.converters.formats.json.lines import json_lines
from shardfmt.converters.formats.mds.source import mds_dataset
from shardfmt.converters.formats.tar.source import web_dataset
from shardfmt.converters.formats.text import plain_text
from shardfmt.converters.reading import Reading
from shardfmt.converters.source import Source, probe
from shardfmt.errors import InputError, UsageError
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store

_DEFAULT = Reading()

_BINARY_READERS: dict[str, Callable[[Content, Reading], Source]] = {
    "parquet": parquet_file,
    "arrow": arrow.ipc,
    "tar": web_dataset,
}
_TEXT_READERS: dict[str, Callable[[Content, Reading], Source]] = {
    "jsonl": json_lines,
    "json": json_document,
    "csv": lambda content, reading: delimited(content, reading, ","),
    "tsv": lambda content, reading: delimited(content, reading, "\t"),
    "text": plain_text,
}


def find_sources(source: Any, out: Store, reading: Reading = _DEFAULT) -> list[Source]:
    """The sources in a path, glob, folder, URL, pipe or Arrow table, or in a list of these."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        check_depth(source.schema)
        return [arrow.Table(pa.table(source))]
    if isinstance(source, str | os.PathLike):
        if _is_pipe(path := os.fspath(source)):
            file = piped_file(path)
            return _read_as(Content.of(file, file.store.read("", 0, HEAD_SIZE)), None, reading)
        return _in_files(list_files(path, out, reading), reading)
    if isinstance(source, Sequence | Iterator) and not isinstance(source, bytes):
        if found := [each for item in source for each in find_sources(item, out, reading)]:
            return found
        raise UsageError("The list of sources is empty.")
    raise UsageError(
        "A source must be a path, a glob, an Arrow table or a list of these, not a "
        f"{type(source).__name__}. Turn a data frame into a table with pyarrow.table(). "
        "To write Python records, use shardfmt.Writer."
    )


def _is_pipe(path: str) -> bool:
    if path == "/dev/stdin":  # Even if it is a file, since a worker has its own of that name.
        return True
    with suppress(OSError, ValueError):
        return stat.S_ISFIFO(os.stat(path).st_mode)
    return path == "-"


def _in_files(files: list[Listed], reading: Reading) -> list[Source]:
    def find(listed: Listed) -> tuple[list[Source], bool]:
        file, head = probe(listed.store, HEAD_SIZE)
        describes = not reading.format and is_description(file.shown, head)
        return _read_as(Content.of(file, head), listed.folder, reading), describes

    found = list(map_ahead(find, files, files[0].store.is_remote))
    lone = [listed.store for listed, (_, flag) in zip(files, found, strict=True) if flag]
    if 0 < len(lone) < len(files):
        raise InputError(
            f"{lone[0].location} is one JSON object, unlike the files beside it, so it may "
            "be metadata. Name the data files, or pass --format json to take them all."
        )
    _warn_of_copies(files)
    return [source for sources, _ in found for source in sources]


def _warn_of_copies(files: list[Listed]) -> None:
    """Unpacking a file, or saving it in another format, often leaves both side by side."""
    firsts: dict[str, str] = {}
    for name in (listed.store.location for listed in files):
        if (first := firsts.setdefault(stem_of(name), name)) != name:
            warnings.warn(
                f"{first} and {name} are both converted. If they hold the same records, name "
                "only one kind, with a glob.",
                stacklevel=2,
            )
            return


def _read_as(content: Content, folder: Store | None, reading: Reading) -> list[Source]:
    name, kind = content.file.shown, reading.format or format_of(content, reading)
    if kind == "mds":
        if folder is None:
            raise InputError(f"{name}: MDS is read by its folder or its index.json. Name that.")
        return mds_dataset(content.file, folder, reading) or [arrow.Table(pa.table({}))]
    if kind in _BINARY_READERS:
        return [_BINARY_READERS[kind](content, reading)]
    if not content.file.size:
        warnings.warn(f"{name} is empty.", stacklevel=2)
    return [_TEXT_READERS[kind](content.as_text(reading.encoding), reading)]
