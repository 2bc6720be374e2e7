"""Parsing JSON, and explaining what does not parse."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from shardfmt.converters.files.content import without_mark
from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.records import ChunkMaker, not_utf8, shown
from shardfmt.converters.source import Chunk
from shardfmt.errors import RecordError
from shardfmt.format.from_python import MAX_DEPTH

TOO_DEEP = f"the record nests more than {MAX_DEPTH} levels deep. Flatten it."

_DECODE = msgspec.json.Decoder().decode
_DECODE_OBJECT = msgspec.json.Decoder(dict[str, Any]).decode
_FAULTS = (ValueError, msgspec.DecodeError, RecursionError)
_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_MANY = 100


def object_chunks(
    texts: Sequence[bytes], place: Callable[[int], str], done: float, skip: bool
) -> Iterator[Chunk]:
    """Chunks of one JSON object for each text."""
    maker = ChunkMaker(place, lambda row: shown(texts[row].strip()), skip, done)
    try:
        records = list(map(_DECODE_OBJECT, texts))
    except _FAULTS:
        return maker.parse(texts, parse_object)
    return maker.chunks(records, range(len(records)))


def parse_object(text: bytes) -> dict[str, Any]:
    if isinstance(value := parse_value(text), dict):
        return value
    found = _NAMES.get(type(value), "a number")
    raise RecordError(
        f'this is {found}, but each record must be one object, such as {{"text": "..."}}.'
    )


def parse_value(text: bytes) -> Any:
    """Also takes what Python's `json` writes beyond the standard, such as NaN."""
    with suppress(*_FAULTS):
        return _DECODE(text)
    text = without_mark(text)
    try:
        return json.loads(text.rstrip().decode())
    except UnicodeDecodeError as error:
        fault = not_utf8(error)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno} of the record, " if error.lineno > 1 else ""
        fault = f"this is not JSON ({error.msg}: {line}column {error.colno}). {_advice(text)}"
    except RecursionError:
        fault = TOO_DEEP
    except ValueError:
        fault = "a number has too many digits. Write it as a string."
    raise RecordError(fault)


def _advice(text: bytes) -> str:
    text = text.strip()
    if b"\x00" in text:
        return "It holds zero bytes, so the file is binary or not UTF-8. Save it as UTF-8."
    if b"\r" in text and b"\n" not in text:
        return "Its lines end in carriage returns alone. Save the file with line feeds."
    if text.startswith((b"//", b"/*", b"#", b"```")):
        return "JSON has no comments or code fences. Remove the line."
    if text in (b"{", b"["):
        return "If records span several lines, pass --format json (format=)."
    return "Fix or remove it."


def noting_a_wrapper(name: str, chunk: Chunk) -> Chunk:
    """Add a finding if `chunk`, which is a whole file, is one object that wraps the records.

    A lone {"data": [...]} is seldom meant as a single sample.
    """
    records = chunk.originals or ()
    if len(records) != 1 or not (advice := _unwrapping(records[0])):
        return chunk
    finding = Finding("with only one object", f"Such a file gives one sample. {advice}", "file")
    return replace(chunk, findings=[Found(finding, name)])


def _unwrapping(record: dict[str, Any]) -> str | None:
    for key, value in record.items():
        if isinstance(value, list) and _are_many_objects(value):
            return f"If the items of {key!r:.60} are the records, take that array out, as with jq."
    if _are_many_objects(record.values()):
        return "If its values are the records, take them out, as with jq -c '.[]'."
    if record and all(isinstance(each, dict) and len(each) >= _MANY for each in record.values()):
        return 'If it holds columns from pandas, write it with orient="records".'
    return None


def _are_many_objects(values: Collection[Any]) -> bool:
    return sum(isinstance(value, dict) for value in values) >= _MANY
