"""Folders of media, in which each file is a sample and its subfolder is its class."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import dirname, splitext
from typing import Any

import numpy as np

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.json.values import parse_value
from shardfmt.converters.formats.media.embed import FileField, embedded
from shardfmt.converters.formats.media.manifest import ranges_by_size
from shardfmt.converters.formats.media.paths import Located
from shardfmt.converters.formats.records import Record, not_utf8
from shardfmt.converters.source import Chunk, File, Piece
from shardfmt.errors import InputError, RecordError
from shardfmt.format.from_python import from_records
from shardfmt.storage.store import Store

LABEL = "label"
CAPTIONS = {".txt": "text", ".json": "json"}
"""The column for a file that has a media file's name but for this ending."""


@dataclass(frozen=True)
class _Files:
    """Some files of a folder, as records that name them."""

    folder: Store
    records: Sequence[Record]
    fields: Sequence[FileField]
    skip_bad_rows: bool

    @property
    def name(self) -> str:
        return self.folder.location

    def read(self) -> Iterator[Chunk]:
        def place(row: int) -> str:
            return f"{self.name}, file {self.records[row][self.fields[0].name]!r}"

        chunk = Chunk(from_records(list(self.records)), place, 1, originals=self.records)
        rows = range(len(self.records))
        return embedded(chunk, rows, self.fields, self.folder.is_remote, self.skip_bad_rows)


@dataclass(frozen=True)
class MediaFolder:
    """The media files of one kind and one split in a folder."""

    folder: Store
    kind: str
    names: Sequence[str]
    captions: Mapping[str, Mapping[str, str]]
    """For each column of captions, their files by their names without endings."""
    embedded: Sequence[File]
    """The media and captions, but for any that are broken links."""
    encoding: str | None
    skip_bad_rows: bool
    in_split: str | None = None
    depth: int = 0
    """How many leading folders of a name lie above its class, down to that of its split."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """By subfolder."""
    class_labels: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.folder.location

    @property
    def size(self) -> int:
        return sum(file.size for file in self.embedded)

    @property
    def identity(self) -> None:
        """A rerun compares the `embedded` files."""

    def split(self, count: int) -> list[Piece]:
        locate = functools.partial(Located, self.folder)
        fields = [FileField(self.kind, self.kind, locate, is_timed=self.kind == "audio")]
        for column in self.captions:
            decode = functools.partial(_caption, column, self.encoding)
            fields.append(FileField(column, column, locate, decode=decode))
        sizes = {file.name: file.size for file in self.embedded}
        spans = ranges_by_size(np.array([sizes.get(name, 0) for name in self.names]), count)
        return [
            _Files(
                self.folder, [self._record(self.names[n]) for n in s], fields, self.skip_bad_rows
            )
            for s in spans
        ]

    def _record(self, name: str) -> Record:
        record: Record = {self.kind: name}
        if self.labels:
            record[LABEL] = self.labels.get(dirname(name))
        return record | {key: files.get(splitext(name)[0]) for key, files in self.captions.items()}


def _caption(column: str, encoding: str | None, file: Located, data: bytes) -> Any:
    content = Content(File(file.folder, len(data), None, file.name), data).as_text(encoding)
    try:
        text = content.head(4 * len(data) + 1)  # All of it, however it grows in UTF-8.
    except InputError as error:
        raise RecordError(str(error)) from None
    try:
        if column == "json":
            return parse_value(text)
        return re.sub("\r\n?", "\n", text.decode()).rstrip()
    except UnicodeDecodeError as error:
        raise RecordError(f"in {file.shown}, {not_utf8(error)}") from None
    except RecordError as error:
        raise RecordError(f"in {file.shown}, {error}") from None
