"""`shardfmt export`: a dataset as JSONL, Parquet or MDS, which convert back to the same values."""

import bz2
import functools
import gzip
import json
import lzma
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from shardfmt import options
from shardfmt.converters.export import mds as export_mds
from shardfmt.converters.export.staging import staged
from shardfmt.converters.files.recognise import format_by_ending
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.from_python import from_texts
from shardfmt.format.to_python import to_python
from shardfmt.read.reader import Reader
from shardfmt.read.samples import as_struct, hex_ids
from shardfmt.storage import Location, open_store

FORMATS = ("jsonl", "parquet", "mds")

_ROW_GROUP_SIZE = 2**26
_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": functools.partial(gzip.open, compresslevel=6),
    ".zst": zstandard.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def export(
    reader: Reader,
    out: Location,
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    ids: bool = False,
    overwrite: bool = False,
    mds_python: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write the samples to the file `out`, or as MDS to the folder `out`."""
    store = open_store(out)
    format = _format(format, store.location)
    fields = [reader.schema.field(name) for name in reader.chosen_columns(columns)]
    kind = pa.struct([*fields, (types.ID, pa.string())] if ids else fields)
    if not kind.num_fields and len(reader) and format != "jsonl":
        raise UsageError("There are no columns to export. Pass --ids, or export JSONL.")
    blocks = functools.partial(_blocks, reader, pa.struct(fields), ids)
    with staged(store, format == "mds", overwrite) as path:
        if format == "mds":
            export_mds.write(path, kind, blocks(None), blocks(progress), mds_python)
        elif format == "parquet":
            _write_parquet(path, kind, blocks(progress))
        else:
            opener = _OPENERS.get(Path(store.location).suffix.lower(), open)
            _write_jsonl(path, kind, blocks(progress), opener)


def _format(given: str | None, name: str) -> str:
    if given is not None:
        return options.choice("format", given, FORMATS)
    if (found := format_by_ending(name)) not in FORMATS:
        raise UsageError(
            f"{name} does not end in .jsonl or .parquet. Pass --format jsonl, parquet or mds."
        )
    return str(found)


def _blocks(
    reader: Reader, kind: pa.StructType, ids: bool, progress: Callable[[int, int], None] | None
) -> Iterator[pa.StructArray]:
    runs, done = reader.runs, 0
    for run, data in enumerate(reader.fetch_runs(range(len(runs)))):
        for block in reader.decode(runs, run, data).to_batches():
            fields = arrays.split_struct(as_struct(block, kind))
            if ids:
                fields[types.ID] = from_texts(hex_ids(block[types.ID]))
            yield arrays.join_struct(fields, len(block))
        if progress:
            progress(done := done + len(data), int(runs.size.sum()))


def _write_jsonl(
    path: Path, kind: pa.StructType, blocks: Iterator[pa.StructArray], opener: Callable[..., Any]
) -> None:
    for field in kind:
        if not types.writes_as_json(field.type):
            raise UsageError(
                f"{field.name!r} holds {types.describe(field.type)}, which JSON cannot keep. "
                "Export Parquet, or choose other columns with --column. `shardfmt cat` prints "
                "such values as text."
            )
    encode = json.JSONEncoder(ensure_ascii=False, default=lambda array: array.tolist()).encode
    with opener(path, "wb") as stream:
        for block in blocks:
            text = "".join(encode(record) + "\n" for record in to_python(block))
            # Half of a surrogate pair has no UTF-8 form, and this writes it as JSON's own escape.
            stream.write(text.encode(errors="backslashreplace"))


def _write_parquet(path: Path, kind: pa.StructType, blocks: Iterator[pa.StructArray]) -> None:
    _check_parquet_keeps(pa.Table.from_batches([], pa.schema(kind)))
    with pq.ParquetWriter(path, pa.schema(kind), compression="zstd", write_page_checksum=True) as w:
        for group in _row_groups(blocks):
            try:
                w.write_table(group)
            except pa.ArrowNotImplementedError:  # Some types fail only on nulls.
                _check_parquet_keeps(group)
                raise


def _row_groups(blocks: Iterator[pa.StructArray]) -> Iterator[pa.Table]:
    group: list[pa.RecordBatch] = []
    size = 0
    for block in blocks:
        group.append(pa.RecordBatch.from_struct_array(block))
        if (size := size + block.nbytes) >= _ROW_GROUP_SIZE:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)


def _check_parquet_keeps(table: pa.Table) -> None:
    for number, field in enumerate(table.schema):
        try:
            pq.write_table(table.select([number]), pa.BufferOutputStream())
        except pa.ArrowException:
            raise UsageError(
                f"{field.name!r} holds {types.describe(field.type)}, which Parquet cannot keep. "
                "Export another format, or choose other columns with --column."
            ) from None
