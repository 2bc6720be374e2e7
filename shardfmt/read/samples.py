"""Stored samples as the dicts that users get."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import types as pt

from shardfmt.format import arrays, types
from shardfmt.format.casts import conform
from shardfmt.format.from_python import from_texts
from shardfmt.format.to_python import column_values, number_lists, records
from shardfmt.format.types import ID, ID_TYPE, INDEX
from shardfmt.read import large
from shardfmt.read.reader import Reader

Sample = dict[str, Any]

_JOINED_AS_STORED = 2**26


def sample_type(reader: Reader, columns: Sequence[str]) -> pa.StructType:
    """The type that samples are read as: some columns, and the id."""
    fields = {name: reader.schema.field(name).type for name in columns}
    return types.with_large_offsets(pa.struct({**fields, ID: ID_TYPE}))


def compact_type(reader: Reader, kind: pa.StructType) -> pa.StructType:
    """A type to hold many samples in: `kind` with narrow integers and with references."""
    stored = [pa.struct(schema) for schema in reader.shard_schemas.values()]
    return large.held_type(reader, _narrowed(kind, stored))


def as_struct(block: pa.RecordBatch, kind: pa.StructType) -> pa.StructArray:
    return conform(block.to_struct_array(), kind)


def joined_samples(tables: Iterable[pa.Table], kind: pa.StructType) -> pa.StructArray:
    """The samples of several runs as one array.

    Changing the type of each block alone would take longer than copying it. So neighbouring blocks
    that are stored alike are joined first, as many as their 32-bit offsets are sure to allow.
    """
    parts: list[pa.Array] = []
    alike: list[pa.Array] = []
    size, wanted = 0, set(kind.names)
    for table in tables:
        stored = table.select([name for name in table.column_names if name in wanted])
        size += table.get_total_buffer_size()
        if alike and (size > _JOINED_AS_STORED or pa.struct(stored.schema) != alike[0].type):
            parts.append(conform(arrays.concat(alike), kind))
            alike, size = [], table.get_total_buffer_size()
        alike += [block.to_struct_array() for block in stored.to_batches()]
    parts.append(conform(arrays.concat(alike), kind))
    alike.clear()
    return arrays.concat(parts)


def to_samples(stored: pa.Table, indices: list[int], kind: pa.StructType) -> Iterator[Sample]:
    """Turn stored rows into dicts. `stored` may have narrower types than `kind`, and more columns.

    A column of references gives None, until `late.completed` reads its values.
    """
    columns: dict[str, list[Any]] = {}
    for field in kind:
        is_stored = stored.schema.get_field_index(field.name) >= 0
        blocks = stored[field.name].chunks if is_stored else [pa.nulls(len(stored))]
        if field.name == ID:
            columns[ID] = hex_ids(arrays.concat(blocks))
        elif types.is_references(blocks[0].type):
            columns[field.name] = [None] * len(stored)
        elif types.is_bytes(field.type):  # Joining these blocks first would be a costly copy.
            columns[field.name] = [value for block in blocks for value in block.to_pylist()]
        else:
            columns[field.name] = _values(arrays.concat(blocks), field.type)
    return records({**columns, INDEX: indices}, len(stored))


def hex_ids(ids: pa.Array) -> list[str]:
    if not len(ids):
        return []
    size = ID_TYPE.byte_width
    data = memoryview(ids.buffers()[1])[ids.offset * size : (ids.offset + len(ids)) * size]
    return data.hex(" ", size).split(" ")


def with_text_ids(samples: pa.Table) -> pa.Table:
    ids = [from_texts(hex_ids(block)) for block in samples[ID].chunks]
    column = pa.chunked_array(ids, pa.string())
    return samples.set_column(samples.column_names.index(ID), ID, column)


def _values(stored: pa.Array, kind: pa.DataType) -> list[Any]:
    if all(types.is_list(t) and pt.is_integer(t.value_type) for t in (stored.type, kind)):
        return number_lists(stored, types.numpy_type(kind.value_type))  # Widened in the one copy.
    return column_values(stored if _read_alike(stored.type, kind) else conform(stored, kind))


def _read_alike(a: pa.DataType, b: pa.DataType) -> bool:
    return any(test(a) and test(b) for test in (types.is_text, types.is_bytes, pt.is_integer))


def _narrowed(kind: pa.DataType, stored: list[pa.DataType]) -> pa.DataType:
    stored = [each for each in stored if not pt.is_null(each)]
    if pt.is_struct(kind):
        found = {
            f.name: [s[f.name].type for s in stored if s.get_field_index(f.name) >= 0] for f in kind
        }
        return pa.struct({field.name: _narrowed(field.type, found[field.name]) for field in kind})
    if types.is_list(kind):
        return types.with_item(kind, _narrowed(kind.value_type, [s.value_type for s in stored]))
    return functools.reduce(types.unify, stored) if pt.is_integer(kind) and stored else kind
