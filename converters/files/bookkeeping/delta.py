"""The live files of a Delta table. Those that it has removed stay in its folder until a vacuum.

The log is a numbered JSON Lines file for each commit, and now and then a Parquet checkpoint of all
commits so far. See PROTOCOL.md in the delta-io/delta repository.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardfmt.storage.store import Store

_COMMIT = re.compile(r"_delta_log/(\d{20})\.json")
_CHECKPOINT = re.compile(r"_delta_log/(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[\w-]{36})?\.\w+")
_COLUMNS = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar.path"]
_OTHER_WAY = "Convert the Arrow table that a Delta reader, such as deltalake, gives for it."


class _File(msgspec.Struct):
    path: str
    deletion_vector: Any = msgspec.field(default=None, name="deletionVector")


class _Metadata(msgspec.Struct):
    configuration: dict[str, str | None] | list[tuple[str, str | None]] | None = None


class _Action(msgspec.Struct):
    add: _File | None = None
    remove: _File | None = None
    sidecar: _File | None = None
    metadata: _Metadata | None = msgspec.field(default=None, name="metaData")


def current_files(table: Store, names: list[str]) -> list[str]:
    live: dict[str, _File] = {}
    settings: dict[str, str | None] = {}
    for name in _log_files(names):
        actions = list(_actions(table, name))
        # A commit's actions have no order, and it may remove a file and add it again.
        for action in actions:
            if action.remove:
                live.pop(unquote(action.remove.path), None)
        for action in actions:
            if action.add:
                live[unquote(action.add.path)] = action.add
            if action.metadata:
                settings = dict(action.metadata.configuration or {})
    if (settings.get("delta.columnMapping.mode") or "none").lower() != "none":
        raise ValueError(f"gives the columns other names than their files do. {_OTHER_WAY}")
    for name, file in live.items():
        if file.deletion_vector:
            raise ValueError(f"deletes rows of {name!r} by a deletion vector. {_OTHER_WAY}")
        if re.match(r"/|\w+:/", file.path):
            raise ValueError(f"names {name!r} by a full path, as a clone's does. {_OTHER_WAY}")
    if not live:
        raise ValueError("lists no live file, so the table is empty.")
    return list(live)


def _log_files(names: list[str]) -> list[str]:
    """The newest whole checkpoint, if there is one, and every commit after it."""
    commits = {int(match[1]): name for name in names if (match := _COMMIT.fullmatch(name))}
    checkpoints = defaultdict(list)
    for name in sorted(names):
        if (match := _CHECKPOINT.fullmatch(name)) and name.endswith((".parquet", ".json")):
            checkpoints[int(match[1]), int(match[2] or 1)].append(name)
    whole = {n: files[:parts] for (n, parts), files in checkpoints.items() if len(files) >= parts}
    start = max(whole, default=-1)
    later = sorted(number for number in commits if number > start)
    for expected, number in enumerate(later, start + 1):
        if number != expected:
            raise ValueError(f"lacks the commit {expected}. Get a whole copy.")
    return [*whole.get(start, ()), *map(commits.__getitem__, later)]


def _actions(table: Store, name: str) -> Iterator[_Action]:
    try:
        if name.endswith(".json"):
            actions = msgspec.json.Decoder(_Action).decode_lines(table.read(name))
        else:
            with table.open(name) as stream:
                rows = pq.ParquetFile(stream).read(_COLUMNS, use_threads=False).to_pylist()
            actions = msgspec.convert(rows, list[_Action])
    except (ValueError, RecursionError, OSError, msgspec.DecodeError, pa.ArrowException) as error:
        raise ValueError(f"cannot be read at {name!r}: {error}. Get a whole copy.") from None
    for action in actions:
        yield action
        if action.sidecar and ".checkpoint." in name and "_sidecars/" not in name:
            sidecar = unquote(action.sidecar.path).rpartition("/")[2]
            yield from _actions(table, f"_delta_log/_sidecars/{sidecar}")
