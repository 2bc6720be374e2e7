"""Which of a folder's files are its data."""

import re
import warnings
from posixpath import basename, dirname, join

import msgspec

from shardfmt import options
from shardfmt.errors import InputError
from shardfmt.format.manifest import manifest_file
from shardfmt.storage.store import Store

COLUMNAR = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")

_DATA = (".jsonl", ".ndjson", *COLUMNAR)
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])")
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """The state.json of Hugging Face's `save_to_disk`."""

    files: list[_SavedFile] = msgspec.field(name="_data_files")


def data_files(folder: Store, names: list[str]) -> list[Store]:
    """Names that start with a dot or _ are tools' own files."""
    place = folder.location
    if manifest_file(1) in names:
        raise InputError(
            f"{place} is a shardfmt dataset already. To copy it, use `shardfmt merge`."
        )
    if "dataset_dict.json" in names:
        splits = sorted({dirname(name) for name in names if basename(name) == "state.json"})
        raise InputError(
            f"{place} holds the splits {options.quoted(splits)}. Convert each of these "
            "subfolders to a subfolder of the output."
        )
    visible = sorted(n for n in names if not any(p.startswith((".", "_")) for p in n.split("/")))
    visible = _without_leftovers(folder, visible)
    # Beside other data, .json files are metadata; alone, they are JSON Lines under another name.
    chosen = _ending_in(visible, _DATA) or _ending_in(visible, (".json",))
    if not chosen:
        raise InputError(
            f"{place} holds no files that end in {', '.join(_DATA)} or .json. "
            "Name the files themselves, or pass a glob."
        )
    if skipped := sorted(set(visible).difference(chosen)):
        _warn(
            f"Skipped in {place}, by their endings: {options.quoted(skipped, 5)}. "
            "Name a file to convert it."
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
    return [folder.child(name) for name in chosen]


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


def _ending_in(names: list[str], endings: tuple[str, ...]) -> list[str]:
    compressed = tuple(ending + more for ending in endings for more in _COMPRESSED)
    return [name for name in names if name.lower().endswith(endings + compressed)]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
