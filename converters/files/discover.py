"""The sources that a user's argument names."""

import os
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardfmt.converters.files.bookkeeping import warn_of_local
from shardfmt.converters.files.content import HEAD_SIZE, Content
from shardfmt.converters.files.folders import Listed, is_description
from shardfmt.converters.files.listing import list_files, media_together
from shardfmt.converters.files.pipes import piped_file
from shardfmt.converters.files.recognise import format_of, sources_in, stem_of
from shardfmt.converters.formats.arrow.expansion import check_depth
from shardfmt.converters.formats.arrow.table import TableSource
from shardfmt.converters.formats.media.source import sources_among
from shardfmt.converters.formats.token_files.source import INDEX, each_corpus_once
from shardfmt.converters.options import Options
from shardfmt.converters.source import Source, probe
from shardfmt.errors import InputError, UsageError
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store


def find_sources(source: Any, out: Store, options: Options) -> list[Source]:
    """The sources in a path, glob, folder, URL, pipe or Arrow table, or in a list of these."""
    sources: list[Source] = []
    named: list[Store] = []
    items = _items(source)
    if together := media_together(items, options):
        return _in_files([together], options)
    for item in items:
        if isinstance(item, pa.Table):
            sources.append(TableSource(item))
        elif _is_pipe(item):
            file = piped_file(item)
            sources += _read(Content.of(file, file.store.read("", 0, HEAD_SIZE)), options)
        else:
            files = list_files(item, out, options)
            sources += _in_files(files, options)
            named += [listed.store for listed in files if listed.is_named]
    # All together, since a shell hands over the matches of a glob one by one.
    warn_of_local(store.location for store in named if isinstance(store, LocalStore))
    return each_corpus_once(sources)


def _items(source: Any) -> list[Any]:
    """Tables, and paths as text."""
    if isinstance(source, pa.Table | pa.RecordBatch):
        check_depth(source.schema)
        return [pa.table(source)]
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, Sequence | Iterator) and not isinstance(source, bytes):
        if found := [each for item in source for each in _items(item)]:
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


def _in_files(files: list[Listed], options: Options) -> list[Source]:
    def find(listed: Listed) -> tuple[Sequence[Source], bool]:
        if listed.members is not None:
            return sources_among(listed.store, listed.members, options), False
        file, head = probe(listed.store, HEAD_SIZE)
        describes = not options.format and is_description(file.shown, head)
        return _read(Content.of(file, head, listed.folder), options), describes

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
        if not name.endswith(INDEX) and (first := firsts.setdefault(stem_of(name), name)) != name:
            warnings.warn(
                f"{first} and {name} are both converted. If they hold the same records, name "
                "only one kind, with a glob.",
                stacklevel=2,
            )
            return


def _read(content: Content, options: Options) -> Sequence[Source]:
    return sources_in(content, options.format or format_of(content, options), options)
