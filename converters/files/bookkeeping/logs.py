"""Which files count in folders written by Iceberg, Hudi, Spark and Hugging Face.

Each function is the `current` of a `Log`. An error's text follows the name of that log.
"""

import gzip
import re
import zlib
from collections import Counter
from posixpath import basename, dirname
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec

from shardfmt.converters.files.content import without_mark
from shardfmt.storage.store import Store

_Record = TypeVar("_Record")

_LARGEST_RECORD = 2**28
_ICEBERG_METADATA = re.compile(r"metadata/v?(\d+)[^/]*\.metadata\.json(\.gz)?")
_HUDI_INSTANT = re.compile(r"\.hoodie/(?:timeline/)?(\d+)(?:_\d+)?\.([a-z.]+)")
_HUDI_BASE_FILE = re.compile(r"(.+)_\d+-\d+-\d+_(\d+)\.parquet")
_HUDI_LOG_FILE = re.compile(r"\.log\.|_\d+_\d+\.(?:log|deletes)\.")


def _decoded(folder: Store, name: str, kind: type[_Record]) -> _Record:
    try:
        with folder.open(name) as file:
            is_packed = name.endswith((".gz", ".gz.metadata.json"))
            data = (gzip.open(file) if is_packed else file).read(_LARGEST_RECORD)  # noqa: SIM115
        return msgspec.json.decode(without_mark(data), type=kind)
    except (
        ValueError,
        OSError,
        EOFError,
        RecursionError,
        zlib.error,
        msgspec.DecodeError,
    ) as error:
        raise ValueError(f"cannot be read at {name!r}: {error}. Get a whole copy.") from None


def _is_hidden(name: str) -> bool:
    return basename(name).startswith((".", "_"))


class _Snapshot(msgspec.Struct, rename="kebab"):
    snapshot_id: int
    summary: dict[str, str] = {}


class _Column(msgspec.Struct, frozen=True):
    id: int
    name: str


class _Schema(msgspec.Struct, rename="kebab"):
    fields: list[_Column]
    schema_id: int = 0


class _Iceberg(msgspec.Struct, rename="kebab"):
    current_snapshot_id: int | None = None
    current_schema_id: int = 0
    snapshots: list[_Snapshot] = []
    schemas: list[_Schema] = []


def iceberg(table: Store, names: list[str]) -> list[str] | None:
    """The data files of an Iceberg table, provided that all of them are live.

    Iceberg's own lists of files are in Avro, which is not read here. The totals in its JSON
    metadata are enough to tell whether every file in the folder is live.
    """
    numbered = [(int(m[1]), name) for name in names if (m := _ICEBERG_METADATA.fullmatch(name))]
    if not numbered:
        return None
    metadata = _decoded(table, max(numbered)[1], _Iceberg)
    current = (
        s.summary for s in metadata.snapshots if s.snapshot_id == metadata.current_snapshot_id
    )
    totals = next(current, {"total-data-files": "0"})
    files = [n for n in names if not n.startswith("metadata/") and not _is_hidden(n)]
    columns = {schema.schema_id: set(schema.fields) for schema in metadata.schemas}
    if totals.get("total-delete-files", "0") != "0":
        cause = "deletes rows by delete files"
    elif (live := totals.get("total-data-files", "an unknown number")) != str(len(files)):
        cause = f"counts {live:.30} live data files, but the folder holds {len(files)}"
    elif any(old - columns.get(metadata.current_schema_id, set()) for old in columns.values()):
        cause = "has renamed or dropped columns, which the files still hold"
    else:
        return files
    raise ValueError(f"{cause}. Convert the Arrow table that pyiceberg's scan gives for it.")


