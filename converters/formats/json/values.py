"""Parsing JSON, and explaining what does not parse."""

import codecs
import json
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from shardfmt.converters.formats.rows import Parser, not_utf8, shown
from shardfmt.converters.source import Chunk
from shardfmt.errors import RecordError
from shardfmt.format.from_python import MAX_DEPTH, from_records
from shardfmt.format.to_python import to_python

TOO_DEEP = f"the record nests more than {MAX_DEPTH} levels deep. Flatten it."

_DECODE = msgspec.json.Decoder().decode
_DECODE_OBJECT = msgspec.json.Decoder(dict[str, Any]).decode
_FAULTS = (ValueError, msgspec.DecodeError, RecursionError)
_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_MANY = 100


def objects_chunk(
    texts: Sequence[bytes], place: Callable[[int], str], done: float, skip: bool
) -> Chunk:
    """A chunk of one JSON object for each text."""
    with suppress(*_FAULTS):
        records = list(map(_DECODE_OBJECT, texts))
        return Chunk(from_records(records), place, done, originals=records)
    return Parser(parse_object, lambda text: shown(text.strip()), skip).chunk(texts, place, done)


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
    text = text.removeprefix(codecs.BOM_UTF8)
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


def warn_if_wrapped(name: str, chunk: Chunk) -> None:
    """`chunk` is all that a file holds. A lone {"data": [...]} is seldom meant as a sample."""
    if len(chunk.records) != 1:
        return
    if advice := _unwrapping((chunk.originals or to_python(chunk.records))[0]):
        warnings.warn(f"{name} holds one object, so it gives one sample. {advice}", stacklevel=2)


def _unwrapping(record: dict[str, Any]) -> str | None:
    for key, value in record.items():
        if isinstance(value, list) and _are_many_objects(value):
            return f"If the items of {key!r} are the records, take that array out, as with jq."
    if _are_many_objects(record.values()):
        return "If its values are the records, take them out, as with jq -c '.[]'."
    if record and all(isinstance(each, dict) and len(each) >= _MANY for each in record.values()):
        return 'If it holds columns from pandas, write it with orient="records".'
    return None


def _are_many_objects(values: Collection[Any]) -> bool:
    return sum(isinstance(value, dict) for value in values) >= _MANY
