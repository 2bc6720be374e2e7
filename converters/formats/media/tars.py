"""WebDataset tars with a Parquet file of metadata beside each, as img2dataset writes them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.records import set_aside
from shardfmt.converters.source import BadRow, Chunk, Piece, Source
from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.to_python import to_python
from shardfmt.options import quoted

_KEYS = ("key", "__key__")
_FAILED = Finding("left out, whose status says that the download failed", noun="metadata row")
_UNDESCRIBED = Finding(
    "in a tar that its Parquet file does not list",
    "The columns of that file are null there. Check that the two belong together.",
)


@dataclass(frozen=True)
class DescribedTar:
    """A tar's samples, each with the columns of the row that has its key."""

    tar: Source
    metadata: Source
    skip_bad_rows: bool
    in_split: str | None = None

    @property
    def name(self) -> str:
        return self.tar.name

    @property
    def size(self) -> int:
        return self.tar.size

    @property
    def identity(self) -> str | None:
        return self.tar.identity

    def split(self, count: int) -> list[Piece]:
        return [self]

    def read(self) -> Iterator[Chunk]:
        rows = arrays.concat([chunk.records for chunk in _chunks(self.metadata)])
        numbers, unseen = self._numbers(rows), np.ones(len(rows), bool)
        for chunk in _chunks(self.tar):
            keys = to_python(chunk.records.field("__key__")) if len(chunk.records) else []
            found = [numbers.get(key, numbers.get(_as_number(key))) for key in keys]
            unseen[[number for number in found if number is not None]] = False
            strays = [Found(_UNDESCRIBED, chunk.place(n)) for n, f in enumerate(found) if f is None]
            described = _beside(chunk, rows.take(pa.array(found, pa.int64())))
            yield replace(described, findings=[*chunk.findings, *strays])
        if unseen.any():
            yield self._without_files(rows, np.flatnonzero(unseen).tolist())

    def _numbers(self, rows: pa.StructArray) -> dict[Any, int]:
        """Each key's row."""
        columns = arrays.split_struct(rows)
        if (name := next((name for name in _KEYS if name in columns), None)) is None:
            raise InputError(
                f"{self.metadata.name} has no column 'key' to match its rows with the samples of "
                f"{self.name}, only {quoted(columns)}. Add one, or pass --format tar."
            )
        numbers: dict[Any, int] = {}
        for number, key in enumerate(to_python(columns[name])):
            if key is not None and numbers.setdefault(key, number) != number:
                raise InputError(
                    f"{self.metadata.name}, row {number + 1}: the key {key!r:.80} is also that of "
                    f"row {numbers[key] + 1}. Keep one of them."
                )
        return numbers

    def _without_files(self, rows: pa.StructArray, numbers: list[int]) -> Chunk:
        """Reports the rows that the tar has no sample for."""
        bad, failed = [], []
        for number, row in zip(numbers, to_python(rows.take(numbers)), strict=True):
            place = f"{self.metadata.name}, row {number + 1}"
            if str(row.get("status")).startswith("failed"):
                failed.append(Found(_FAILED, place))
                continue
            reason = f"{self.name} has no sample with its key. Get a whole copy of that tar."
            bad.append(set_aside(BadRow(place, reason, repr(row)), self.skip_bad_rows))
        return Chunk(arrays.join_struct({}, 0), lambda _: self.name, 1, bad, None, failed)


def _chunks(source: Source) -> Iterator[Chunk]:
    return (chunk for piece in source.split(1) for chunk in piece.read())


def _as_number(key: str) -> int | None:
    """A table may have turned the key 000017 into 17."""
    return int(key) if key.isdecimal() and len(key) < 20 else None


def _beside(chunk: Chunk, rows: pa.StructArray) -> Chunk:
    """The chunk with the columns of `rows` that it lacks."""
    own = arrays.split_struct(chunk.records)
    more = {name: each for name, each in arrays.split_struct(rows).items() if name not in own}
    values = to_python(arrays.join_struct(more, len(rows)))
    originals = [a | b for a, b in zip(chunk.originals or (), values, strict=True)]
    return replace(chunk, records=arrays.join_struct(own | more, len(rows)), originals=originals)
