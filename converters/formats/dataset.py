"""One of our own datasets, or a view of it, as a source. This is how a dataset is rewritten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from shardfmt.converters.formats.arrow.table import batch_chunks
from shardfmt.converters.options import Options
from shardfmt.converters.source import Chunk, Piece, Source, even_ranges
from shardfmt.errors import UsageError
from shardfmt.format import class_labels, history
from shardfmt.format.class_labels import ClassLabels
from shardfmt.format.combine import common_declared, common_made_with, common_tokenizer
from shardfmt.format.manifest import Declared, Tokenizer
from shardfmt.format.token_columns import mask_of
from shardfmt.read.join import content_of
from shardfmt.read.reader import Reader
from shardfmt.read.scan import count, scan, stored_range
from shardfmt.write.columns import empty_batch


@dataclass(frozen=True)
class StoredSource:
    """The selected samples among the stored `rows`, with their ids. It is its own kind of piece."""

    reader: Reader
    rows: range

    @property
    def class_labels(self) -> ClassLabels:
        return class_labels.of(self.reader.manifest)

    @property
    def name(self) -> str:
        return self.reader.store.location

    @property
    def size(self) -> int:
        owners = {name: self.reader.owner_of(name) for name in self.reader.schema.names}
        stored = sum(int(each.runs.raw_size.sum()) for each in set(owners.values()))
        stored += sum(int(owners[name].run_large(name).sum()) for name in self.reader.large_columns)
        return stored * count(self.reader) // max(1, len(self.reader))

    @property
    def identity(self) -> str:
        return f"dataset {content_of(self.reader)}"

    def split(self, parts: int) -> list[Piece]:
        spans = even_ranges(count(self.reader), parts)
        rows = [stored_range(self.reader, span.start, span.stop) for span in spans]
        reader = self.reader.without_tables()  # Each piece is sent to a worker.
        return [StoredSource(reader, each) for each in rows]

    def read(self) -> Iterator[Chunk]:
        if not self.rows:  # Even an empty dataset gives its columns.
            yield from batch_chunks(empty_batch(self.reader.schema), self.name, "sample", [], 1)
        for indices, table in scan(self.reader, self.reader.schema.names, self.rows):
            done = (int(indices[-1]) + 1 - self.rows.start) / len(self.rows)
            batch = pa.concat_batches(table.to_batches())
            yield from batch_chunks(batch, self.name, "sample", indices.tolist(), done)


def stored_source(reader: Reader, options: Options) -> StoredSource:
    kept = options.columns or ()
    for name, mask in ((name, mask_of(name)) for name in kept if name in reader.manifest.lists):
        if mask in reader.schema.names and mask not in kept:
            raise UsageError(
                f"{reader.store.location} says in {mask!r} which tokens of {name!r} are trained "
                f"on. Without it, all would be. Add {mask!r} to the columns."
            )
    return StoredSource(reader, range(len(reader)))


@dataclass(frozen=True)
class Inherited:
    """What the datasets among the sources say about their samples, which a rewrite keeps."""

    tokenizer: Tokenizer | None
    declared: Declared | None
    made_with: dict[str, Any]

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "Inherited":
        """Gather it from the sources. Raises `UsageError` if their tokens do not go together."""
        manifests = {s.name: s.reader.manifest for s in sources if isinstance(s, StoredSource)}
        made_with = common_made_with(list(manifests.values()))
        made_with.pop(history.KEY, None)
        return cls(common_tokenizer(manifests), common_declared(manifests), made_with)

    def tokens(
        self, columns: Sequence[str], eos_id: int | None, pad_id: int | None
    ) -> tuple[Tokenizer | None, Declared | None]:
        """The tokeniser of those of its columns that are left, or else the declared tokens.

        An end or pad token that the call states takes the place of the inherited one.
        """
        given = {"eos_id": eos_id, "pad_id": pad_id}
        stated = {name: value for name, value in given.items() if value is not None}
        tokenizer = self.tokenizer
        if tokenizer and (kept := [name for name in tokenizer.token_columns if name in columns]):
            several = tuple(kept) if len(kept) > 1 else ()
            return replace(tokenizer, column=kept[0], columns=several, **stated), None
        declared = replace(self.declared or Declared(), **stated)
        return None, None if declared == Declared() else declared
