"""Putting files into the records that name them."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.media.kinds import duration_of
from shardfmt.converters.formats.media.paths import Located, as_text, local_file
from shardfmt.converters.formats.records import Record, set_aside
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.errors import NotFoundError, RecordError
from shardfmt.format import arrays, shard
from shardfmt.format.from_python import from_records
from shardfmt.format.to_python import to_python
from shardfmt.storage.ahead import map_ahead

DURATION = "duration"

_CHUNK_SIZE = 2**22
_NUMBER = re.compile(r"\s*\d+(\.\d*)?\s*")
_EMPTY = Finding("that cannot be decoded, being empty", "Get a whole copy.", "file")
_POINTER = Finding("holding a Git LFS pointer in place of the data", "Run `git lfs pull`.", "file")
_UNTIMED = Finding(
    f"of unknown length, whose {DURATION!r} is null",
    "Such a file is damaged, or its format is not WAV, FLAC, MP3, Ogg, Opus, M4A, AIFF or WMA.",
    "clip",
)
_WITHOUT_FILE = Finding("without any file")


@dataclass(frozen=True)
class FileField:
    """A field whose values are paths, or lists of paths."""

    name: str
    column: str
    """What takes the field's place: each path becomes {bytes, path}, as in Hugging Face's data."""
    locate: Callable[[str], Located]
    is_list: bool = False
    is_timed: bool = False
    """Whether the file is the audio clip whose duration the record gets, unless it has one."""
    decode: Callable[[Located, bytes], Any] | None = None
    """Gives the value in place of {bytes, path}, for a caption that lies in a file."""
    implies: Callable[[Any], Any] | None = None
    """Gives the paths for a value that only implies them, as an id does. Such a field stays."""

    def value(self, record: Record) -> Any:
        value = record.get(self.name)
        return self.implies(value) if self.implies else value

    def paths(self, record: Record) -> list[str | None]:
        """None stands for no file, as an empty cell does."""
        value = self.value(record)
        values = value if isinstance(value, list) else [] if value in (None, "") else [value]
        if not all(isinstance(each, str | None) for each in values):
            raise RecordError(f"{self.name!r} must be a path or a list of them, not {value!r:.80}.")
        return [each or None for each in values]


def records_of(chunk: Chunk) -> Sequence[Record]:
    return to_python(chunk.records) if chunk.originals is None else chunk.originals


def embedded(
    chunk: Chunk, rows: range, fields: Sequence[FileField], is_remote: bool, skip_bad_rows: bool
) -> Iterator[Chunk]:
    """Some rows of a chunk with their files, a few MiB at a time. Their `done` is of these rows."""
    records = records_of(chunk)

    def read(row: int) -> _Embedded | RecordError:
        try:
            return _Embedded(records[row], fields)
        except RecordError as error:
            return error

    kept: dict[int, Record] = {}
    bad: list[BadRow] = []
    findings: list[Found] = []
    size = 0
    for row, outcome in zip(rows, map_ahead(read, rows, is_remote), strict=True):
        if isinstance(outcome, RecordError):
            text = json.dumps(records[row], ensure_ascii=False, default=repr)
            bad.append(set_aside(BadRow(chunk.place(row), str(outcome), text), skip_bad_rows))
        else:
            kept[row], size = outcome.values, size + outcome.size
            findings += [Found(finding, chunk.place(row)) for finding in outcome.findings]
        if size >= _CHUNK_SIZE or row + 1 == rows.stop:
            columns = {field.name: field.column for field in fields if not field.implies}
            done = (row + 1 - rows.start) / len(rows)
            yield _with_values(chunk, kept, columns, done, bad, findings)
            kept, bad, findings, size = {}, [], [], 0


class _Embedded:
    """The columns that one record gets from its files. Raises `RecordError` if one is missing."""

    def __init__(self, record: Record, fields: Sequence[FileField]) -> None:
        self.values: Record = {}
        self.findings: list[Finding] = []
        self.size = 0
        for field in fields:
            files: list[Any] = [path and self._value(field, path) for path in field.paths(record)]
            if field.is_list and field.value(record) is not None:
                self.values[field.column] = files
            else:
                self.values[field.column] = files[0] if files else None
            if field.is_timed and (given := _given_duration(record)) is not None:
                self.values[DURATION] = given
            elif field.is_timed:
                self.values[DURATION] = duration_of(files[0]["bytes"]) if files else None
                if files and self.values[DURATION] is None:
                    self.findings.append(_UNTIMED)
        if not any(self.values[field.column] for field in fields):
            self.findings.append(_WITHOUT_FILE)

    def _value(self, field: FileField, path: str) -> Any:
        data = _read(place := field.locate(path))
        self.size += len(data)
        if field.decode:
            return field.decode(place, data)
        if not data or data.startswith(b"version https://git-lfs"):
            self.findings.append(_POINTER if data else _EMPTY)
        return {"bytes": data, "path": as_text(path)}


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _given_duration(record: Record) -> Any:
    """A CSV file has it as text, which could not share a column with measured ones."""
    if not isinstance(given := record.get(DURATION), str):
        return given
    if given and not is_number(given):
        raise RecordError(f"{DURATION!r} is {given!r:.60}. Give it in seconds, or leave it empty.")
    return float(given) if given else None


def _read(place: Located) -> bytes:
    missing = f"there is no file {place.shown:.300}. Restore the file, or mend the path."
    if not place.folder.is_remote and local_file(place) is None:
        raise RecordError(missing)
    try:
        data = place.folder.read(place.name, 0, shard.MAX_SAMPLE_SIZE + 1)
    except NotFoundError:
        raise RecordError(missing) from None
    if len(data) > shard.MAX_SAMPLE_SIZE:
        raise RecordError(f"with {place.shown}, {shard.TOO_LARGE}")
    return data


def _with_values(
    chunk: Chunk,
    values: Mapping[int, Record],
    columns: Mapping[str, str],
    done: float,
    bad: Sequence[BadRow],
    findings: Sequence[Found],
) -> Chunk:
    """The rows that have `values`, which take the places of the fields in `columns`."""
    rows = list(values)

    def replaced(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        names = [columns.get(name, name) for name in old if name not in columns or rows]
        return {name: old.get(name) for name in names} | dict(new)

    # The other columns stay in Arrow, which keeps types that Python lacks, such as float32.
    old = arrays.split_struct(chunk.records.take(arrays.from_numpy(np.array(rows, np.int64))))
    new: dict[str, pa.Array] = arrays.split_struct(from_records(list(values.values())))
    originals = chunk.originals and [replaced(chunk.originals[row], values[row]) for row in rows]
    records = arrays.join_struct(replaced(old, new), len(rows))
    place = functools.partial(_place, chunk.place, rows)
    return Chunk(records, place, done, bad, originals, findings)


def _place(place: Callable[[int], str], rows: Sequence[int], row: int) -> str:
    return place(rows[row] if rows else 0)
