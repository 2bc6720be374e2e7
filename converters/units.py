"""Cutting sources into units of work, and converting one unit to shards."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import pyarrow as pa

from shardfmt.converters.source import Chunk, Piece, Source
from shardfmt.converters.tokenize import Tokenizing
from shardfmt.errors import InputError, RecordError
from shardfmt.format.shard import EncodedShard
from shardfmt.write.samples import with_ids
from shardfmt.write.shards import ShardWriter
from shardfmt.write.target import Target

# A unit ends its last shard, so small units make small shards, and large ones leave cores idle.
_SMALLEST_UNIT, _LARGEST_UNIT, _UNITS = 8 * 2**20, 256 * 2**20, 128

Unit = list[tuple[Piece, float]]
"""Pieces, each with its size in bytes."""


@dataclass(frozen=True)
class Converted:
    kind: pa.StructType
    shards: list[EncodedShard]
    source: str
    """The name of the unit's first source."""
    uploads: list[Future[object]]
    """Left running, so that the next unit can start. A commit must wait for them."""


def cut_units(sources: list[Source]) -> Iterator[Unit]:
    """The cuts depend on the sources alone, so any number of workers makes the same shards."""
    total = sum(source.size for source in sources)
    target = min(_LARGEST_UNIT, max(_SMALLEST_UNIT, total // _UNITS))
    unit: Unit = []
    filled = 0.0
    for source in sources:
        pieces = source.split(max(1, -(-source.size // target)))
        for piece in pieces:
            size = source.size / len(pieces)
            if unit and filled + size > target:
                yield unit
                unit, filled = [], 0
            unit.append((piece, size))
            filled += size
    yield unit


@dataclass(frozen=True)
class Task:
    """Converts any unit. Running it twice writes the same files again."""

    target: Target
    shard_size: int
    id_fields: tuple[str, ...] | None
    tokenizing: Tokenizing | None

    def run(self, unit: Unit, advance: Callable[[float], None]) -> Converted:
        shards: list[EncodedShard] = []
        writer = ShardWriter(self.target, self.shard_size, shards.append)
        try:
            for piece, size in unit:
                done = 0.0
                for chunk in piece.read():
                    self._add(chunk, writer)
                    advance(size * (chunk.done - done))
                    done = chunk.done
                advance(size * (1 - done))
            writer.finish()
        except BaseException:
            writer.abort()
            raise
        return Converted(writer.kind, shards, unit[0][0].name, writer.uploads)

    def _add(self, chunk: Chunk, writer: ShardWriter) -> None:
        try:
            samples = with_ids(chunk.records, self.id_fields)
            writer.add(self.tokenizing.apply(samples) if self.tokenizing else samples)
        except InputError as error:
            row = error.row if isinstance(error, RecordError) else 0
            raise InputError(f"{chunk.place(row)}: {error}") from None