def hudi(table: Store, names: list[str]) -> list[str]:
    """The newest committed file of each file group of a Hudi table.

    A base file's name has its file group and its commit. The newest of each group counts.
    """
    instants = [match.groups() for name in names if (match := _HUDI_INSTANT.fullmatch(name))]
    done = {time for time, state in instants if not state.endswith(("inflight", "requested"))}
    pending = {time for time, _ in instants} - done
    files = [name for name in names if not name.startswith(".hoodie/")]
    other_way = "Convert the Arrow table that a Hudi reader gives for it."
    if any(_HUDI_LOG_FILE.search(basename(name)) for name in files):
        raise ValueError(f"has changes in log files, which only Hudi can merge. {other_way}")
    newest: dict[str, tuple[str, str]] = {}
    versions = Counter[tuple[str, str]]()
    for name in files:
        if (match := _HUDI_BASE_FILE.fullmatch(name)) and match[2] not in pending:
            versions[match[1], match[2]] += 1
            newest[match[1]] = max(newest.get(match[1], ("", "")), (match[2], name))
    if any(state == "replacecommit" for _, state in instants):
        raise ValueError(f"has replaced whole files, which their names do not show. {other_way}")
    if any(count > 1 for count in versions.values()):
        raise ValueError(f"has files that a task wrote twice. {other_way}")
    return [name for _, name in newest.values()]


class _StreamEntry(msgspec.Struct):
    path: str


def spark_stream(folder: Store, names: list[str]) -> list[str]:
    """The committed files of a Spark streaming job.

    Each batch lists its files by their full URLs. Failed batches leave files that none lists.
    """
    by_basename = {basename(name): name for name in names}
    listed = []
    for name in names:
        if re.fullmatch(r"_spark_metadata/\d+(\.compact)?", name):
            lines = folder.read(name).partition(b"\n")[2]  # The first has a version.
            try:
                listed += msgspec.json.Decoder(_StreamEntry).decode_lines(lines)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise ValueError(f"cannot be read at {name!r}: {error}.") from None
    files = (unquote(basename(entry.path)) for entry in listed)
    return [by_basename.get(name, name) for name in files]


class _Commit(msgspec.Struct):
    added: list[str] = []
    removed: list[str] = []


def databricks(folder: Store, names: list[str]) -> list[str]:
    """The files that Databricks has committed.

    A write leaves `_started_ID`, files named with `tid-ID`, and last of all `_committed_ID`.
    """
    started, committed = (
        {name.removeprefix(mark) for name in names if re.fullmatch(rf"{mark}\d+", name)}
        for mark in ("_started_", "_committed_")
    )
    commits = {each: _decoded(folder, f"_committed_{each}", _Commit) for each in committed}
    added = {name for commit in commits.values() for name in commit.added}
    removed = {name for commit in commits.values() for name in commit.removed}
    known = started | committed
    written = {n for n in names if (match := re.search(r"-tid-(\d+)-", n)) and match[1] in known}
    others = [name for name in names if "/" in name or name not in written]
    return [name for name in [*others, *added] if name not in removed]


class _SavedFile(msgspec.Struct):
    filename: str


def saved_dataset(folder: Store, names: list[str]) -> list[str] | None:
    """The files that the `state.json` of a saved Hugging Face dataset lists.

    Beside the files of `save_to_disk` lie caches and older saves, which repeat its rows.
    """
    try:
        state = _decoded(folder, "state.json", dict[str, Any])
    except ValueError:
        if "dataset_info.json" in names:
            raise
        return None  # Other programs have files of that name.
    try:
        files = msgspec.convert(state.get("_data_files"), list[_SavedFile])
    except msgspec.ValidationError:
        return None
    return [basename(file.filename) for file in files] + [n for n in names if dirname(n)]


def dataset_cache(folder: Store, names: list[str]) -> list[str] | None:
    """The data files in a folder of Hugging Face's cache.

    In the cache of `load_dataset`, each `map` and `filter` leaves its result beside the data.
    """
    results = set(filter(re.compile(r"cache-[\w-]+\.arrow|tmp\w{8}").fullmatch, names))
    if not any(name.endswith(".arrow") for name in names if name not in results):
        return None
    return [name for name in names if name not in results and name != "dataset_info.json"]
