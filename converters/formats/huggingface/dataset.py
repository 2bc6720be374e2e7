"""A Hugging Face `Dataset` as a source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow as pa
from datasets.table import InMemoryTable, embed_table_storage

from shardfmt.converters.formats.arrow.table import SentTable, TableSource
from shardfmt.converters.formats.huggingface.features import class_labels_of, table_chunks
from shardfmt.converters.source import Chunk, Piece, even_ranges

_BATCH_SIZE, _HASHED_SIZE = 2**22, 2**28


@dataclass(frozen=True)
class DatasetSource:
    """Some rows of a `Dataset`, after any selection or shuffle. It is its own kind of piece."""

    data: Any
    first: int = 0
    name = "the dataset"

    @property
    def size(self) -> int:
        return int(self.data.data.nbytes * len(self.data) // max(1, len(self.data.data)))

    @property
    def class_labels(self) -> dict[str, list[str]]:
        return class_labels_of(self.data.features)

    @property
    def identity(self) -> str | None:
        # Its own fingerprint is free, but may differ between processes that hold equal rows.
        if self.size > _HASHED_SIZE:
            return str(self.data._fingerprint)
        return TableSource(self.data[:].replace_schema_metadata().combine_chunks()).identity

    def split(self, count: int) -> list[Piece]:
        if len(spans := even_ranges(len(self.data), count)) == 1:
            return [self]
        return [DatasetSource(self.data.select(rows), rows.start) for rows in spans]

    def read(self) -> Iterator[Chunk]:
        count, passed = len(self.data), 0
        step = max(1, min(count * _BATCH_SIZE // (self.size + 1), 2**16))
        if datasets.features.features.require_storage_embed(self.data.features):
            step = min(step, 64)  # The files that it names may be large.
        for start in range(0, max(1, count), step):
            table = embed_table_storage(self.data[start : start + step].combine_chunks())
            numbers = range(self.first + start + 1, self.first + count + 1)
            for chunk in table_chunks(table, self.name, numbers):
                passed += len(chunk.records)
                yield replace(chunk, done=passed / max(1, count))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.data.cache_files:  # It travels as the names of its files.
            return DatasetSource, (self.data, self.first)
        return _received, (SentTable(self.data[:]), self.first)


def _received(rows: pa.Table, first: int) -> DatasetSource:
    table = InMemoryTable(rows)
    return DatasetSource(
        datasets.Dataset(table, fingerprint="received").with_format("arrow"), first
    )
