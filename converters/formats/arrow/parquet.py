"""Parquet files, read and exported."""

import functools
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.arrow.batches import (
    BatchFile,
    Portion,
    Slice,
    explained,
    schema_only,
    starts_as,
)
from shardfmt.converters.formats.arrow.row_groups import BATCH_SIZE, bounded_batches, joined
from shardfmt.converters.formats.format import Export, Format, cannot_keep
from shardfmt.converters.options import Options
from shardfmt.format.arrays import split_list

_ROW_GROUP_SIZE = 2**26


def _sources(content: Content, options: Options) -> list[BatchFile]:
    file = content.file
    if not content.is_plain:
        return [BatchFile(content.recognised(), _read, file.size)]
    with explained(file), file.open() as stream:
        size, unit = sum(_group_sizes(pq.read_metadata(stream))), _int96_unit(stream)
    return [BatchFile(content.recognised(), functools.partial(_read, int96_unit=unit), size)]


def _read(stream: BinaryIO, portion: Portion, int96_unit: str | None = None) -> Iterator[Slice]:
    reader = pq.ParquetFile(
        stream,
        buffer_size=BATCH_SIZE,  # Otherwise a whole row group is read at once.
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit or _int96_unit(stream),
    )
    yield schema_only(reader.schema_arrow)
    sizes = _group_sizes(reader.metadata)
    total, start, first = sum(sizes), 0, 0
    for group, size in enumerate(sizes):
        count = reader.metadata.row_group(group).num_rows
        ours, row = portion.rows(start, start + size, total, count), 0
        for batch in bounded_batches(stream, reader, group) if ours else ():
            low, high = max(row, ours.start), min(row + len(batch), ours.stop)
            if low < high:
                done = portion.done(start + size * high / count, total)
                yield Slice(batch.slice(low - row, high - low), "row", first + low, done)
            row += len(batch)
            if row >= ours.stop:
                break
        start, first = start + size, first + count


def _group_sizes(metadata: pq.FileMetaData) -> list[int]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [max(1, group.total_byte_size) for group in groups]


def _int96_unit(stream: BinaryIO) -> str:
    """Arrow reads these old timestamps as nanoseconds, which wrap silently outside 1677 to 2262."""
    reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
    for column in reader.schema:
        if column.physical_type == "INT96":
            for batch in reader.iter_batches(columns=[column.path], use_threads=False):
                if not all(map(_fits_nanoseconds, batch.columns)):
                    return "us"
    return "ns"


def _fits_nanoseconds(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return all(map(_fits_nanoseconds, array.flatten()))
    if pa.types.is_nested(array.type):
        return _fits_nanoseconds(split_list(array)[1])
    if not pa.types.is_timestamp(array.type):
        return True
    bounds = pc.min_max(array.view(pa.int64())).as_py().values()
    return all(abs(bound or 0) < 2**63 // 1000 for bound in bounds)


def _write(export: Export) -> None:
    schema = pa.schema(export.kind)
    _check_kept(pa.Table.from_batches([], schema))
    batches = map(pa.RecordBatch.from_struct_array, export.blocks())
    with pq.ParquetWriter(export.path, schema, compression="zstd", write_page_checksum=True) as out:
        for group in joined(batches, _ROW_GROUP_SIZE):
            _check_kept(group.slice(0, 8))
            try:
                out.write_table(group)
            except pa.ArrowException:  # Some types fail only on nulls, or on very large values.
                _check_kept(group)
                raise


def _check_kept(table: pa.Table) -> None:
    """Arrow writes some types that it cannot read, so each column is read back."""
    for number, field in enumerate(table.schema):
        try:
            pq.write_table(table.select([number]), written := pa.BufferOutputStream())
            pq.ParquetFile(pa.BufferReader(written.getvalue())).read(use_threads=False)
        except pa.ArrowException:
            fault = ", which Parquet cannot keep"
            raise cannot_keep(field, fault, "Export another format") from None


PARQUET = Format(
    _sources,
    endings=(".parquet", ".pq"),
    recognises=lambda content, suggested: starts_as(content, suggested, b"PAR1"),
    write=_write,
)
