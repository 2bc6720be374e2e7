"""The names of a CSV or TSV file's columns."""

import re
from collections import Counter

from shardfmt.converters.findings import Finding
from shardfmt.converters.formats.csv.dialect import NAME
from shardfmt.converters.options import Options
from shardfmt.errors import InputError
from shardfmt.format import types
from shardfmt.options import quoted

NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?\s*|\d{4}-\d\d-\d\d.*", re.I)
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
_SAY_WHICH = (
    "Pass --header (header=True) if that row names the columns, or --no-header (header=False) "
    "if it is data."
)

_IS_KEPT = "That row becomes a sample like the others. If it is not one, remove it."
UNITS = Finding("whose first row below the header seems to hold units", _IS_KEPT, "file")
TOTALS = Finding("whose last row seems to hold totals", _IS_KEPT, "file")


def has_header(options: Options) -> bool:
    return options.column_names is None if options.header is None else options.header


def column_names(name: str, rows: list[list[str]], options: Options) -> tuple[str, ...]:
    """`rows` are the file's first. Raises if a row might be lost, or a column misnamed."""
    if rows and options.header is None and options.column_names == tuple(map(str.strip, rows[0])):
        raise InputError(f"{name}: the first row holds the names that were given. {_SAY_WHICH}")
    if options.column_names or not rows:
        return options.column_names or ()
    if len(rows[0]) > types.MAX_FIELDS:
        raise InputError(f"{name} has more than {types.MAX_FIELDS:,} columns. Join some of them.")
    width = max(filled_width(row[: len(rows[0])]) for row in rows) or 1
    if not has_header(options):
        return tuple(f"column_{number + 1}" for number in range(len(rows[0])))
    cells = [cell.strip() for cell in rows[0][:width]]
    fault = _too_narrow(cells, rows[1:])
    if options.header is None:
        fault = fault or _like_data(cells, rows[1:]) or _mostly_unnamed(cells, rows[1:])
    names = [cell or f"column_{number + 1}" for number, cell in enumerate(cells)]
    if fault := fault or _repeated(names):
        raise InputError(f"{name}: {fault}")
    return tuple(names)


def is_totals(row: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(row[0])) and any(map(NUMBER.fullmatch, row))


def starts_with_units(rows: list[list[str]]) -> bool:
    """Whether the first has no number, and holds something only above columns of numbers."""
    if len(rows) < 3 or len(rows[0]) < 2 or any(map(NUMBER.fullmatch, rows[0])):
        return False
    filled = (number for number, cell in enumerate(rows[0]) if cell.strip())
    columns = [[row[n] for row in rows[1:] if n < len(row) and row[n]] for n in filled]
    return all(below and all(map(NUMBER.fullmatch, below)) for below in columns)


def filled_width(row: list[str]) -> int:
    """Its cells up to the last that holds something. Spreadsheets often write more."""
    return next((len(row) - n for n, cell in enumerate(reversed(row)) if cell.strip()), 0)


def _too_narrow(cells: list[str], rows: list[list[str]]) -> str | None:
    wider = Counter(len(row) for row in rows if filled_width(row) > len(cells))
    for width, count in wider.most_common(1):
        if count >= 3 and count * 2 > len(rows):
            return (
                f"most rows have {width} cells, but the first, {quoted(cells, 3):.80}, has "
                f"{len(cells)}. Remove any title or notes above the header, put cells that hold "
                "the delimiter in quotes, or name another with --delimiter (delimiter=)."
            )
    return None


def _like_data(cells: list[str], rows: list[list[str]]) -> str | None:
    others = [row for row in rows if row[: len(cells)] != cells]
    for number, cell in enumerate(cells):
        below = [row[number].strip() for row in others if number < len(row)]
        is_label = cell and len(cells) > 1 and below.count(cell) * 10 >= max(11, len(below))
        if is_label or NUMBER.fullmatch(cell):
            return f"the first row may not be a header, as it holds {cell!r:.60}. {_SAY_WHICH}"
    return None


def _starts_with_names(rows: list[list[str]]) -> bool:
    """Whether the first has only names, one of them above a column of numbers."""
    return len(rows) > 2 and all(map(NAME.fullmatch, rows[0])) and has_number_column(rows[1:])


def has_number_column(rows: list[list[str]]) -> bool:
    return any(all(map(NUMBER.fullmatch, column)) for column in zip(*rows, strict=False))


def _mostly_unnamed(cells: list[str], rows: list[list[str]]) -> str | None:
    unnamed = cells[1:].count("")
    if unnamed > 1 or (unnamed and (len(cells) == 2 or _starts_with_names(rows))):
        return (
            f"the first row leaves {unnamed} of {len(cells)} columns without a name. If it is a "
            f"title, or the upper of two header rows, remove it. {_SAY_WHICH}"
        )
    return None


def _repeated(names: list[str]) -> str | None:
    if any("\ufffd" in name for name in names):
        return "the header is not UTF-8. Name its encoding, as in --encoding cp1252 (encoding=)."
    twice, count = Counter(names).most_common(1)[0]
    if count > 1:
        return (
            f"two columns are named {twice!r}. Rename one, or name them all with --header "
            "--column-names A,B,... (header=True, column_names=). If that row is data, pass "
            "--column-names alone."
        )
    return None
