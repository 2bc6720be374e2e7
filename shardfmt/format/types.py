"""The Arrow types that a dataset holds, and the type that holds the values of two others."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.errors import InputError

ID = "__id__"
INDEX = "__index__"
ID_TYPE = pa.binary(16)
ID_TEXT = re.compile("[0-9a-fA-F]{32}")
LOSS_MASK = "__loss_mask__"
"""A column with a flag for each token: whether to train on it."""

JSON = pa.opaque(pa.large_string(), "json", "shardfmt")
"""Values that share no Arrow type, each kept exactly as JSON text."""

MAX_FIELDS = 4096

_TIME_UNITS = ["s", "ms", "us", "ns"]


def tensor(item: pa.DataType) -> pa.DataType:
    """Arrays of any shape, each as its shape and its items in row-major order."""
    storage = pa.struct({"shape": pa.list_(pa.int64()), "data": pa.large_list(item)})
    return pa.opaque(storage, "tensor", "shardfmt")


def is_tensor(kind: pa.DataType) -> bool:
    return _is_ours(kind) and kind.type_name == "tensor"


def is_json(kind: pa.DataType) -> bool:
    return _is_ours(kind) and kind.type_name == "json"


def stored_references(value: pa.DataType) -> pa.DataType:
    """A column whose large values lie apart, as a block holds it.

    For each sample it has a place in the file of large values, or else the value itself, as the
    one item of `inline`.
    """
    return pa.opaque(pa.struct(_reference_fields(value)), "references", "shardfmt")


def references(value: pa.DataType) -> pa.DataType:
    """The type of a column of references once it is read.

    Unlike `stored_references`, it names each value's `shard`, so that blocks can be joined.
    """
    storage = pa.struct({"shard": pa.uint32(), **_reference_fields(value)})
    return pa.opaque(storage, "references", "shardfmt")


def is_references(kind: pa.DataType) -> bool:
    return _is_ours(kind) and kind.type_name == "references"


def referenced(kind: pa.DataType) -> pa.DataType:
    """The type of a column's values, whether it holds references or not."""
    return kind.storage_type["inline"].type.value_type if is_references(kind) else kind


def without_references(kind: pa.StructType) -> pa.StructType:
    return pa.struct(field.with_type(referenced(field.type)) for field in kind)


