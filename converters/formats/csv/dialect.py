"""How a CSV or TSV file is written, judged from its first rows."""

import importlib.util
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

from shardfmt.converters.files.content import HEAD_SIZE, Content
from shardfmt.errors import InputError
from shardfmt.options import quoted

MAX_ROW_SIZE = 2**26
"""Less than other records may take, since the parser needs up to 8 bytes for each."""

_DELIMITERS = ",;\t|"
_ROWS = 200
EXCEL_HINT = re.compile(r'"?sep=([^"\r\n\ufffd])"?[,;\t]*\r?\n', re.IGNORECASE | re.ASCII)
"""A first line that names the delimiter."""
_QUOTED_BETWEEN_TABS = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\r\n])|\Z)')
_QUOTED_BETWEEN_BARS = re.compile(r'(?<![^|\n])"[^"]*(?:""[^"]*)*(?:"(?![^|\r\n])|\Z)')
NAME = re.compile(r"[^\W\d][\w ./()%#:-]{0,63}(?<![ .:])|_\w*")


def _own_parser() -> Any:
    """A second instance of the module behind `csv`, so that its limit on cells is ours alone."""
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_ROW_SIZE)
    return parser


_PARSER = _own_parser()
CsvError: type[Exception] = _PARSER.Error


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    by_line: bool = False
    """Each line is a row, and a quote may be just a character, as in most TSV files."""
    is_spaced: bool = False
    """A space follows each delimiter."""

    def rows(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        """Raises `CsvError`."""
        if self.by_line:
            return map(_cells_of_line, lines, repeat(self.delimiter))
        rows: Iterator[list[str]] = _PARSER.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=strict
        )
        return rows


def _cells_of_line(line: str, delimiter: str) -> list[str]:
    """Quotes are taken off only if they are exactly those that a CSV writer would have put on."""
    line = line.rstrip("\r\n")
    if '"' in line and "\0" not in line:
        cells: list[str] = next(_PARSER.reader([line], delimiter=delimiter))
        written = (
            c.replace('"', '""').join('""') if '"' in c or delimiter in c else c for c in cells
        )
        if delimiter.join(written) == line:
            return cells
    return line.split(delimiter)


def is_blank(row: list[str]) -> bool:
    """A lone "" is how writers keep an empty value apart from a blank line."""
    return row != [""] and not any(map(str.strip, row))


@dataclass(frozen=True)
class Hints:
    """What is known of a file's dialect before its rows are looked at."""

    usual: str
    """The delimiter that the file's name suggests."""
    given: str | None
    insists_on_quotes: bool


@dataclass(frozen=True)
class Head:
    """The start of a file."""

    text: str
    is_whole: bool

    @classmethod
    def of(cls, content: Content, size: int = HEAD_SIZE) -> "Head":
        data = content.head(size)
        return cls(data.decode(errors="replace").replace("\0", "\ufffd"), len(data) < size)

    def rows(self, dialect: Dialect) -> list[list[str]]:
        """Its first rows that are whole and not blank."""
        rows = dialect.rows(io.StringIO(self.text[:MAX_ROW_SIZE], newline=""), strict=False)
        kept = (r for r in rows if not is_blank(r) and not (dialect.by_line and r == [""]))
        found = list(islice(kept, _ROWS))
        return found if self.is_whole else found[:-1]

    def dialect(self, delimiter: str, insists_on_quotes: bool = False) -> Dialect:
        if delimiter == "\t":
            return Dialect("\t", not (insists_on_quotes or self._is_quoted_between_tabs()))
        first = next(iter(self.rows(Dialect(delimiter))), [])[1:]
        is_spaced = bool(first) and all(cell.startswith(" ") for cell in first)
        if delimiter == "|" and not (is_spaced or insists_on_quotes) and self._has_bare_quotes():
            return Dialect("|", by_line=True)
        return Dialect(delimiter, is_spaced=is_spaced)

    def _has_bare_quotes(self) -> bool:
        """Whether bars separate texts that nobody has quoted, as in LJSpeech's transcripts."""
        if '"' not in _QUOTED_BETWEEN_BARS.sub("", self.text):
            return False
        return _fit(self.rows(Dialect("|", by_line=True))) == (True, 1)

    def _is_quoted_between_tabs(self) -> bool:
        cells = _QUOTED_BETWEEN_TABS.findall(self.text)
        if not cells or '"' in _QUOTED_BETWEEN_TABS.sub("", self.text):
            return False
        if self.is_whole and cells[-1].count('"') % 2:
            return False
        # Stray quotes on two lines look like one long cell, but leave every line a whole row.
        widths = {len(row) for row in self.rows(Dialect("\t", by_line=True))}
        return not (len(widths) == 1 and widths != {1} and any("\n" in cell for cell in cells))


def find_dialect(name: str, head: Head, hints: Hints) -> Dialect:
    usual = hints.usual
    if hints.given:
        return head.dialect(hints.given, hints.insists_on_quotes)
    dialects = {each: head.dialect(each, hints.insists_on_quotes) for each in _DELIMITERS}
    fits = {each: _fit(head.rows(dialect)) for each, dialect in dialects.items()}
    if usual == "\t" and fits[usual][0]:
        return dialects[usual]
    best = [each for each, fit in fits.items() if fit == max(fits.values())]
    in_first_row, share = fits[best[0]]
    if share < (1 if usual == "\t" else 0.01 if in_first_row else 0.6):
        best = [usual]
    if len(best) > 1 and "\t" not in best:
        raise InputError(
            f"{name}: its cells may be separated by any of {quoted(best)}. "
            "Say which with --delimiter (delimiter=)."
        )
    return dialects["\t" if "\t" in best else best[0]]


def _fit(rows: list[list[str]]) -> tuple[bool, float]:
    """Whether the first row has several cells, and the share of rows that agree on a number."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if rows and len(rows[0]) > 1:
        return True, widths[len(rows[0])] / len(rows)
    return False, max(widths.values(), default=0) / max(1, len(rows))


def looks_like_a_table(head: Head, *, named: bool) -> bool:
    """Whether every row has the same number of cells; if `named`, under a row of plain names."""
    for delimiter in _DELIMITERS:
        rows = head.rows(replace(head.dialect(delimiter), is_spaced=False))
        if len(rows) > 1 and _fit(rows) == (True, 1):
            is_prose = not rows[0][-1] or any(cell.startswith(" ") for cell in rows[0])
            if all(map(NAME.fullmatch, rows[0])) if named else not is_prose:
                return True
    return EXCEL_HINT.match(head.text) is not None
