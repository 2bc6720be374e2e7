"""Folders of media, in which each file is a sample and its subfolder is its class."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from posixpath import basename, dirname, splitext
from typing import Any

import numpy as np

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.json.values import parse_value
from shardfmt.converters.formats.media.embed import FileField, embedded
from shardfmt.converters.formats.media.manifest import ranges_by_size
from shardfmt.converters.formats.media.paths import Located, as_text
from shardfmt.converters.formats.records import Record, not_utf8
from shardfmt.converters.source import Chunk, File, Piece, Source
from shardfmt.errors import InputError, RecordError
from shardfmt.format import class_labels
from shardfmt.format.from_python import from_records
from shardfmt.format.manifest import Manifest, decode_schema
from shardfmt.options import quoted
from shardfmt.storage.store import Store
from shardfmt.wording import counted

LABEL = "label"
CAPTIONS = {".txt": "text", ".json": "json"}
"""The column for a file that has a media file's name but for this ending."""

_Folder = tuple[str, ...]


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


def with_labels(splits: Mapping[str, list[Source]]) -> dict[str, list[Source]]:
    """The sources of a whole conversion, with one numbering of classes for all media folders."""
    folders: dict[int, dict[str, _Folder]] = defaultdict(dict)
    for sources in splits.values():
        ours = [source for source in sources if isinstance(source, MediaFolder)]
        for source in ours:
            for folder in {dirname(name) for name in source.names}:
                folders[id(source)][folder] = tuple(filter(None, folder.split("/")))[source.depth :]
        # A shell hands over pets/* as one folder for each class.
        if len(ours) > 1 and not any(any(folders[id(source)].values()) for source in ours):
            for source in ours:
                own_name = source.name.rstrip("/").rpartition("/")[2]
                folders[id(source)] = dict.fromkeys(folders[id(source)], (own_name,))
    by_split = {
        split: {each for source in sources for each in folders[id(source)].values() if each}
        for split, sources in splits.items()
    }
    for split in _unsorted_splits(by_split):
        del by_split[split]
        folders |= {id(source): {} for source in splits[split]}
    classes = _classes(set[_Folder]().union(*by_split.values()))
    names = sorted(set(classes.values()))
    numbers = {name: number for number, name in enumerate(names)}

    def labelled(source: Source) -> Source:
        if not isinstance(source, MediaFolder) or len(names) < 2:
            return source
        labels = {key: numbers[classes[each]] for key, each in folders[id(source)].items() if each}
        if labels and (loose := [name for name in source.names if dirname(name) not in labels]):
            warnings.warn(
                f"{source.name} has {counted(len(loose), 'file')} outside its classes' folders, "
                f"such as {loose[0]!r}, whose {LABEL!r} is null. Move each into its class.",
                stacklevel=2,
            )
        return replace(source, labels=labels, class_labels={LABEL: [*map(as_text, names)]})

    return {split: list(map(labelled, sources)) for split, sources in splits.items()}


def check_append(sources: Sequence[Source], base: Manifest, location: str) -> None:
    """Refuse media whose classes might not get the numbers that they have in a dataset."""
    if LABEL not in decode_schema(base.schema).names:
        return
    theirs = class_labels.of(base).get(LABEL)
    for source in (each for each in sources if isinstance(each, MediaFolder)):
        ours = source.class_labels.get(LABEL)
        folders = {basename(dirname(f"{source.name}/{name}")) for name in source.names}
        if ours is None:  # Files of a single class get no label.
            fits = folders.isdisjoint(theirs or ())
        else:
            fits = theirs is not None and class_labels.first_difference(ours, theirs) is None
        if not fits:
            raise InputError(
                f"The classes of {source.name}, {quoted(ours or sorted(folders), 5)}, might not "
                f"get the numbers that they have in {location}, whose classes are "
                f"{quoted(theirs, 5) if theirs else 'not named'}.\nConvert the old and the new "
                f"folders in one call, or set {LABEL!r} yourself with --map (map=)."
            )


def _unsorted_splits(by_split: Mapping[str, set[_Folder]]) -> list[str]:
    """Those with only one folder, which is no class of the others, as in test/unknown."""
    known = {folder[0] for own in by_split.values() if len(own) > 1 for folder in own}
    single = {split: min(own)[0] for split, own in by_split.items() if len(own) == 1}
    return [split for split, name in single.items() if known and name not in known]


def _classes(folders: set[_Folder]) -> dict[_Folder, str]:
    """Each folder's class: its own name, with as many of those above it as tell it from others.

    A folder that lies deeper than others belongs to the class above it.
    """
    depth = min(map(len, folders), default=0)
    paths = {folder[:depth] for folder in folders}
    levels = [level for level in range(depth) if len({path[level] for path in paths}) > 1]
    if levels and len({path[levels[-1]] for path in paths}) == len(paths):
        levels = levels[-1:]
    return {folder: "/".join(folder[level] for level in levels) for folder in folders}
