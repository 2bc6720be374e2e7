"""Large values: turning the references that blocks hold into the values.

A reference costs nothing to hold or shuffle, so whoever reads resolves it as late as it can, and
only for the columns and samples that are wanted.
"""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.format.casts import conform
from shardfmt.format.large import check_references, decode_values
from shardfmt.format.manifest import large_file
from shardfmt.format.to_python import column_values
from shardfmt.read.files import Range

if TYPE_CHECKING:
    from shardfmt.read.reader import Reader

# Making Python values has a fixed cost, which small images share. Larger copies leave the cache.
_DECODED_AT_ONCE = 2**18


def held_type(reader: "Reader", kind: pa.StructType) -> pa.StructType:
    """`kind` with references for each column that has large values in any shard."""
    large = reader.large_columns
    return pa.struct(f.with_type(types.references(f.type)) if f.name in large else f for f in kind)


def sizes(column: pa.Array) -> Ints:
    """The bytes that resolving would bring into memory for each sample."""
    if not types.is_references(column.type):
        return np.zeros(len(column), np.int64)
    return arrays.to_numpy(column.storage.field("raw_size")).astype(np.int64)


def each_value(reader: "Reader", name: str, column: pa.Array) -> Iterator[Any]:
    """A column as the values that users get. From a disk, each is read when its turn comes."""
    kind = _value_type(reader, name)
    if not types.is_references(column.type):
        return iter(column_values(conform(column, kind)))
    is_inline, inline = arrays.split_references(column)
    apart: Iterator[Any] = _read(reader.owner_of(name), name, column, ~is_inline)
    if not arrays.to_numpy(column.storage.field("bare"))[~is_inline].all():
        own = reader.schema.field(name).type  # A few values need no larger offsets.
        apart = chain.from_iterable(
            [some] if isinstance(some, bytes) else column_values(conform(some, own))
            for some in apart
        )
    if not len(inline):
        return apart
    held = iter(column_values(conform(inline, kind)))
    return (next(held if is_held else apart) for is_held in is_inline.tolist())


def resolved(reader: "Reader", name: str, column: pa.Array) -> pa.Array:
    """A column as an array of the schema's type, with room for more than 2 GiB."""
    kind = _value_type(reader, name)
    if not types.is_references(column.type):
        return conform(column, kind)
    is_inline, inline = arrays.split_references(column)
    parts = [
        conform(_as_array(each) if isinstance(each, bytes) else each, kind)
        for each in _read(reader.owner_of(name), name, column, ~is_inline)
    ]
    joined = pa.concat_arrays([*parts, conform(inline, kind)])
    return joined.take(arrays.from_numpy(_places(is_inline))) if len(inline) else joined


def with_values(reader: "Reader", table: pa.Table) -> pa.Table:
    """`table` with each column of references resolved."""
    for number, field in enumerate(table.schema):
        if types.is_references(field.type):
            chunks = [resolved(reader, field.name, each) for each in table.column(number).chunks]
            column = pa.chunked_array(chunks, _value_type(reader, field.name))
            table = table.set_column(number, field.name, column)
    return table


def located(table: pa.Table, shards: Ints) -> pa.Table:
    """Blocks as they were decoded, with checked references that name each sample's shard.

    A block may hold only a few references, so a column's blocks are joined first.
    """
    for number, field in enumerate(table.schema):
        if types.is_references(field.type):
            stored = table.column(number).combine_chunks()
            check_references(stored)
            kind = types.references(types.referenced(field.type))
            fields = [arrays.from_numpy(shards.astype(np.uint32)), *stored.storage.flatten()]
            storage = pa.StructArray.from_arrays(fields, type=kind.storage_type)
            column = pa.ExtensionArray.from_storage(kind, storage)
            table = table.set_column(number, field.name, column)
    return table


def _value_type(reader: "Reader", name: str) -> pa.DataType:
    return types.with_large_offsets(reader.schema.field(name).type)


def _read(
    reader: "Reader", name: str, column: pa.Array, is_apart: arrays.Flags
) -> Iterator[bytes | pa.Array]:
    """The values that lie apart, in order: a bare one as its bytes, and others in short arrays."""
    shards, offsets, stored_sizes, checksums, bare = (
        arrays.to_numpy(column.storage.field(field))[is_apart].tolist()
        for field in ("shard", "offset", "size", "checksum", "bare")
    )
    entries = {shard: reader.manifest.shards[shard] for shard in set(shards)}
    files = {shard: large_file(entry.large[name].name) for shard, entry in entries.items()}
    ranges = map(Range, map(files.__getitem__, shards), offsets, stored_sizes, checksums)
    fetched = reader.files.read_each(ranges)

    def decoded() -> Iterator[bytes | pa.Array]:
        stretch = offsets_of(sizes(column)[is_apart])[:-1] // _DECODED_AT_ONCE
        keys = zip(stretch.tolist(), bare, (entries[shard].schema for shard in shards), strict=True)
        for (_, is_bare, stored), group in groupby(zip(keys, shards, strict=True), itemgetter(0)):
            sources = [files[shard] for _, shard in group]
            found = list(islice(fetched, len(sources)))
            if is_bare:
                yield from found
                continue
            schema = pa.schema([reader.shard_schemas[stored].field(name)])
            with reader.files.decoding(" or ".join(sorted(set(sources)))):
                values = decode_values(found, schema)
            yield values

    return fetched if all(bare) else decoded()


def _as_array(value: bytes) -> pa.Array:
    return arrays.binary(np.array([0, len(value)]), pa.py_buffer(value))


def _places(is_inline: arrays.Flags) -> Ints:
    """Where each sample's value is in a list of those that lay apart and then the others."""
    return np.argsort(np.argsort(is_inline, kind="stable"))
