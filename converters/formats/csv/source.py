"""CSV and TSV. Every cell is kept as the text that was typed."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from shardfmt.converters.files.lines import READ_SIZE, Lines, text_file
from shardfmt.converters.files.opening import HEAD_SIZE, Content
from shardfmt.converters.formats.csv import dialect as dialects
from shardfmt.converters.formats.csv.dialect import (
    CsvError,
    Dialect,
    Sample,
    find_dialect,
    is_blank,
)
from shardfmt.converters.formats.csv.header import column_names, has_header, warn_of_totals
from shardfmt.converters.formats.csv.quoting import starts_inside_quotes
from shardfmt.converters.formats.rows import not_utf8, set_aside, shown
from shardfmt.converters.reading import Reading
from shardfmt.converters.source import BadRow, Chunk, Source
from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.from_python import from_texts

# Finding its first row may cost a piece a look at much that lies before it.
_SMALLEST_QUOTED_PIECE = 2**24
_TOO_LARGE = "the row is larger than 64 MiB. Close its quote, or use JSONL for such records."
_QUOTING = (
    'Put a cell that holds a quote, a delimiter or a line break in quotes, and write " as "".'
)
_QUOTED_TABS = "If quoted cells hold line breaks, pass --format csv --delimiter tab."


@dataclass(frozen=True)
class _Table:
    dialect: Dialect
    names: tuple[str, ...]
    rows_above: int
    """Those before the data that are not blank."""


def delimited(content: Content, reading: Reading, usual_delimiter: str) -> Source:
    content, name = content.with_line_feeds(), content.file.shown
    for size in (HEAD_SIZE, 2**22, dialects.MAX_ROW_SIZE):
        sample = Sample.of(content, size)
        dialect = find_dialect(name, sample, reading, usual_delimiter)
        if (rows := sample.rows(dialect)) or sample.is_whole:
            break
        if size > HEAD_SIZE and sample.text.count(dialect.delimiter) > 2**20:
            break  # They would take too much memory as cells.
    if not rows and not sample.is_whole:
        raise InputError(f"{name}, line 1: {_TOO_LARGE}")
    above = has_header(reading) + (sample.hint is not None)
    table = _Table(dialect, column_names(name, rows, reading), above)
    smallest: int | None = size
    if not dialect.by_line:  # Past a row with broken quotes, nothing proves where rows start.
        smallest = None if reading.skip_bad_rows else max(size, _SMALLEST_QUOTED_PIECE)
    return text_file(content, functools.partial(_read, table), reading.skip_bad_rows, smallest)


class _Feed:
    """Hands lines to the parser, and keeps those of the row that it is on."""

    def __init__(self, lines: Lines, first: bytes) -> None:
        self._lines, self._prefix = lines, first
        self._own = lines.blocks()
        self._further = chain.from_iterable(b.splitlines(keepends=True) for b in lines.further())
        self._waiting: deque[bytes] = deque()
        self.taken: list[bytes] = []
        self.line = self.size = 0
        """Where the row starts, and its bytes."""
        self.fault: str | None = None

    def __iter__(self) -> Iterator[str]:
        while line := self._waiting.popleft() if self._waiting else self._more():
            self.taken.append(line)
            self.size += len(line)
            if self.size > self._lines.limit:
                raise InputError(f"{self._lines.place(self.line)}: {_TOO_LARGE}")
            try:
                yield line.decode()
            except UnicodeDecodeError as error:
                self.fault = not_utf8(error)
                yield line.decode(errors="replace")

    def next_row(self) -> None:
        self.line += len(self.taken)
        self.taken, self.size, self.fault = [], 0, None

    def give_back(self) -> None:
        """A stray quote has swallowed the lines after its own."""
        self._waiting.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    def _more(self) -> bytes:
        for block in self._own:
            self._waiting.extend((self._prefix + block).splitlines(keepends=True))
            self._prefix = b""
            if self._waiting:
                return self._waiting.popleft()
        return next(self._further, b"") if self.taken else b""


def _read(table: _Table, lines: Lines) -> Iterator[Chunk]:
    lines.limit, lines.too_large = dialects.MAX_ROW_SIZE, _TOO_LARGE
    is_inside = False
    if lines.begin and not table.dialect.by_line:
        with lines.file.open() as stream:
            is_inside = starts_inside_quotes(stream, lines.begin, table.dialect)
    feed = _Feed(lines, b'"' * is_inside)
    unwanted = is_inside if lines.begin else table.rows_above
    rows: dict[int, list[str]] = {}
    bad: list[BadRow] = []
    size, width = 0, len(table.names)
    for row in _rows(feed, table.dialect):
        if unwanted and (is_inside or feed.fault or not is_blank(row)):
            unwanted -= 1
        elif len(row) == width and not feed.fault and (row[0].strip() or not is_blank(row)):
            rows[feed.line] = row
        elif fault := feed.fault or _misfit(row, table):
            text = shown(b"".join(feed.taken).rstrip(b"\r\n"))
            bad.append(set_aside(BadRow(lines.place(feed.line), fault, text), lines.skip_bad_rows))
        elif not is_blank(row):
            rows[feed.line] = row[:width]
        if (size := size + feed.size) >= READ_SIZE:
            yield _chunk(table, lines, rows, bad)
            rows, bad, size = {}, [], 0
        feed.next_row()
    if rows and lines.is_at_end:
        warn_of_totals(lines.file.shown, rows[max(rows)])
    yield _chunk(table, lines, rows, bad)


def _rows(feed: _Feed, dialect: Dialect) -> Iterator[list[str]]:
    """A row that cannot be parsed comes with no cells, and the feed has its fault."""
    while True:
        try:
            for row in dialect.rows(feed):
                yield [] if dialect.by_line and row == [""] else row
            return
        except CsvError as error:
            is_open = "end of data" in str(error)
            cause = "a quote is never closed" if is_open else f"this is not CSV ({error})"
            feed.fault = f"{cause}. {_QUOTING}"
            feed.give_back()
            yield []


def _misfit(row: list[str], table: _Table) -> str | None:
    width = len(table.names)
    if is_blank(row) or (len(row) > width and not any(map(str.strip, row[width:]))):
        return None
    return (
        f"the row has {len(row)} cell{'s' * (len(row) != 1)} separated by "
        f"{table.dialect.delimiter!r}, but the table has {width} column{'s' * (width != 1)}. "
        f"Remove any title or notes. {_QUOTED_TABS if table.dialect.by_line else _QUOTING}"
    )


def _chunk(table: _Table, lines: Lines, rows: dict[int, list[str]], bad: list[BadRow]) -> Chunk:
    """`rows` go by the lines that they start on."""
    cells = list(chain.from_iterable(rows.values()))
    width = len(table.names)
    fields = {name: from_texts(cells[n::width]) for n, name in enumerate(table.names)}
    return Chunk(arrays.join_struct(fields, len(rows)), lines.places(list(rows)), lines.done, bad)
