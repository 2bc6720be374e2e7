"""What Parquet and Arrow files have in common: they are read as batches, in equal portions."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.arrow.table import batch_chunks
from shardfmt.converters.source import Chunk, File, Piece
from shardfmt.errors import InputError, RecordError, ShardfmtError
from shardfmt.write.columns import empty_batch


@dataclass(frozen=True)
class Portion:
    """The part `number` of `count` equal parts of a file."""

    number: int = 0
    count: int = 1

    def rows(self, start: int, stop: int, total: int, rows: int) -> range:
        """Which rows are ours, of a batch that lies from `start` to `stop` out of `total`."""
        low, high = (
            (total * cut - start * self.count) * rows // ((stop - start) * self.count)
            for cut in (self.number, self.number + 1)
        )
        return range(max(0, low), min(rows, high))

    def touches(self, start: int, stop: int, total: int) -> bool:
        return (
            start * self.count < total * (self.number + 1)
            and total * self.number < stop * self.count
        )

    def done(self, position: float, total: int) -> float:
        return min(1, max(0, position / total * self.count - self.number))


class Slice(NamedTuple):
    """Some rows of a file, with their place in it."""

    batch: pa.RecordBatch
    counted: str
    """What messages count the rows as, such as "batch 3, row"."""
    first: int
    done: float


def schema_only(schema: pa.Schema) -> Slice:
    """A slice without rows, by which even an empty file gives its columns."""
    return Slice(empty_batch(schema), "row", 0, 0)


@dataclass(frozen=True)
class BatchFile:
    """A file in any format that `reader` reads as Arrow batches, or a portion of such a file."""

    content: Content
    reader: Callable[[BinaryIO, Portion], Iterator[Slice]]
    size: int
    most_pieces: int | None = None
    portion: Portion = Portion()

    @property
    def name(self) -> str:
        return self.content.file.shown

    @property
    def identity(self) -> str | None:
        return self.content.file.identity

    def split(self, count: int) -> list[Piece]:
        count = min(count, self.most_pieces or count) if self.content.is_plain else 1
        return [replace(self, portion=Portion(number, count)) for number in range(count)]

    def read(self) -> Iterator[Chunk]:
        with self._seekable() as stream, explained(self.content.file):
            for batch, counted, first, done in self.reader(stream, self.portion):
                batch.validate(full=True)
                numbers = range(first + 1, first + len(batch) + 1)
                yield from batch_chunks(batch, self.name, counted, numbers, done)

    @contextmanager
    def _seekable(self) -> Iterator[BinaryIO]:
        if self.content.is_plain:
            with self.content.file.open() as stream:
                yield stream
            return
        with tempfile.TemporaryFile() as copy:
            with self.content.open() as (stream, _):
                shutil.copyfileobj(stream, copy)
            yield copy


def starts_as(content: Content, suggested: str | None, *signatures: bytes) -> bool:
    """Prose may start with a signature too, so under a text ending more proof is needed."""
    is_prose = suggested in ("csv", "tsv", "text") and not content.count_controls()
    return content.head().startswith(signatures) and not is_prose


@contextmanager
def explained(file: File) -> Iterator[None]:
    """Arrow's errors as ours, with the file's name."""
    try:
        yield
    except RecordError as error:
        raise InputError(f"{file.shown}: {error}") from None
    except ShardfmtError:
        raise
    except (MemoryError, pa.ArrowCapacityError) as error:
        raise InputError(
            f"{file.shown} has a batch that is too large to hold: {error}\n"
            "If the file is sound, write it in smaller batches or row groups."
        ) from None
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{file.shown} cannot be read: {error}\n"
            "It may be cut short or damaged. Get a whole copy."
        ) from None
