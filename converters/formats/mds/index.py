"""The index.json of an MDS dataset, checked before any of it is used."""

import re
from posixpath import basename, dirname
from typing import Annotated

import msgspec

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.mds.values import encoding_named
from shardfmt.converters.source import File, probe
from shardfmt.errors import InputError
from shardfmt.format import types
from shardfmt.storage.store import Store

INDEX_FILE = "index.json"

_LARGEST_INDEX = 2**28
_COMPRESSIONS = ("br", "bz2", "gz", "snappy", "zstd")
_SIGNS = re.compile(
    rb'\s*\{\s*("version"\s*:\s*\d+\s*,\s*)?"shards"\s*:\s*\[\s*(\]|\{.*"column_)', re.S
)
_SHARD = re.compile(r"\.mds(\.\w+)?$")
_OUTSIDE = re.compile(r"^[/~]|(^|/)(\.|%2e){2}(/|$)|[\\:\0]|^$", re.IGNORECASE)


class Stored(msgspec.Struct, frozen=True):
    """A shard's file, as the index describes it."""

    basename: str
    bytes: Annotated[int, msgspec.Meta(ge=0, le=2**32)]
    hashes: dict[str, str] = {}


class MdsShard(msgspec.Struct, frozen=True):
    """A shard's entry in the index."""

    format: str
    samples: Annotated[int, msgspec.Meta(ge=0, le=2**26)]
    raw_data: Stored
    zip_data: Stored | None = None
    compression: str | None = None
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[int | None] = []

    @property
    def codec(self) -> str | None:
        return self.compression.partition(":")[0] if self.compression else None


class _Index(msgspec.Struct):
    version: int
    shards: list[MdsShard]


def is_mds_file(content: Content, suggested: str | None) -> bool:
    """Whether it is an index, or a shard that was named in place of its index."""
    name, head = content.file.shown, content.head()
    if name.endswith(INDEX_FILE):
        return _SIGNS.match(head) is not None
    return _SHARD.search(name) is not None and (suggested is None or b"\0" in head)


def find_indexes(folder: Store, names: list[str]) -> tuple[list[str], list[str]]:
    """The outermost indexes, which cover the folders below them as `merge_index` writes them."""
    shards = [name for name in names if _SHARD.search(name)]
    holders = {dirname(name) for name in shards}
    prefixes = sorted(n.removesuffix(INDEX_FILE) for n in names if basename(n) == INDEX_FILE)
    outermost: list[str] = []
    for prefix in prefixes if holders else ():
        is_inner = outermost and prefix.startswith(outermost[-1])
        if not is_inner and any(f"{holder}/".startswith(prefix) for holder in holders):
            outermost.append(prefix)
    covered = set()
    for prefix in outermost:
        covered.add(prefix.rstrip("/"))
        if any(holder not in covered and f"{holder}/".startswith(prefix) for holder in holders):
            listed = read_index(probe(folder.child(prefix + INDEX_FILE), 1)[0])
            covered |= {dirname(prefix + shard.raw_data.basename) for shard in listed}
    indexed = {dirname(prefix) for prefix in prefixes}
    if outermost and (unfinished := sorted(holders - covered - indexed)):
        raise InputError(
            f"{folder.locate(unfinished[0])} holds MDS shards but no {INDEX_FILE}, so its writer "
            "has not finished. Write it again, or name the other folders."
        )
    parts = [name for name in names if basename(name) == INDEX_FILE] + shards
    return [p + INDEX_FILE for p in outermost], [n for n in parts if dirname(n) in covered]


def read_index(file: File) -> list[MdsShard]:
    if file.size > _LARGEST_INDEX:
        raise InputError(f"{file.shown} is larger than 256 MiB. Convert its subfolders instead.")
    try:
        index = msgspec.json.decode(file.store.read(""), type=_Index)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file.shown} is not an MDS index: {error}. Get a whole copy.") from None
    if index.version != 2:
        raise InputError(f"{file.shown} has MDS version {index.version}, but only 2 can be read.")
    for number, shard in enumerate(index.shards):
        if fault := _file_fault(shard) or _column_fault(shard):
            raise InputError(f"{file.shown}, shard {number + 1}: {fault}")
    return index.shards


def _file_fault(shard: MdsShard) -> str | None:
    if shard.format != "mds":
        return f"its format is {shard.format!r}, not 'mds'. Name the shard files themselves."
    for stored in (shard.raw_data, shard.zip_data):
        if stored and _OUTSIDE.search(stored.basename):
            return f"{stored.basename!r} lies outside the dataset's folder. Get a sound copy."
    if shard.codec not in (None, *_COMPRESSIONS):
        return f"its compression, {shard.compression!r}, is unknown."
    if 4 * (shard.samples + 2) > shard.raw_data.bytes:
        return f"{shard.samples:,} samples cannot fit in its size. Get a sound copy."
    return None


def _column_fault(shard: MdsShard) -> str | None:
    names = shard.column_names
    if len({len(names), len(set(names)), len(shard.column_encodings), len(shard.column_sizes)}) > 1:
        return "its columns' names, encodings and sizes do not match. Get a sound copy."
    if len(names) > types.MAX_FIELDS:
        return types.too_many_columns()
    for name, text, size in zip(names, shard.column_encodings, shard.column_sizes, strict=True):
        if text == "pkl":
            return (
                f"the column {name!r} is pickled ('pkl'), and unpickling can run any code. If you "
                "trust it, read it with mosaicml-streaming and write it with shardfmt.Writer."
            )
        if (encoding := encoding_named(text)) is None:
            return f"the column {name!r} has the unknown encoding {text!r}."
        if encoding.size != size:
            return f"the size of the column {name!r} does not fit {text!r}. Get a sound copy."
    return None
