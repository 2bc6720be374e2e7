"""Changing the type of an array while keeping its values."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.format import arrays, types
from shardfmt.format.to_python import to_python

_NARROW = [pa.uint8(), pa.int8(), pa.uint16(), pa.int16(), pa.uint32(), pa.int32()]


def narrowest(array: pa.Array) -> pa.DataType:
    """The array's type with each integer as narrow as its values allow."""
    kind = array.type
    if pt.is_struct(kind):
        return pa.struct({n: narrowest(child) for n, child in arrays.split_struct(array).items()})
    if types.is_list(kind):
        return types.with_item(kind, narrowest(arrays.split_list(array)[1]))
    if pt.is_integer(kind):
        values = arrays.to_numpy(array)
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        for narrow in _NARROW:
            limits = np.iinfo(types.numpy_type(narrow))
            if narrow.bit_width < kind.bit_width and limits.min <= low and high <= limits.max:
                return narrow
    return kind


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same values as `kind`, which `storable`, `unify` or `narrowest` gave for them.

    Fields that a struct lacks become null, and fields that `kind` lacks are left out.
    """
    source = array.type
    if source == kind:
        return array
    if types.is_references(kind):
        return _references(array, kind)
    if types.is_references(source):
        raise TypeError("References to large values must be resolved first.")
    if pt.is_null(source):
        return pa.nulls(len(array), kind)
    if pt.is_dictionary(source):
        return conform(array.dictionary, kind).take(array.indices)
    if pt.is_run_end_encoded(source):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(arrays.to_numpy(array.run_ends), rows, side="right")
        return conform(array.values, kind).take(arrays.from_numpy(runs))
    if types.is_json(kind):
        return json_array(to_python(array))
    if types.is_tensor(kind):
        return pa.ExtensionArray.from_storage(kind, conform(_tensors(array), kind.storage_type))
    if isinstance(source, pa.BaseExtensionType):
        return conform(array.storage, kind)
    if pt.is_struct(kind):
        have = arrays.split_struct(array)
        absent = pa.nulls(len(array))
        fields = {field.name: conform(have.get(field.name, absent), field.type) for field in kind}
        return arrays.join_struct(fields, len(array), arrays.nulls_of(array))
    if types.is_list(kind) or pt.is_map(kind):
        lengths, items = arrays.split_list(array)
        items = _entries(items, kind) if pt.is_map(kind) else conform(items, kind.value_type)
        return arrays.join_list(kind, lengths, items, arrays.nulls_of(array))
    if pt.is_union(kind):
        array = array.take(arrays.from_numpy(np.arange(len(array))))
        children = [conform(array.field(n), field.type) for n, field in enumerate(kind)]
        buffers = array.buffers()[: kind.num_buffers]
        return pa.Array.from_buffers(kind, len(array), buffers, children=children)
    return array.cast(kind)


def json_array(values: list[Any]) -> pa.Array:
    # ASCII, so that even half of a surrogate pair is kept.
    texts = [None if v is None else json.dumps(v, separators=(",", ":")) for v in values]
    return pa.ExtensionArray.from_storage(types.JSON, pa.array(texts, pa.large_string()))


def _references(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """References with their inline values converted, or plain values as inline ones."""
    is_inline, inline, places = np.ones(len(array), bool), array, {}
    if types.is_references(array.type):
        is_inline, inline = arrays.split_references(array)
        fields = arrays.split_struct(array.storage)
        places = {name: arrays.to_numpy(each) for name, each in fields.items() if name != "inline"}
    return arrays.join_references(kind, places, is_inline, conform(inline, types.referenced(kind)))


def _tensors(array: pa.Array) -> pa.Array:
    """The shapes and items of tensors, or of lists taken as tensors of one dimension."""
    if types.is_tensor(array.type):
        return array.storage
    lengths = arrays.from_numpy(arrays.split_list(array)[0])
    shapes = arrays.join_list(pa.list_(pa.int64()), np.ones(len(array), np.int64), lengths, None)
    return arrays.join_struct({"shape": shapes, "data": array}, len(array), arrays.nulls_of(array))


def _entries(entries: pa.Array, kind: pa.DataType) -> pa.Array:
    keys, items = arrays.split_struct(entries).values()
    children = [conform(keys, kind.key_type), conform(items, kind.item_type)]
    return pa.StructArray.from_arrays(children, fields=[kind.key_field, kind.item_field])
