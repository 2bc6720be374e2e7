"""What a format tells the rest of the package about itself."""

import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from shardfmt.converters.files.content import Content
from shardfmt.converters.options import Options
from shardfmt.converters.source import Source
from shardfmt.errors import UsageError
from shardfmt.format import types
from shardfmt.storage.store import Store


class Rank(enum.IntEnum):
    """The order in which kinds of files are taken for a folder's data.

    Only the files of the first rank that a folder has are converted. Others are labels or notes.
    """

    RECORDS = enum.auto()
    DATASETS = enum.auto()
    DOCUMENTS = enum.auto()
    ARCHIVES = enum.auto()
    TABLES = enum.auto()
    TEXT = enum.auto()
    TOKENS = enum.auto()


@dataclass(frozen=True)
class Folder:
    """How a dataset lies in a folder, for a format whose index file lists its data files."""

    called: str
    """What messages call such a folder."""
    index: str
    """The index file's name."""
    find: Callable[[Store, list[str]], tuple[list[str], list[str]]]
    """Of a folder's files: the indexes to read, and all the files that those account for."""
    exported: re.Pattern[str]
    """The names that an export writes, and so the only ones that it may replace."""


@dataclass(frozen=True)
class Export:
    """A dataset on its way out."""

    path: Path
    """The local file or folder to write."""
    name: str
    """What it will be called."""
    kind: pa.StructType
    blocks: Callable[[], Iterator[pa.StructArray]]
    """Each call reads the samples from the start."""
    python: str | None
    """The user's choice of a Python to run another library's writer in."""


@dataclass(frozen=True)
class Format:
    """A file format that can be converted: how to recognise it, read it and perhaps export it.

    A format sees only decompressed content, so compression, encodings, folders and URLs need no
    code of its own.
    """

    read: Callable[[Content, Options], Sequence[Source]]
    """The sources in a file: the file itself, or the files that it lists."""
    endings: tuple[str, ...] = ()
    """In lower case, with the dot."""
    rank: Rank = Rank.RECORDS
    is_text: bool = False
    """Whether `read` and `recognises` get the content in UTF-8, without a byte order mark."""
    recognises: Callable[[Content, str | None], bool] | None = None
    """Whether the content proves the format, given the one that the ending suggests, if any."""
    folder: Folder | None = None
    write: Callable[[Export], None] | None = None


def cannot_keep(field: pa.Field, fault: str, advice: str = "Export Parquet") -> UsageError:
    """The error for a column that an export could not give back with the same values."""
    return UsageError(
        f"{field.name!r} holds {types.describe(field.type)}{fault}. {advice}, or choose other "
        "columns with --column."
    )
