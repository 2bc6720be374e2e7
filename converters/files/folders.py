"""Which of a folder's files are its data."""

import re
import warnings
from posixpath import basename, dirname, join
from typing import NamedTuple

import msgspec

from shardfmt import options
from shardfmt.converters.files.recognise import format_by_ending, is_mds_shard
from shardfmt.converters.formats.mds.index import INDEX_FILE
from shardfmt.converters.reading import Reading
from shardfmt.errors import InputError
from shardfmt.format.manifest import manifest_file
from shardfmt.storage.store import Store
from shardfmt.write.output import OUR_FILE

# A folder's data is in the first of these groups that it has. The others are labels and notes.
_RANKED = (("jsonl", "parquet", "arrow"), ("mds",), ("json",), ("tar",), ("csv", "tsv"), ("text",))
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)
_OPENS_AN_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{[ \t\r]*\n")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])")
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")
_DATASET_FILE = re.compile(rf"(?:^|/)(?:{OUR_FILE.pattern}|versions/\d{{6}}\.json)\Z")


class Listed(NamedTuple):
    store: Store
    """Opened at the file."""
    folder: Store | None = None
    """The folder of an index.json, which may be that of an MDS dataset."""


def listed(folder: Store, name: str) -> Listed:
    if basename(name) != INDEX_FILE:
        return Listed(folder.child(name))
    return Listed(folder.child(name), folder.child(dirname(name)) if dirname(name) else folder)


def is_dataset_file(name: str) -> bool:
    """Shards are Arrow files, so an earlier conversion beside its sources would pass for data."""
    return _DATASET_FILE.search(name) is not None


def is_description(name: str, head: bytes) -> bool:
    """Whether a file is a .json that holds an object over several lines, as metadata does."""
    is_json = format_by_ending(name) == "json" and basename(name) != INDEX_FILE
    return is_json and _OPENS_AN_OBJECT.match(head) is not None


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """The state.json of Hugging Face's `save_to_disk`."""

    files: list[_SavedFile] = msgspec.field(name="_data_files")


def data_files(folder: Store, names: list[str], reading: Reading) -> list[Listed]:
    """Names that start with a dot or _ are tools' own files."""
    place = folder.location
    others = [name for name in names if not is_dataset_file(name)]
    if manifest_file(1) in names or (names and not others):
        raise InputError(
            f"{place} is a shardfmt dataset already. To copy it, use `shardfmt merge`."
        )
    if "dataset_dict.json" in names:
        splits = sorted({dirname(name) for name in names if basename(name) == "state.json"})
        raise InputError(
            f"{place} holds the splits {options.quoted(splits)}. Convert each of these "
            "subfolders to a subfolder of the output."
        )
    visible = sorted(n for n in others if not any(p.startswith((".", "_")) for p in n.split("/")))
    visible = _without_leftovers(folder, visible)
    if not (chosen := _chosen(folder, visible, reading)):
        raise InputError(
            f"{place} holds no files that end in .jsonl, .json, .parquet, .arrow, .tar, .csv, "
            ".txt or the like, and no MDS dataset. Name the files, or pass a glob or --format."
        )
    if skipped := sorted(set(visible).difference(chosen, _parts_of_mds(chosen, visible))):
        _warn(
            f"Skipped in {place}, by their endings: {options.quoted(skipped, 5)}. "
            "Name a file to convert it, or choose others with --format."
        )
    if len(splits := sorted({m[1] for name in chosen if (m := _SPLIT.search(name.lower()))})) > 1:
        _warn(
            f"{place} seems to hold the splits {options.quoted(splits)}, and they are being joined."
        )
    if keys := sorted({key for name in chosen for key in _PARTITION.findall(name)}):
        _warn(
            f"The folders in {place} are named by {options.quoted(keys)}, which is not made a "
            "column. To keep it, convert the table that pyarrow.parquet.read_table gives."
        )
    return [listed(folder, name) for name in chosen]


def _without_leftovers(folder: Store, names: list[str]) -> list[str]:
    """Beside a saved Hugging Face dataset lie caches and older saves, which repeat its rows."""
    for state in [name for name in names if basename(name) == "state.json"]:
        try:
            saved = msgspec.json.decode(folder.read(state), type=_SavedState)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        listed = {join(dirname(state), basename(file.filename)) for file in saved.files}
        names = sorted(listed.union(name for name in names if dirname(name) != dirname(state)))
    return names


def _chosen(folder: Store, names: list[str], reading: Reading) -> list[str]:
    names = [name for name in names if not _is_note(name)]
    kinds = {name: format_by_ending(name) for name in names}
    kinds |= dict.fromkeys(_mds_indexes(names), "mds")
    if reading.format:
        alike = ("jsonl", "json") if reading.format in ("jsonl", "json") else ()
        for wanted in ((reading.format,), alike):
            if found := [name for name in names if kinds[name] in wanted]:
                return found
        return [name for name in names if reading.format != "mds" or name == INDEX_FILE]
    groups = [found for group in _RANKED if (found := [n for n in names if kinds[n] in group])]
    has_rival = len(groups) > 1 and kinds[groups[0][0]] == "json" and kinds[groups[1][0]] != "text"
    if has_rival and all(is_description(name, folder.read(name, 0, 64)) for name in groups[0]):
        return groups[1]
    return groups[0] if groups else []


def _is_note(name: str) -> bool:
    return format_by_ending(name) in (None, "text") and bool(_NOTES.fullmatch(basename(name)))


def _mds_indexes(names: list[str]) -> list[str]:
    """An index at the top covers the folders below it, as `merge_index` writes it."""
    holders = {dirname(name) for name in names if is_mds_shard(name)}
    prefixes = sorted(n.removesuffix(INDEX_FILE) for n in names if basename(n) == INDEX_FILE)
    outermost: list[str] = []
    for prefix in prefixes if holders else ():
        is_inner = outermost and prefix.startswith(outermost[-1])
        if not is_inner and any(f"{holder}/".startswith(prefix) for holder in holders):
            outermost.append(prefix)
    return [prefix + INDEX_FILE for prefix in outermost]


def _parts_of_mds(chosen: list[str], names: list[str]) -> list[str]:
    if not set(chosen).intersection(_mds_indexes(names)):
        return []
    return [name for name in names if is_mds_shard(name) or basename(name) == INDEX_FILE]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
