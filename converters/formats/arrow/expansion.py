"""Arrow data that takes far more memory as plain values than as it is stored.

Dictionaries, runs, views and nulls let a few bytes stand for any number of them.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as pt

from shardfmt.errors import InputError, RecordError
from shardfmt.format import arrays, shard, types

MAX_TYPE_DEPTH = 62
"""Arrow's stream format stops at 64 levels, of which a shard takes two."""

_SLICE_SIZE = 2**24
_SLICE_ROWS = 2**17


def check_depth(schema: pa.Schema) -> None:
    for field in schema:
        level = [field.type]
        for _ in range(MAX_TYPE_DEPTH + 1):
            level = [child for kind in level for child in _children(kind)]
        if level:
            raise InputError(
                f"{field.name!r} nests more than {MAX_TYPE_DEPTH} levels deep. Flatten it."
            )


def _children(kind: pa.DataType) -> list[pa.DataType]:
    if isinstance(kind, pa.BaseExtensionType):
        return _children(kind.storage_type)
    if pt.is_dictionary(kind):
        return _children(kind.value_type)
    return [kind.field(number).type for number in range(kind.num_fields)]


def bounded_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch into one or more slices that are each small enough to decode.

    Raises `RecordError` when the next row alone is too large.
    """
    start, step = 0, _SLICE_ROWS
    while True:
        part = batch.slice(start, step)
        size = sum(map(_plain_size, part.columns))
        if size > _SLICE_SIZE and len(part) > 1:
            step = max(1, int(len(part) * _SLICE_SIZE / size / 2))
            continue
        if size > shard.MAX_SAMPLE_SIZE:
            raise RecordError(shard.TOO_LARGE)
        yield part
        if (start := start + len(part)) >= len(batch):
            return
        step = min(_SLICE_ROWS, step * 2) if size * 4 < _SLICE_SIZE else step


def _plain_size(array: pa.Array) -> float:
    """About the bytes that its values take, found without decoding them."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_size(array.storage)
    if not len(array) or pt.is_null(kind):
        return len(array)
    if pt.is_dictionary(kind):
        return float(_sizes(array.dictionary)[_chosen(array)].sum()) + len(array)
    if pt.is_run_end_encoded(kind):
        ends = arrays.to_numpy(array.run_ends).clip(array.offset, array.offset + len(array))
        return float(np.diff(ends, prepend=array.offset) @ _sizes(array.values)[: len(ends)])
    if pt.is_struct(kind):
        return len(array) + sum(_plain_size(array.field(n)) for n in range(kind.num_fields))
    if types.is_list(kind) or pt.is_map(kind):
        return len(array) + _plain_size(_items(array))
    if pt.is_list_view(kind) or pt.is_large_list_view(kind):
        count = arrays.to_numpy(pc.list_value_length(array)).sum(dtype=float)
        return float(count * _plain_size(array.values) / max(1, len(array.values)))
    if pt.is_string_view(kind) or pt.is_binary_view(kind):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return float(views[::4][~arrays.null_mask(array)].sum(dtype=float))
    return float(array.nbytes) if not pt.is_union(kind) else len(array)


def _chosen(array: pa.Array) -> arrays.Array:
    return arrays.to_numpy(array.indices)[~arrays.null_mask(array.indices)]


def _items(array: pa.Array) -> pa.Array:
    if pt.is_fixed_size_list(array.type):
        size = array.type.list_size
        return array.values.slice(array.offset * size, len(array) * size)
    width = np.int64 if pt.is_large_list(array.type) else np.int32
    offsets = np.frombuffer(array.buffers()[1], width, array.offset + len(array) + 1)
    return array.values.slice(offsets[array.offset], offsets[-1] - offsets[array.offset])


def _sizes(values: pa.Array) -> arrays.Array:
    """Of each value where that is cheap to know, and else their mean."""
    if types.is_text(values.type) or types.is_bytes(values.type):
        return arrays.to_numpy(pc.binary_length(values)).astype(float)
    return np.broadcast_to(_plain_size(values) / max(1, len(values)), len(values))
