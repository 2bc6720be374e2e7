"""A title above a table's header, as reports and spreadsheets have one."""

import io
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from shardfmt.converters.files.content import Content
from shardfmt.converters.findings import Finding
from shardfmt.converters.formats.csv.dialect import NAME, Head, Hints, find_dialect, is_blank
from shardfmt.converters.formats.csv.header import filled_width, has_header, has_number_column
from shardfmt.converters.options import Options
from shardfmt.errors import InputError

TITLE = Finding(
    "with a title above the table",
    "Such lines are left out. If they hold data, give them a cell for each column.",
    "file",
)
DOUBTFUL_TITLE = Finding(
    "whose first row may be a title, as a blank line follows it",
    "That row names the columns. If it is a title, remove it; if not, pass --header (header=True).",
    "file",
)

_MOST_LINES = 10
_BLANK_SECOND_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r(?!\n)|\n)[\r\n]")


def find_title(content: Content, options: Options, hints: Hints) -> bytes:
    """The lines above the table; none if it has no title, or if that is in doubt.

    A line counts as a title only if it cannot be one of the table's rows. The checks of the
    header then refuse what was left in doubt.
    """
    head = Head.of(content)
    with suppress(InputError):
        rows = head.rows(find_dialect("", head, hints))
        if _is_table(rows) and not _has_one_cell(rows[0]):
            return b""
    lines = list(islice(io.StringIO(head.text, newline=""), 4 * _MOST_LINES))
    filled = [number for number, line in enumerate(lines) if line.strip(" \t\r\n,;|")]
    for count in filled[1 : _MOST_LINES + 1]:
        below = replace(head, text=head.text[sum(map(len, lines[:count])) :])
        with suppress(InputError):
            if _is_title(lines[:count], below, options, hints):
                return b"".join(content.head().splitlines(keepends=True)[:count])
    return b""


def may_have_a_title(head: Head, rows: list[list[str]]) -> bool:
    """Whether a first row that fits the table reads like a title, and stands apart from names."""
    if len(rows) < 3 or not _BLANK_SECOND_LINE.match(head.text):
        return False
    below = head.text.partition("\n")[2].lstrip()
    has_names = all(NAME.fullmatch(cell) and " " not in cell for cell in rows[1])
    return has_names and " " in "".join(rows[0]).strip() and not _BLANK_SECOND_LINE.match(below)


def _is_title(above: list[str], head: Head, options: Options, hints: Hints) -> bool:
    dialect = find_dialect("", head, hints)
    rows = head.rows(dialect)
    if len(rows) < 2 or not _is_table(rows) or _has_one_cell(rows[0]):
        return False
    cells = list(dialect.rows(above, strict=False))
    titles = [row for row in cells if any(map(str.strip, row))]
    if any(len(row) == len(rows[0]) and not _has_one_cell(row) for row in titles):
        return False
    names = rows[0][: filled_width(rows[0])]
    has_names = all(map(NAME.fullmatch, names)) and not dialect.is_spaced
    # Some files have a blank line after every row, and then one sets nothing apart.
    second_row = islice(dialect.rows(io.StringIO(head.text, newline=""), strict=False), 1, 2)
    is_apart = is_blank(cells[-1]) and [*second_row] not in ([[]], [[""]])
    if has_header(options) and has_names:
        return is_apart or _is_surely_a_title(titles, rows[1:])
    # A row as wide as the table may be the very header or data that the user speaks of.
    is_padded = any(len(row) == len(rows[0]) for row in titles)
    is_in_doubt = is_padded and (options.header is not None or options.column_names is not None)
    return is_apart and not is_in_doubt and 2 * len(rows) >= 3 * len(titles)


def _is_table(rows: list[list[str]]) -> bool:
    """Whether nearly all rows have the cells of the first, which are several."""
    if not rows or len(rows[0]) < 2:
        return False
    least, most = filled_width(rows[0]), len(rows[0])
    fitting = sum(len(row) >= least and filled_width(row) <= most for row in rows)
    return fitting * 10 >= 9 * len(rows)


def _has_one_cell(row: list[str]) -> bool:
    return bool(row[0].strip()) and filled_width(row) == 1


def _is_surely_a_title(titles: list[list[str]], data: list[list[str]]) -> bool:
    """Else `text`, over lines such as `Hello,world`, might be one column that lacks its quotes."""
    if not all(_has_one_cell(row) or row[0].startswith("#") for row in titles):
        return False
    is_prose = len(titles) > 1 or " " in titles[0][0].strip()
    return is_prose or has_number_column(data)
