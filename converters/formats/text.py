"""Plain text: a sample for each line, each paragraph or each file."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

from shardfmt.converters.files.content import Content
from shardfmt.converters.files.lines import Lines, OpenRecord, TextFile, text_file
from shardfmt.converters.formats.format import Format, Rank
from shardfmt.converters.formats.records import ChunkMaker, Record, not_utf8, shown
from shardfmt.converters.options import Options
from shardfmt.converters.source import Chunk
from shardfmt.errors import RecordError

_BLANK_LINE = re.compile(rb"^[ \t\f\v]*\n", re.MULTILINE)


def _sources(content: Content, options: Options) -> list[TextFile]:
    if options.text_unit == "file":
        return text_file(content, _whole, options.skip_bad_rows, None)
    reader = _paragraphs if options.text_unit == "paragraph" else _lines
    return text_file(content.with_line_feeds(), reader, options.skip_bad_rows)


def _lines(lines: Lines) -> Iterator[Chunk]:
    first = 0
    for block in lines.blocks():
        texts = block.splitlines()
        kept = {first + number: text for number, text in enumerate(texts) if text.strip()}
        yield from _chunks(lines, kept)
        first += len(texts)


def _paragraphs(lines: Lines) -> Iterator[Chunk]:
    """A piece has those between its own first blank line and the first one after its end."""
    has_begun, line, start = not lines.begin, 0, 0
    own, further = ((b, False) for b in lines.blocks()), ((b, True) for b in lines.further())
    with closing(OpenRecord()) as held:
        for block, is_further in chain(own, further):
            if is_further and not has_begun:
                return
            text = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n") + b"\n"
            parts, found = _BLANK_LINE.split(text, maxsplit=is_further), {}
            for part in parts[:-1]:
                if held.size:
                    lines.hold(held, part, start)
                    found[start] = held.take()[:-1]
                elif has_begun and part:
                    found[start] = part[:-1]
                has_begun = True
                start = line = line + part.count(b"\n") + 1
            yield from _chunks(lines, found)
            if is_further and len(parts) > 1:
                return
            if has_begun:
                lines.hold(held, parts[-1], start)
            line += parts[-1].count(b"\n")
        if held.size:
            yield from _chunks(lines, {start: held.take()[:-1]})


def _whole(lines: Lines) -> Iterator[Chunk]:
    with closing(OpenRecord()) as held:
        while block := lines.read():
            lines.hold(held, block, 0)
        yield from _chunks(lines, {0: held.take()}, lambda _: lines.file.shown)


def _chunks(
    lines: Lines, texts: dict[int, bytes], place: Callable[[int], str] | None = None
) -> Iterator[Chunk]:
    """`texts` go by the lines that they start on."""
    rows, place = list(texts.values()), place or lines.places(list(texts))
    maker = ChunkMaker(place, lambda row: shown(rows[row]), lines.skip_bad_rows, lines.done)
    return maker.parse(rows, _record)


def _record(data: bytes) -> Record:
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None


TEXT = Format(_sources, endings=(".txt", ".text"), rank=Rank.TEXT, is_text=True)
