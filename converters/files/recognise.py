"""A file's format, from its content first and from its ending where that leaves a choice."""

import codecs
import json
import re
import warnings

from shardfmt.converters.files.opening import HEAD_SIZE, Content
from shardfmt.converters.formats.csv.dialect import Sample, looks_like_a_table
from shardfmt.converters.formats.mds.index import is_mds_index
from shardfmt.converters.formats.tar.members import is_tar
from shardfmt.converters.reading import Reading
from shardfmt.errors import InputError

ENDINGS = {
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "json": (".json",),
    "tar": (".tar", ".tgz"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt", ".text"),
}

_COMPRESSION = re.compile(r"\.(gz|zst|bz2|xz)$")
_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_JSON_LINE = re.compile(r'^[ \t]*[{\[]\s*["{]', re.MULTILINE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Excel or Word file. Save it as CSV or text.",
    b"FEA1": "is a Feather file of version 1. Save it again with pyarrow.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def ending_of(name: str) -> str:
    """In lower case, and without that of a compression."""
    _, dot, ending = _COMPRESSION.sub("", name.lower().rpartition("/")[2]).rpartition(".")
    return dot and dot + ending


def format_by_ending(name: str) -> str | None:
    ending = ending_of(name)
    return next((kind for kind, endings in ENDINGS.items() if ending in endings), None)


def stem_of(name: str) -> str:
    """Without the endings of a compression and of a known format."""
    plain = _COMPRESSION.sub("", name)
    return plain.rpartition(".")[0] if format_by_ending(plain) else plain


def is_mds_shard(name: str) -> bool:
    return _MDS_SHARD.search(name) is not None


def format_of(content: Content, reading: Reading) -> str:
    name, head = content.file.shown, content.head()
    claimed = format_by_ending(name)
    if found := _binary_format(head, claimed):
        return found
    for start, fault in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise InputError(f"{name} {fault}")
    text = content.as_text(reading.encoding)
    if is_mds_index(head := text.head()) and name.endswith("index.json"):
        return "mds"
    if not (reading.text_unit and claimed == "text") and (found := _json_format(head, claimed)):
        return found
    if is_mds_shard(name):
        return "mds"
    is_binary = len(_CONTROLS.findall(head)) * 20 > max(40, len(head))
    if claimed in ("parquet", "arrow", "tar"):
        if is_binary or not looks_like_a_table(Sample.of(text), named=True):
            return claimed  # Its reader will say what is wrong.
    elif is_binary and claimed not in ("jsonl", "json"):
        raise InputError(
            f"{name} is binary, or text that lacks a byte order mark. If it is text, name its "
            "encoding, as in --encoding utf-16-le (encoding=). Otherwise save it as Parquet."
        )
    return _text_format(text.with_line_feeds(), claimed, reading)


def _binary_format(head: bytes, claimed: str | None) -> str | None:
    is_text = claimed in ("csv", "tsv", "text") and not _CONTROLS.search(head)
    if head.startswith(b"PAR1") and not is_text:
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")) and not is_text:
        return "arrow"
    return "tar" if is_tar(head) else None


def _json_format(head: bytes, claimed: str | None) -> str | None:
    text = head.replace(codecs.BOM_UTF8, b"").lstrip().decode(errors="replace")
    if re.match(r"\[\s*(\{\s*[\"}]|\]\s*$)", text) or (claimed == "json" and text[:1] == "["):
        return "json"
    if not re.match(r'\{\s*["}]', text):
        return None
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):  # It is faulty, or longer than the head.
        first_line, is_whole, _ = text.partition("\n")
        if first_line.strip() == "{":
            return "json"
        if not is_whole and len(head) == HEAD_SIZE:
            return "jsonl"
        if claimed == "json" and first_line.rstrip().endswith((",", "[", "{")):
            return "json"
        return None if claimed in ("csv", "tsv", "text") else "jsonl"
    if "\n" in text[:end]:
        return "json"
    is_a_cell = claimed in ("csv", "tsv", "text") and text[end:].partition("\n")[0].strip()
    return None if is_a_cell else "jsonl"


def _text_format(content: Content, claimed: str | None, reading: Reading) -> str:
    if claimed in ("csv", "tsv"):
        return claimed
    name, sample = content.file.shown, Sample.of(content)
    is_json = claimed in ("jsonl", "json")
    if reading.text_unit and not is_json:
        return "text"
    if claimed != "text" and (not sample.text.strip() or _JSON_LINE.search(sample.text)):
        return "jsonl"  # Empty, or with a bad first line.
    if not is_json and (reading.delimiter or reading.column_names or reading.header is not None):
        return "csv"
    if looks_like_a_table(sample, named=claimed is not None):
        if claimed == "text":
            warnings.warn(
                f"{name} is read as a table with a header. For lines of text, pass --format text.",
                stacklevel=2,
            )
        return "csv"
    if is_json or claimed == "text" or not ending_of(name):
        return "jsonl" if is_json else "text"
    raise InputError(
        f"{name} is text, but not JSON or a table. Name its format, as in --format text (format=)."
    )
