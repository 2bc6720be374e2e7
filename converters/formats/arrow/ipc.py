"""Arrow's IPC files and streams."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.arrow.batches import (
    BatchFile,
    Portion,
    Slice,
    explained,
    schema_only,
    starts_as,
)
from shardfmt.converters.formats.arrow.ipc_sizes import SizeCheck, places_in_file
from shardfmt.converters.formats.format import Format
from shardfmt.converters.options import Options

_FILE, _STREAM = b"ARROW1", b"\xff\xff\xff\xff"
# A piece of a stream has to read past all that comes before it.
_MOST_STREAM_PIECES = 8


def _sources(content: Content, options: Options) -> list[BatchFile]:
    head, size = content.head(), content.file.size
    if head.startswith(_FILE):
        return [BatchFile(content.recognised(), _read_file, size)]
    if head.startswith(_STREAM):
        return [BatchFile(content.recognised(), _read_stream, size, _MOST_STREAM_PIECES)]
    with explained(content.file):
        raise ValueError("it does not start as Parquet or Arrow does.")


def _read_file(stream: BinaryIO, portion: Portion) -> Iterator[Slice]:
    reader = pa.ipc.open_file(stream)
    yield schema_only(reader.schema)
    sizes, (dictionaries, batches) = SizeCheck(stream), places_in_file(stream)
    for place in dictionaries:
        sizes.check(place)
    total = len(batches)
    for number, place in enumerate(batches):
        if portion.touches(number, number + 1, total):
            sizes.check(place)
            batch = reader.get_batch(number)
            rows = portion.rows(number, number + 1, total, len(batch))
            yield _slice(batch, number, rows, portion.done(number + 1, total))


def _read_stream(stream: BinaryIO, portion: Portion) -> Iterator[Slice]:
    total = stream.seek(0, 2)
    start = stream.seek(0)
    reader = pa.ipc.open_stream(stream)
    yield schema_only(reader.schema)
    sizes = SizeCheck(stream)
    sizes.check_next_batch()
    for number, batch in enumerate(reader):
        stop = stream.tell()
        if portion.touches(start, stop, total):
            rows = portion.rows(start, stop, total, len(batch))
            yield _slice(batch, number, rows, portion.done(stop, total))
        if portion.done(stop, total) == 1:
            return
        start = stop
        sizes.check_next_batch()
    if stream.read(1):
        raise ValueError("more data follows the end of the stream, as if files had been joined.")


def _slice(batch: pa.RecordBatch, number: int, rows: range, done: float) -> Slice:
    batch.validate()
    return Slice(batch.slice(rows.start, len(rows)), f"batch {number + 1}, row", rows.start, done)


ARROW = Format(
    _sources,
    endings=(".arrow", ".arrows", ".feather", ".ipc"),
    recognises=lambda content, suggested: starts_as(content, suggested, _FILE, _STREAM),
)
