"""JSON Lines: one object a line."""

import codecs
import io
from collections.abc import Iterator, Sequence

from shardfmt.converters.files.lines import Lines, text_file
from shardfmt.converters.files.opening import Content
from shardfmt.converters.formats.json.values import objects_chunk, warn_if_wrapped
from shardfmt.converters.reading import Reading
from shardfmt.converters.source import Chunk, Source


def json_lines(content: Content, reading: Reading) -> Source:
    return text_file(content, _read, reading.skip_bad_rows)


def _read(lines: Lines) -> Iterator[Chunk]:
    for block in lines.blocks():
        texts = io.BytesIO(block).readlines()  # Faster than `split`.
        numbers: Sequence[int] = range(len(texts))
        if {text[:1] for text in texts} != {b"{"}:
            numbers = [number for number, text in enumerate(texts) if not _is_blank(text)]
            texts = [texts[number] for number in numbers]
        place = lines.places(numbers, lines.passed)
        chunk = objects_chunk(texts, place, lines.done, lines.skip_bad_rows)
        if not lines.begin and not lines.passed and lines.is_at_end:
            warn_if_wrapped(lines.file.shown, chunk)
        yield chunk


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip()
