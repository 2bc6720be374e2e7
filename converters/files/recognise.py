"""Telling a file's format, from its content first, and from its ending where that leaves a choice.

Text that is not JSON has no signature. It is a table if its ending says so, or if its first rows
have equally many cells. Otherwise it is plain text if it ends in .txt or .text or has no ending,
as with standard input. Under an unknown ending, the user must name the format.
"""

import re
import warnings
from collections.abc import Sequence

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats import all_formats
from shardfmt.converters.formats.csv.dialect import Head, looks_like_a_table
from shardfmt.converters.formats.token_files.source import holds_tokens
from shardfmt.converters.options import Options
from shardfmt.converters.source import Source
from shardfmt.errors import InputError

_COMPRESSION = re.compile(r"\.(gz|zst|bz2|xz)$")
_JSON_LINE = re.compile(r'^[ \t]*[{\[]\s*["{]', re.MULTILINE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Excel or Word file. Save it as CSV or text.",
    b"FEA1": "is a Feather file of version 1. Save it again with pyarrow.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def ending_of(name: str) -> str:
    """A file's ending in lower case, such as ".csv" for "a.CSV.gz"."""
    _, dot, ending = _COMPRESSION.sub("", name.lower().rpartition("/")[2]).rpartition(".")
    return dot and dot + ending


def format_by_ending(name: str) -> str | None:
    ending = ending_of(name)
    return next((kind for kind, format in all_formats().items() if ending in format.endings), None)


def stem_of(name: str) -> str:
    """A file's name without the endings of a compression and of a known format."""
    plain = _COMPRESSION.sub("", name)
    return plain.rpartition(".")[0] if format_by_ending(plain) else plain


def format_of(content: Content, options: Options) -> str:
    name = content.file.shown
    suggested = format_by_ending(name)
    if holds_tokens(content, suggested, options):
        return "tokens"
    if found := _proven(content, suggested, is_text=False):
        return found
    for start, fault in _OTHER_FORMATS.items():
        if content.head().startswith(start):
            raise InputError(f"{name} {fault}")
    text = content.as_text(options.encoding)
    is_asked_as_text = options.text_unit and suggested == "text"
    if not is_asked_as_text and (found := _proven(text, suggested, is_text=True)):
        return found
    is_binary = text.count_controls() * 20 > max(40, len(text.head()))
    if suggested == "tokens" and not is_binary:  # Files of any kind are called .bin.
        suggested = None
    if suggested and suggested not in ("jsonl", "json", "csv", "tsv", "text"):
        lacks_signature = all_formats()[suggested].recognises is not None
        if is_binary or not (lacks_signature and looks_like_a_table(Head.of(text), named=True)):
            return suggested  # If it is not that, its reader will say so.
    elif is_binary and suggested not in ("jsonl", "json"):
        raise InputError(
            f"{name} is binary, or text that lacks a byte order mark. If it is text, name its "
            "encoding, as in --encoding utf-16-le (encoding=). Otherwise save it as Parquet."
        )
    return _unproven_text(text.with_line_feeds(), suggested, options)


def sources_in(content: Content, kind: str, options: Options) -> Sequence[Source]:
    """What a file holds, if it is read in the format `kind`."""
    format = all_formats()[kind]
    if format.is_text and not content.file.size:
        warnings.warn(f"{content.file.shown} is empty.", stacklevel=2)
    return format.read(content.as_text(options.encoding) if format.is_text else content, options)


def _proven(content: Content, suggested: str | None, *, is_text: bool) -> str | None:
    for kind, format in all_formats().items():
        recognises = format.recognises if format.is_text == is_text else None
        if recognises and recognises(content, suggested):
            return kind
    return None


def _unproven_text(content: Content, suggested: str | None, options: Options) -> str:
    """Tables, prose and JSON Lines with a bad first line have no signature to tell them apart."""
    if suggested in ("csv", "tsv"):
        return suggested
    name, head = content.file.shown, Head.of(content)
    is_json = suggested in ("jsonl", "json")
    if options.text_unit and not is_json:
        return "text"
    if suggested != "text" and (not head.text.strip() or _JSON_LINE.search(head.text)):
        return "jsonl"  # Empty, or with a bad first line.
    if not is_json and (options.delimiter or options.column_names or options.header is not None):
        return "csv"
    if looks_like_a_table(head, named=suggested is not None):
        if suggested == "text":
            warnings.warn(
                f"{name} is read as a table with a header. For lines of text, pass --format text.",
                stacklevel=2,
            )
        return "csv"
    if is_json or suggested == "text" or not ending_of(name):
        return "jsonl" if is_json else "text"
    raise InputError(
        f"{name} is text, but not JSON or a table. Name its format, as in --format text (format=)."
    )
