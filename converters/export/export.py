"""`shardfmt export`: a dataset in another format, which converts back to the same values."""

import functools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from shardfmt import options
from shardfmt.converters.export.staging import staged
from shardfmt.converters.files.recognise import format_by_ending
from shardfmt.converters.formats import all_formats
from shardfmt.converters.formats.format import Export
from shardfmt.errors import UsageError
from shardfmt.format import arrays, types
from shardfmt.format.from_python import from_texts
from shardfmt.read.reader import Reader
from shardfmt.read.samples import hex_ids
from shardfmt.read.scan import scan
from shardfmt.storage import Location, open_store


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
    """Write the samples to `out`, which is a file or a folder as the format has it."""
    store = open_store(out)
    writers = {name: each.write for name, each in all_formats().items() if each.write}
    if format is None and (format := format_by_ending(store.location)) not in writers:
        raise UsageError(
            f"The ending of {store.location} names no format to export. Pass --format, with one "
            f"of {options.quoted(writers)}."
        )
    format = options.choice("format", format, list(writers))
    fields = [reader.schema.field(name) for name in reader.chosen_columns(columns)]
    kind = pa.struct([*fields, (types.ID, pa.string())] if ids else fields)
    if not kind.num_fields and len(reader) and format != "jsonl":
        raise UsageError("There are no columns to export. Pass --ids, or export JSONL.")
    blocks = functools.partial(_blocks, reader, pa.struct(fields), ids, progress)
    with staged(store, all_formats()[format].folder, overwrite) as path:
        writers[format](Export(path, store.location, kind, blocks, mds_python))


def _blocks(
    reader: Reader, kind: pa.StructType, ids: bool, progress: Callable[[int, int], None] | None
) -> Iterator[pa.StructArray]:
    for indices, table in scan(reader, kind.names):
        for block in table.to_batches():
            fields = {name: block[name] for name in kind.names}
            if ids:
                fields[types.ID] = from_texts(hex_ids(block[types.ID]))
            yield arrays.join_struct(fields, len(block))
        if progress:
            progress(int(indices[-1]) + 1, len(reader))
