"""Manifests: records of any format that name files, such as NeMo's or a `metadata.csv`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shardfmt.converters.formats.media.embed import (
    FileField,
    embedded,
)
from shardfmt.converters.formats.media.fields import file_fields, records_in
from shardfmt.converters.formats.media.paths import Finder
from shardfmt.converters.formats.records import Record
from shardfmt.converters.source import Chunk, File, Piece, Source
from shardfmt.errors import RecordError
from shardfmt.format import arrays
from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.storage.store import Store

# A piece reads its stretch of the manifest from the start, to find its own rows there.
_STRETCH_SIZE = 2**20


@dataclass(frozen=True)
class _Rows:
    """Some rows of a stretch of a manifest, with their files."""

    stretch: Piece
    rows: range
    ends_stretch: bool
    fields: Sequence[FileField]
    is_remote: bool
    skip_bad_rows: bool

    @property
    def name(self) -> str:
        return self.stretch.name

    def read(self) -> Iterator[Chunk]:
        first, wanted = 0, self.rows
        for chunk in self.stretch.read():
            if first >= wanted.stop and not self.ends_stretch:
                return
            rows = range(max(0, wanted.start - first), min(len(chunk.records), wanted.stop - first))
            before = max(0, first - wanted.start) / max(1, len(wanted))
            # What the manifest's reader found is reported by the piece with the chunk's start.
            if first >= wanted.start and (chunk.bad or chunk.findings):
                nothing = arrays.join_struct({}, 0)
                yield Chunk(nothing, chunk.place, before, chunk.bad, None, chunk.findings)
            for each in embedded(chunk, rows, self.fields, self.is_remote, self.skip_bad_rows):
                yield replace(each, done=before + each.done * len(rows) / len(wanted))
            first += len(chunk.records)


@dataclass(frozen=True)
class Manifest:
    """A manifest with the files that it names. It is cut into pieces by the sizes of those."""

    records: Source
    fields: Sequence[FileField]
    stretches: Sequence[tuple[Piece, Ints]]
    """The manifest's own pieces, each with the bytes of every row's files."""
    embedded: Sequence[File]
    skip_bad_rows: bool
    in_split: str | None = None

    @classmethod
    def of(cls, records: Source, folder: Store, finder: Finder, skip_bad_rows: bool) -> "Manifest":
        """Reads the manifest twice: for the fields that hold paths, and for the files' sizes."""
        pieces = records.split(-(-records.size // _STRETCH_SIZE) or 1)
        fields = file_fields(records.name, pieces, folder, finder)
        files: dict[tuple[str, str], File] = {}

        def size_of(record: Record) -> int:
            size = 0
            for each in fields:
                with suppress(RecordError):  # The piece that has this row will report it.
                    for place in map(each.locate, filter(None, each.paths(record))):
                        if file := finder.find(place):
                            files[place.folder.location, place.name] = file
                            size += file.size
            return size

        stretches = [
            (each, np.fromiter(map(size_of, records_in(each)), np.int64)) for each in pieces
        ]
        return cls(records, fields, stretches, list(files.values()), skip_bad_rows)

    @property
    def name(self) -> str:
        return self.records.name

    @property
    def size(self) -> int:
        return self.records.size + sum(int(sizes.sum()) for _, sizes in self.stretches)

    @property
    def identity(self) -> str | None:
        return self.records.identity

    def split(self, count: int) -> list[Piece]:
        """A stretch of the manifest gives at least one piece, so there may be more than asked."""
        is_remote, total = any(file.folder.is_remote for file in self.embedded), max(1, self.size)
        return [
            _Rows(piece, rows, rows.stop == len(sizes), self.fields, is_remote, self.skip_bad_rows)
            for piece, sizes in self.stretches
            for rows in ranges_by_size(sizes, round(count * int(sizes.sum()) / total))
        ]


def ranges_by_size(sizes: Ints, count: int) -> list[range]:
    """At least one range and at most `count`, of things that have about equal sizes together."""
    starts = offsets_of(sizes)
    inner = starts.searchsorted(np.linspace(0, starts[-1], max(1, count) + 1)[1:-1])
    cuts = sorted({0, *inner.tolist(), len(sizes)})
    return [range(*ends) for ends in pairwise(cuts)] or [range(0)]
