"""Which of a folder's files are its data."""

import re
import warnings
from collections import defaultdict
from posixpath import basename, dirname
from typing import NamedTuple

from shardfmt.converters.files.bookkeeping import current_files
from shardfmt.converters.files.bookkeeping.unfinished import check_finished, check_series
from shardfmt.converters.files.content import without_mark
from shardfmt.converters.files.recognise import format_by_ending
from shardfmt.converters.formats import all_formats
from shardfmt.converters.formats.format import Rank
from shardfmt.converters.options import Options
from shardfmt.errors import InputError
from shardfmt.format.manifest import manifest_file
from shardfmt.options import quoted
from shardfmt.storage import open_store
from shardfmt.storage.store import Store
from shardfmt.write.output import OUR_FILE

_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)
_OPENS_AN_OBJECT = re.compile(rb"\s*\{[ \t\r]*\n")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])")
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")
_DATASET_FILE = re.compile(rf"(?:^|/)(?:{OUR_FILE.pattern}|versions/\d{{6}}\.json)\Z")


class Listed(NamedTuple):
    """A file to convert."""

    store: Store
    """Opened at the file."""
    folder: Store | None = None
    """The folder that it lies in, if it may be the index of a dataset there."""
    is_named: bool = False
    """Whether the user chose this very file, and not the folder round it."""


def listed(folder: Store, name: str) -> Listed:
    if not is_index(name):
        return Listed(folder.child(name))
    return Listed(folder.child(name), folder.child(dirname(name)) if dirname(name) else folder)


def is_index(name: str) -> bool:
    """Whether a file has the name of some format's index."""
    return any(
        each.folder and each.folder.index == basename(name) for each in all_formats().values()
    )


def is_dataset_file(name: str) -> bool:
    """Shards are Arrow files, so an earlier conversion beside its sources would pass for data."""
    return _DATASET_FILE.search(name) is not None


def is_description(name: str, head: bytes) -> bool:
    """Whether a file is a .json that holds an object over several lines, as metadata does."""
    is_json = format_by_ending(name) == "json" and not is_index(name)
    return is_json and _OPENS_AN_OBJECT.match(without_mark(head)) is not None


def data_files(given: str, names: list[str], options: Options) -> list[Listed]:
    """The data among `names`, which are the files in the folder `given`."""
    folder = open_store(given)
    place = folder.location
    others = [name for name in names if not is_dataset_file(name)]
    if manifest_file(1) in names or (names and not others):
        raise InputError(
            f"{place} is a shardfmt dataset already. To copy it, use `shardfmt merge`."
        )
    if "dataset_dict.json" in names:
        splits = sorted({dirname(name) for name in names if basename(name) == "state.json"})
        raise InputError(
            f"{place} holds the splits {quoted(splits)}. Convert each of these "
            "subfolders to a subfolder of the output."
        )
    current = current_files(given, others)
    # Names that start with a dot or _ are tools' own files.
    visible = sorted(n for n in current if not any(p.startswith((".", "_")) for p in n.split("/")))
    chosen, accounted_for = _chosen(folder, visible, options.format)
    check_finished(folder, others, chosen)
    check_series(folder, others, chosen)
    if not chosen:
        raise InputError(
            f"{place} holds no files that end in .jsonl, .json, .parquet, .arrow, .tar, .csv, "
            ".txt or the like, and no MDS dataset. Name the files, or pass a glob or --format."
        )
    if skipped := sorted(set(visible).difference(chosen, accounted_for)):
        _warn(
            f"Skipped in {place}, by their endings: {quoted(skipped, 5)}. "
            "Name a file to convert it, or choose others with --format."
        )
    if len(splits := sorted({m[1] for name in chosen if (m := _SPLIT.search(name.lower()))})) > 1:
        _warn(f"{place} seems to hold the splits {quoted(splits)}, and they are being joined.")
    if keys := sorted({key for name in chosen for key in _PARTITION.findall(name)}):
        _warn(
            f"The folders in {place} are named by {quoted(keys)}, which is not made a "
            "column. To keep it, convert an Arrow table that has it, such as the one that "
            "pyarrow.parquet.read_table gives for plain Parquet files."
        )
    return [listed(folder, name) for name in chosen]


def _chosen(folder: Store, names: list[str], asked: str | None) -> tuple[list[str], list[str]]:
    """The files to read, and the others that the indexes among those account for."""
    formats = all_formats()
    names = [name for name in names if not _is_note(name)]
    kinds = {name: kind for name in names if (kind := format_by_ending(name))}
    best = min((formats[kind].rank for kind in kinds.values()), default=Rank.TEXT)
    for kind, format in formats.items():
        if format.folder and (asked == kind if asked else format.rank < best):
            indexes, parts = format.folder.find(folder, names)
            if indexes:
                return indexes, parts
    if asked:
        return _of_format(names, kinds, asked), []
    ranked = defaultdict(list)
    for name, kind in kinds.items():
        ranked[formats[kind].rank].append(name)
    chosen, rival = ranked.pop(best, []), min(ranked, default=Rank.TEXT)
    may_give_way = best == Rank.DOCUMENTS and rival != Rank.TEXT
    if may_give_way and all(is_description(name, folder.read(name, 0, 64)) for name in chosen):
        return ranked[rival], []
    return chosen, []


def _of_format(names: list[str], kinds: dict[str, str], asked: str) -> list[str]:
    """The files with the format's endings, or all if none has them."""
    alike = ("jsonl", "json") if asked in ("jsonl", "json") else ()
    for wanted in ((asked,), alike):
        if found := [name for name in names if kinds.get(name) in wanted]:
            return found
    layout = all_formats()[asked].folder
    return [name for name in names if layout is None or name == layout.index]


def _is_note(name: str) -> bool:
    return format_by_ending(name) in (None, "text") and bool(_NOTES.fullmatch(basename(name)))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
