"""The options that say how to read source files."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardfmt import options
from shardfmt.errors import UsageError

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "tar", "mds")
TEXT_UNITS = ("line", "paragraph", "file")

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}


@dataclass(frozen=True)
class Reading:
    """None leaves a matter to be decided from each file."""

    format: str | None = None
    """Read files as jsonl, json, csv, tsv, text, parquet, arrow, tar or mds, whatever they seem."""
    header: bool | None = None
    """Whether the first row of a CSV or TSV file names its columns."""
    column_names: tuple[str, ...] | None = None
    """Names for the columns of a CSV or TSV file that has no header, or in place of its header."""
    delimiter: str | None = None
    """The character between the cells of a CSV file, or "tab"."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8 and have no byte order mark, such as cp1252."""
    text_unit: str | None = None
    """What makes one sample of a text file: a line (the default), a paragraph or the file."""
    skip_bad_rows: bool = False
    """Set rows that cannot be converted aside in a file, with their reasons, and go on."""

    @classmethod
    def of(
        cls,
        *,
        format: str | None = None,
        header: bool | None = None,
        column_names: Iterable[str] | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        text_unit: str | None = None,
        skip_bad_rows: bool = False,
    ) -> "Reading":
        """From users' arguments."""
        return cls(
            None if format is None else options.choice("format", format, FORMATS),
            None if header is None else _flag("header", header),
            None if column_names is None else _column_names(column_names),
            None if delimiter is None else _delimiter(delimiter),
            None if encoding is None else _encoding(encoding),
            None if text_unit is None else options.choice("text_unit", text_unit, TEXT_UNITS),
            _flag("skip_bad_rows", skip_bad_rows),
        )


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def _column_names(value: Any) -> tuple[str, ...]:
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = options.names("column_names", given)
    if not names or len(names) < len(given):
        raise UsageError(f"column_names must give each column a name of its own, not {given!r}.")
    return names


def _delimiter(value: Any) -> str:
    character = _DELIMITER_NAMES.get(value, value) if isinstance(value, str) else ""
    if len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise UsageError(
            f'delimiter must be "tab" or one ASCII character, such as ";", not {value!r}.'
        )
    return character


def _encoding(value: Any) -> str:
    try:
        "a".encode(value)  # Unlike a look-up, this refuses codecs such as base64.
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f'encoding must name a text encoding, such as "cp1252", not {value!r}.'
        ) from None
