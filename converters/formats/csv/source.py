"""CSV and TSV. Every cell is kept as the text that was typed."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from shardfmt.converters.files.content import HEAD_SIZE, Content
from shardfmt.converters.files.lines import READ_SIZE, Lines, TextFile, text_file
from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.csv import header
from shardfmt.converters.formats.csv.dialect import (
    EXCEL_HINT,
    MAX_ROW_SIZE,
    CsvError,
    Dialect,
    Head,
    Hints,
    find_dialect,
    is_blank,
)
from shardfmt.converters.formats.csv.quoting import starts_inside_quotes
from shardfmt.converters.formats.csv.title import (
    DOUBTFUL_TITLE,
    TITLE,
    find_title,
    may_have_a_title,
)
from shardfmt.converters.formats.format import Format, Rank
from shardfmt.converters.formats.records import not_utf8, set_aside, shown
from shardfmt.converters.options import Options
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.from_python import from_texts

# Finding its first row may cost a piece a look at much that lies before it.
_SMALLEST_QUOTED_PIECE = 2**24
_TOO_LARGE = "the row is larger than 64 MiB. Close its quote, or use JSONL for such records."
_QUOTING = (
    'Put a cell that holds a quote, a delimiter or a line break in quotes, and write " as "".'
)
_QUOTED_LINES = "If quoted cells hold line breaks, pass --format csv --delimiter {}."


@dataclass(frozen=True)
class _Layout:
    """How one file holds its table."""

    dialect: Dialect
    names: tuple[str, ...]
    has_header: bool
    first_byte: int
    findings: list[Finding]


def _sources(usual_delimiter: str, content: Content, options: Options) -> list[TextFile]:
    content, name = content.with_line_feeds(), content.file.shown
    given = options.delimiter
    if hint := EXCEL_HINT.match(Head.of(content).text):
        content, given = content.after(hint[0].encode()), given or hint[1]
    given = given or ("\t" if options.format == "tsv" else None)
    hints = Hints(usual_delimiter, given, insists_on_quotes=options.format == "csv")
    title = find_title(content, options, hints)
    content = content.after(title)
    for size in (HEAD_SIZE, 2**22, MAX_ROW_SIZE):
        head = Head.of(content, size)
        dialect = find_dialect(name, head, hints)
        if (rows := head.rows(dialect)) or head.is_whole:
            break
        if size > HEAD_SIZE and head.text.count(dialect.delimiter) > 2**20:
            break  # They would take too much memory as cells.
    if not rows and not head.is_whole:
        raise InputError(f"{name}, line 1: {_TOO_LARGE}")
    names, has_header = header.column_names(name, rows, options), header.has_header(options)
    findings = [TITLE] if title else []
    if options.header is None and has_header and may_have_a_title(head, rows):
        findings.append(DOUBTFUL_TITLE)
    if has_header and header.starts_with_units(rows[1:]):
        findings.append(header.UNITS)
    layout = _Layout(dialect, names, has_header, len(content.preamble), findings)
    smallest: int | None = size
    if not dialect.by_line:  # Past a row with broken quotes, nothing proves where rows start.
        smallest = None if options.skip_bad_rows else max(size, _SMALLEST_QUOTED_PIECE)
    return text_file(content, functools.partial(_read, layout), options.skip_bad_rows, smallest)


class _RowLines:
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


def _read(layout: _Layout, lines: Lines) -> Iterator[Chunk]:
    lines.limit, lines.too_large = MAX_ROW_SIZE, _TOO_LARGE
    is_inside = False
    if lines.begin and not layout.dialect.by_line:
        with lines.file.open() as stream:
            is_inside = starts_inside_quotes(stream, layout.first_byte, lines.begin, layout.dialect)
    row_lines = _RowLines(lines, b'"' * is_inside)
    unwanted = is_inside if lines.begin else layout.has_header
    rows: dict[int, list[str]] = {}
    bad: list[BadRow] = []
    size, width = 0, len(layout.names)
    for row in _rows(row_lines, layout.dialect):
        if unwanted and (is_inside or row_lines.fault or not is_blank(row)):
            unwanted = False
        elif (
            len(row) == width > 0 and not row_lines.fault and (row[0].strip() or not is_blank(row))
        ):
            rows[row_lines.line] = row
        elif fault := row_lines.fault or _misfit(row, layout):
            text = shown(b"".join(row_lines.taken).rstrip(b"\r\n"))
            bad.append(
                set_aside(BadRow(lines.place(row_lines.line), fault, text), lines.skip_bad_rows)
            )
        elif not is_blank(row):
            rows[row_lines.line] = row[:width]
        if (size := size + row_lines.size) >= READ_SIZE:
            yield _chunk(layout, lines, rows, bad)
            rows, bad, size = {}, [], 0
        row_lines.next_row()
    findings = [] if lines.begin else [*layout.findings]
    if rows and lines.is_at_end and header.is_totals(rows[max(rows)]):
        findings.append(header.TOTALS)
    found = [Found(finding, lines.file.shown) for finding in findings]
    yield replace(_chunk(layout, lines, rows, bad), findings=found)


def _rows(row_lines: _RowLines, dialect: Dialect) -> Iterator[list[str]]:
    """A row that cannot be parsed comes with no cells, and `row_lines` has its fault."""
    while True:
        try:
            for row in dialect.rows(row_lines):
                yield [] if dialect.by_line and row == [""] else row
            return
        except CsvError as error:
            is_open = "end of data" in str(error)
            cause = "a quote is never closed" if is_open else f"this is not CSV ({error})"
            row_lines.fault = f"{cause}. {_QUOTING}"
            row_lines.give_back()
            yield []


def _misfit(row: list[str], layout: _Layout) -> str | None:
    width = len(layout.names)
    if is_blank(row) or (len(row) > width and not any(map(str.strip, row[width:]))):
        return None
    by_line = _QUOTED_LINES.format("tab" if layout.dialect.delimiter == "\t" else "'|'")
    return (
        f"the row has {len(row)} cell{'s' * (len(row) != 1)} separated by "
        f"{layout.dialect.delimiter!r}, but the table has {width} column{'s' * (width != 1)}. "
        f"Remove any title or notes. {by_line if layout.dialect.by_line else _QUOTING}"
    )


def _chunk(layout: _Layout, lines: Lines, rows: dict[int, list[str]], bad: list[BadRow]) -> Chunk:
    """`rows` go by the lines that they start on."""
    cells = list(chain.from_iterable(rows.values()))
    width = len(layout.names)
    fields = {name: from_texts(cells[n::width]) for n, name in enumerate(layout.names)}
    return Chunk(arrays.join_struct(fields, len(rows)), lines.places(list(rows)), lines.done, bad)


CSV = Format(functools.partial(_sources, ","), (".csv",), Rank.TABLES, is_text=True)
TSV = Format(functools.partial(_sources, "\t"), (".tsv", ".tab"), Rank.TABLES, is_text=True)
