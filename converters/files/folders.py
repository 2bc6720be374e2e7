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
from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.converters.options import Options
from shardfmt.errors import InputError
from shardfmt.format.manifest import manifest_file
from shardfmt.options import quoted
from shardfmt.storage import open_store
from shardfmt.storage.store import Store
from shardfmt.write.output import OUR_FILE

MEDIA = "media"
"""The format whose samples are put together from several of a folder's files."""

_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)
# Not all names that start with _, as cameras give such names to pictures.
_SYSTEMS_OWN = re.compile(
    r"(^|/)(\.|(__|@eaDir)[^/]*/|(thumbs\.db|desktop\.ini|_SUCCESS)\Z)", re.IGNORECASE
)
_OPENS_AN_OBJECT = re.compile(rb"\s*\{[ \t\r]*\n")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])")
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")
_DATASET_FILE = re.compile(rf"(?:^|/)(?:{OUR_FILE.pattern}|versions/\d{{6}}\.json)\Z")


class Listed(NamedTuple):
    """A file to convert, or a folder of media."""

    store: Store
    """Opened at the file, or at that folder."""
    folder: Store | None = None
    """The folder that it lies in, if files beside it may be needed."""
    is_named: bool = False
    """Whether the user chose this very file, and not the folder round it."""
    members: list[str] | None = None
    """The files in a folder of media."""


def listed(folder: Store, name: str, options: Options) -> Listed:
    if not needs_folder(name, options):
        return Listed(folder.child(name))
    return Listed(folder.child(name), folder.child(dirname(name)) if dirname(name) else folder)


def needs_folder(name: str, options: Options) -> bool:
    """Whether a file may be read together with others that lie beside it."""
    return is_index(name) or format_by_ending(name) == "tokens" or options.format == MEDIA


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
            f"{place} is a shardfmt dataset already, or holds some. To rewrite one, name its own "
            "folder with a closing slash, and pass no --format."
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
    asked = options.format or ("tokens" if options.token_type else None)
    chosen, accounted_for = _chosen(folder, visible, asked)
    members = sorted(name for name in current if not _SYSTEMS_OWN.search(name))
    if asked == MEDIA or (not asked and _is_mainly_media(members, chosen)):
        check_finished(folder, others, members)
        return [Listed(folder, members=members)]
    check_finished(folder, others, chosen)
    check_series(folder, others, chosen)
    if not chosen:
        raise InputError(
            f"{place} holds no files that end in .jsonl, .json, .parquet, .arrow, .tar, .csv, "
            ".txt or the like, no media and no MDS dataset. Name the files, or pass a glob or "
            "--format."
        )
    if skipped := sorted(set(visible).difference(chosen, accounted_for)):
        advice = "Name a file to convert it, or choose others with --format."
        if any(kind_of(name) or format_by_ending(name) == "tar" for name in skipped):
            advice += " To embed images, audio or tars in their metadata, pass --format media."
        _warn(f"Skipped in {place}, by their endings: {quoted(skipped, 5)}. {advice}")
    if len(splits := sorted({m[1] for name in chosen if (m := _SPLIT.search(name.lower()))})) > 1:
        _warn(f"{place} seems to hold the splits {quoted(splits)}, and they are being joined.")
    if keys := sorted({key for name in chosen for key in _PARTITION.findall(name)}):
        _warn(
            f"The folders in {place} are named by {quoted(keys)}, which is not made a "
            "column. To keep it, convert an Arrow table that has it, such as the one that "
            "pyarrow.parquet.read_table gives for plain Parquet files."
        )
    return [listed(folder, name, options) for name in chosen]


def _is_mainly_media(names: list[str], chosen: list[str]) -> bool:
    """Whether a folder has media and no other data, but for a few arrays such as `mean.npy`."""
    has_records = any(format_by_ending(name) != "tokens" for name in chosen)
    return not has_records and sum(kind_of(name) is not None for name in names) > len(chosen)


def data_among(folder: Store, names: list[str]) -> list[str]:
    """The files among `names` that count as the folder's data: those of the first `Rank`."""
    return _chosen(folder, names, None)[0]


def _chosen(folder: Store, names: list[str], asked: str | None) -> tuple[list[str], list[str]]:
    """The files to read, and the others that the indexes among those account for."""
    formats = all_formats()
    names = [name for name in names if not is_note(name)]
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
    may_give_way = best == Rank.DOCUMENTS and rival < Rank.TEXT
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


def is_note(name: str) -> bool:
    return format_by_ending(name) in (None, "text") and bool(_NOTES.fullmatch(basename(name)))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
