"""JSON Lines, read and exported: one object a line."""

import bz2
import functools
import gzip
import io
import json
import lzma
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import zstandard

from shardfmt.converters.files.content import without_mark
from shardfmt.converters.files.lines import Lines, text_file
from shardfmt.converters.formats.format import Export, Format, cannot_keep
from shardfmt.converters.formats.json.layout import json_layout
from shardfmt.converters.formats.json.values import noting_a_wrapper, object_chunks
from shardfmt.converters.source import Chunk
from shardfmt.format import types
from shardfmt.format.to_python import to_python

_FIRST_BYTE = itemgetter(0)
_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": functools.partial(gzip.open, compresslevel=6),
    ".zst": zstandard.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def _read(lines: Lines) -> Iterator[Chunk]:
    for block in lines.blocks():
        texts = io.BytesIO(block).readlines()  # Faster than `split`.
        numbers: Sequence[int] = range(len(texts))
        if set(map(_FIRST_BYTE, texts)) != {ord("{")}:
            numbers = [number for number, text in enumerate(texts) if without_mark(text).strip()]
            texts = [texts[number] for number in numbers]
        place = lines.places(numbers, lines.passed)
        is_all = not lines.begin and not lines.passed and lines.is_at_end
        for chunk in object_chunks(texts, place, lines.done, lines.skip_bad_rows):
            yield noting_a_wrapper(lines.file.shown, chunk) if is_all else chunk


def _write(export: Export) -> None:
    for field in export.kind:
        if not types.writes_as_json(field.type):
            fault = ", which JSON cannot keep. `shardfmt cat` prints such values as text"
            raise cannot_keep(field, fault)
    encode = json.JSONEncoder(ensure_ascii=False, default=lambda array: array.tolist()).encode
    with _OPENERS.get(PurePath(export.name).suffix.lower(), open)(export.path, "wb") as stream:
        for block in export.blocks():
            text = "".join(encode(record) + "\n" for record in to_python(block))
            # Half of a surrogate pair has no UTF-8 form, and this writes it as JSON's own escape.
            stream.write(text.encode(errors="backslashreplace"))


JSONL = Format(
    lambda content, options: text_file(content, _read, options.skip_bad_rows),
    endings=(".jsonl", ".ndjson"),
    is_text=True,
    recognises=lambda content, suggested: json_layout(content, suggested) == "jsonl",
    write=_write,
)
