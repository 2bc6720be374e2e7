"""Plain text: a sample for each line, each paragraph or each file."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from shardfmt.converters.files.lines import Lines, text_file
from shardfmt.converters.files.opening import Content, Held
from shardfmt.converters.formats.rows import Parser, decoded, shown
from shardfmt.converters.reading import Reading
from shardfmt.converters.source import Chunk, Source

_BLANK_LINE = re.compile(rb"^[ \t\f\v]*\n", re.MULTILINE)


def plain_text(content: Content, reading: Reading) -> Source:
    if reading.text_unit == "file":
        return text_file(content, _whole, reading.skip_bad_rows, None)
    reader = _paragraphs if reading.text_unit == "paragraph" else _lines
    return text_file(content.with_line_feeds(), reader, reading.skip_bad_rows)


def _lines(lines: Lines) -> Iterator[Chunk]:
    first = 0
    for block in lines.blocks():
        texts = block.splitlines()
        kept = {first + number: text for number, text in enumerate(texts) if text.strip()}
        yield _chunk(lines, kept)
        first += len(texts)


def _paragraphs(lines: Lines) -> Iterator[Chunk]:
    """A piece has those between its own first blank line and the first one after its end."""
    has_begun, line, start = not lines.begin, 0, 0
    own, further = ((b, False) for b in lines.blocks()), ((b, True) for b in lines.further())
    with closing(Held()) as held:
        for block, is_further in chain(own, further):
            if is_further and not has_begun:
                return
            text = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n") + b"\n"
            parts, found = _BLANK_LINE.split(text, maxsplit=is_further), {}
            for part in parts[:-1]:
                if has_begun and (part or held.size):
                    lines.hold(held, part, start)
                    found[start] = held.take()[:-1]
                has_begun = True
                start = line = line + part.count(b"\n") + 1
            yield _chunk(lines, found)
            if is_further and len(parts) > 1:
                return
            if has_begun:
                lines.hold(held, parts[-1], start)
            line += parts[-1].count(b"\n")
        if held.size:
            yield _chunk(lines, {start: held.take()[:-1]})


def _whole(lines: Lines) -> Iterator[Chunk]:
    with closing(Held()) as held:
        while block := lines.read():
            lines.hold(held, block, 0)
        yield _parser(lines).chunk([held.take()], lambda _: lines.file.shown, 1)


def _chunk(lines: Lines, texts: dict[int, bytes]) -> Chunk:
    """`texts` go by the lines that they start on."""
    return _parser(lines).chunk(list(texts.values()), lines.places(list(texts)), lines.done)


def _parser(lines: Lines) -> Parser[bytes]:
    return Parser(lambda data: {"text": decoded(data)}, shown, lines.skip_bad_rows)