def tensor_item(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type["data"].type.value_type


def is_list(kind: pa.DataType) -> bool:
    return bool(pt.is_list(kind) or pt.is_large_list(kind) or pt.is_fixed_size_list(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pt.is_integer(kind) or pt.is_floating(kind) or pt.is_boolean(kind))


def is_number_list(kind: pa.DataType) -> bool:
    return is_list(kind) and is_number(kind.value_type)


def is_text(kind: pa.DataType) -> bool:
    return bool(pt.is_string(kind) or pt.is_large_string(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pt.is_binary(kind) or pt.is_large_binary(kind) or pt.is_fixed_size_binary(kind))


@functools.cache
def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    """The NumPy type of an Arrow number type."""
    if pt.is_boolean(kind):
        return np.dtype(bool)
    code = "f" if pt.is_floating(kind) else "i" if pt.is_signed_integer(kind) else "u"
    return np.dtype(f"{code}{kind.byte_width}")


def describe(kind: pa.DataType) -> str:
    """A short name of a type, for people."""
    if is_json(kind):
        return "json"
    if is_tensor(kind):
        return f"tensor<{describe(tensor_item(kind))}>"
    if is_list(kind):
        size = f"[{kind.list_size}]" if pt.is_fixed_size_list(kind) else ""
        return f"list<{describe(kind.value_type)}>{size}"
    if pt.is_struct(kind):
        return f"struct<{', '.join(f'{field.name}: {describe(field.type)}' for field in kind)}>"
    return str(kind)


def storable(kind: pa.DataType) -> pa.DataType:
    """`kind` without the encodings that would tie a block to other blocks or to a library."""
    if pt.is_dictionary(kind) or pt.is_run_end_encoded(kind):
        return storable(kind.value_type)
    if pt.is_string_view(kind):
        return pa.large_string()
    if pt.is_binary_view(kind):
        return pa.large_binary()
    if pt.is_list_view(kind) or pt.is_large_list_view(kind):
        return pa.large_list(storable(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name.startswith("arrow.") and not _has_encoding(kind.storage_type):
            return kind
        return storable(kind.storage_type)
    if pt.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(f"two columns or fields are named {twice!r}. Rename one of them.")
    return _map_children(kind, storable)


def with_large_offsets(kind: pa.DataType) -> pa.DataType:
    """`kind` with room for more than 2 GiB in one array."""
    if pt.is_string(kind):
        return pa.large_string()
    if pt.is_binary(kind):
        return pa.large_binary()
    if pt.is_list(kind):
        return pa.large_list(with_large_offsets(kind.value_type))
    return _map_children(kind, with_large_offsets)


def with_item(kind: pa.DataType, item: pa.DataType) -> pa.DataType:
    """The same sort of list as `kind`, holding `item`."""
    if pt.is_fixed_size_list(kind):
        return pa.list_(item, kind.list_size)
    return pa.large_list(item) if pt.is_large_list(kind) else pa.list_(item)


def unify(a: pa.DataType, b: pa.DataType, *, exact: bool = True, path: str = "") -> pa.DataType:
    """A type that holds the values of both `a` and `b`.

    With `exact`, it holds every value that the types allow. Without, the caller knows that
    64-bit integers among floats are small enough to be floats.
    """
    if a == b or pt.is_null(b):
        return a
    if pt.is_null(a):
        return b
    if pt.is_struct(a) and pt.is_struct(b):
        fields = {field.name: field.type for field in a}
        for field in b:
            inner = f"{path}.{field.name}" if path else field.name
            known = fields.get(field.name, pa.null())
            fields[field.name] = unify(known, field.type, exact=exact, path=inner)
        if len(fields) <= MAX_FIELDS:
            return pa.struct(fields)
        if not path:
            raise InputError(too_many_columns())
    elif is_list(a) and is_list(b):
        item = unify(a.value_type, b.value_type, exact=exact, path=path)
        if with_item(a, item) == with_item(b, item):
            return with_item(a, item)
        return pa.large_list(item) if pt.is_large_list(a) or pt.is_large_list(b) else pa.list_(item)
    elif pt.is_map(a) and pt.is_map(b):
        keys = unify(a.key_type, b.key_type, exact=exact, path=path)
        return pa.map_(keys, unify(a.item_type, b.item_type, exact=exact, path=path))
    elif is_tensor(a) or is_tensor(b):
        if is_number(item := _unify_flat(_array_item(a), _array_item(b), exact)):
            return tensor(item)
    elif not pt.is_null(flat := _unify_flat(a, b, exact)):
        return flat
    if _fits_json(a) and _fits_json(b):
        return JSON
    raise InputError(
        f"{path!r} holds both {describe(a)} and {describe(b)} values, which cannot share a "
        "column. Give them one type, or two names."
    )


def writes_as_json(kind: pa.DataType) -> bool:
    """Whether JSON keeps its values, with arrays as nested lists and maps as lists of pairs."""
    if isinstance(kind, pa.BaseExtensionType):
        return writes_as_json(kind.storage_type)
    if pt.is_nested(kind):
        return all(writes_as_json(kind.field(number).type) for number in range(kind.num_fields))
    return _fits_json(kind)


def too_many_columns() -> str:
    return (
        f"the records have more than {MAX_FIELDS:,} different keys. "
        "Move the keys that vary into one nested object."
    )


def _reference_fields(value: pa.DataType) -> dict[str, pa.DataType]:
    numbers = dict.fromkeys(["offset", "size", "checksum"], pa.uint64())
    return {**numbers, "raw_size": pa.uint32(), "bare": pa.bool_(), "inline": pa.list_(value)}


def _unify_flat(a: pa.DataType, b: pa.DataType, exact: bool) -> pa.DataType:
    """The common type of two types that have no children; the null type if there is none."""

    def both(test: Callable[[pa.DataType], bool]) -> bool:
        return test(a) and test(b)

    if a == b:
        return a
    if both(pt.is_integer) or both(pt.is_floating):
        joint = pa.from_numpy_dtype(np.promote_types(numpy_type(a), numpy_type(b)))
        if pt.is_integer(joint) == pt.is_integer(a):
            return joint
        return pa.null()  # int64 with uint64
    if both(lambda kind: pt.is_integer(kind) or pt.is_floating(kind)):
        integer = a if pt.is_integer(a) else b
        return pa.null() if exact and integer.bit_width == 64 else pa.float64()
    if both(is_text):
        return pa.large_string()
    if both(is_bytes):
        return pa.large_binary()
    if both(pt.is_timestamp) and bool(a.tz) == bool(b.tz):
        return pa.timestamp(_finer(a, b), a.tz if a.tz == b.tz else "UTC")
    if both(pt.is_duration):
        return pa.duration(_finer(a, b))
    if both(pt.is_time):
        return a if a.unit == _finer(a, b) else b
    if both(pt.is_date):
        return pa.date64()
    if both(pt.is_decimal):
        scale = max(a.scale, b.scale)
        digits = scale + max(a.precision - a.scale, b.precision - b.scale)
        if digits <= 76:
            return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    return pa.null()


def _finer(a: pa.DataType, b: pa.DataType) -> str:
    return str(max(a.unit, b.unit, key=_TIME_UNITS.index))


def _array_item(kind: pa.DataType) -> pa.DataType:
    return tensor_item(kind) if is_tensor(kind) else kind.value_type if is_list(kind) else pa.null()


def _fits_json(kind: pa.DataType) -> bool:
    if is_list(kind):
        return _fits_json(kind.value_type)
    if pt.is_struct(kind):
        return all(_fits_json(field.type) for field in kind)
    return pt.is_null(kind) or is_number(kind) or is_text(kind) or is_json(kind)


def _is_ours(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.vendor_name == "shardfmt"


def _has_encoding(kind: pa.DataType) -> bool:
    return bool(storable(kind) != kind)


def _map_children(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`kind` with `change` applied to its children, which become nullable and lose metadata."""
    if is_list(kind):
        return with_item(kind, change(kind.value_type))
    if pt.is_map(kind):
        return pa.map_(change(kind.key_type), change(kind.item_type))
    if pt.is_struct(kind) or pt.is_union(kind):
        fields = [pa.field(field.name, change(field.type)) for field in kind]
        return (
            pa.union(fields, kind.mode, kind.type_codes) if pt.is_union(kind) else pa.struct(fields)
        )
    return kind
