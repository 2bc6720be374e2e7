"""Recognising the sources that a user's argument names."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardfmt.converters import arrow
from shardfmt.converters.folders import COLUMNAR
from shardfmt.converters.jsonl import JsonLines
from shardfmt.converters.listing import list_files
from shardfmt.converters.parquet import parquet_file
from shardfmt.converters.source import File, Source
from shardfmt.errors import UsageError
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store


def find_sources(source: Any, out: Store) -> list[Source]:
    """The sources in a path, glob, folder, URL or Arrow table, or in a list of these."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        return [arrow.Table(pa.table(source))]
    if isinstance(source, str | os.PathLike):
        files = list_files(os.fspath(source), out)
        return list(map_ahead(_recognise, files, files[0].is_remote))
    if isinstance(source, Sequence | Iterator) and not isinstance(source, bytes):
        if found := [each for item in source for each in find_sources(item, out)]:
            return found
        raise UsageError("The list of sources is empty.")
    raise UsageError(
        "A source must be a path, a glob, an Arrow table or a list of these, not a "
        f"{type(source).__name__}. Turn a data frame into a table with pyarrow.table(). "
        "To write Python records, use shardfmt.Writer."
    )


def _recognise(store: Store) -> Source:
    file = File(store, store.size(""))
    head = store.read("", 0, min(8, file.size))
    if head.startswith(b"PAR1"):
        return parquet_file(file)
    if head.startswith(b"ARROW1"):
        return arrow.ipc_file(file)
    if head.startswith(b"\xff\xff\xff\xff"):
        return arrow.ipc_stream(file)
    if file.shown.lower().endswith(COLUMNAR) and not head.lstrip().startswith(b"{"):
        raise arrow.unreadable(file, ValueError("it does not start as Parquet or Arrow does."))
    if not file.size:
        warnings.warn(f"{file.shown} is empty.", stacklevel=2)
    return JsonLines(file, head)
