"""Giving columns the types that a user asks for."""

import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as pt

from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.casts import conform
from shardfmt.format.from_python import from_values
from shardfmt.format.to_python import to_python

_LIST = re.compile(r"list<(.+)>(?:\[(\d{1,9})\])?")


def schema_of(schema: Any) -> pa.Schema:
    """Check a user's `schema`: an Arrow schema, or a dict from names to types or their names."""
    if isinstance(schema, Mapping) and all(isinstance(name, str) for name in schema):
        schema = pa.schema((name, _type_of(name, kind)) for name, kind in schema.items())
    if not isinstance(schema, pa.Schema):
        raise UsageError(
            f"schema must be a pyarrow.Schema or a dict from names to types, not {schema!r:.80}."
        )
    fields = (field for field in schema if field.name != types.ID)
    return pa.schema(pa.field(f.name, types.storable(f.type), f.nullable) for f in fields)


def with_types(samples: pa.StructArray, fields: tuple[pa.Field, ...]) -> pa.StructArray:
    """Cast the columns that the schema names, and keep the others. Raises `RecordError`."""
    held, absent = arrays.split_struct(samples), pa.nulls(len(samples))
    typed = {field.name: _typed(held.get(field.name, absent), field) for field in fields}
    return arrays.join_struct({types.ID: held[types.ID], **typed, **held} | typed, len(samples))


def _type_of(name: str, kind: Any) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    if kind == "json":
        return types.JSON
    if isinstance(kind, str) and (match := _LIST.fullmatch(kind)):
        return pa.list_(_type_of(name, match[1]), int(match[2] or -1))
    try:
        return pa.type_for_alias(str(kind))
    except ValueError:
        raise UsageError(
            f"The schema gives {name!r} the type {kind!r:.80}, which is unknown. Use one such as "
            "int32, float32, string, bool, timestamp[us], list<int32>, list<float16>[768] or json."
        ) from None


def _typed(values: pa.Array, field: pa.Field) -> pa.Array:
    if values.null_count and not field.nullable:
        row = int(arrays.null_mask(values).argmax())
        raise RecordError(f"{field.name!r} is missing or null, which the schema forbids.", row)
    cast = _cast(values, field.type)
    if cast is not None and (field.nullable or not cast.null_count):
        return cast
    if cast is not None:
        return _typed(cast, field)
    # Arrow does not say which value it refused, and cannot look inside mixed ones.
    if len(values) > 1:
        half = len(values) // 2
        first = _typed(values[:half], field)
        try:
            return pa.concat_arrays([first, _typed(values[half:], field)])
        except RecordError as error:
            raise RecordError(str(error), half + error.row) from None
    value = to_python(values)
    if (cast := _cast(from_values(field.name, value), field.type)) is not None:
        return cast
    raise RecordError(
        f"{field.name!r} holds {value[0]!r:.60}, which does not fit {types.describe(field.type)}. "
        "Fix the value, or widen the schema."
    )


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if any value does not fit."""
    is_parsed = not (types.is_text(kind) or types.is_bytes(kind) or types.is_json(kind))
    if types.is_text(values.type) and is_parsed:  # An empty cell is how CSV says "no value".
        values = pc.utf8_trim_whitespace(values)
        values = pc.if_else(pc.equal(values, ""), pa.scalar(None, values.type), values)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    try:
        if types.is_json(kind) or values.type == kind:
            return conform(values, kind)
        if _holds_json(values.type):
            return None
        if types.is_text(values.type) and pt.is_nested(kind):
            return _cast_json_text(values, kind)
        if isinstance(values, pa.ExtensionArray):
            return _cast(values.storage, kind)
        if isinstance(kind, pa.BaseExtensionType):
            storage = _cast(values, kind.storage_type)
            return None if storage is None else pa.ExtensionArray.from_storage(kind, storage)
        if pt.is_struct(values.type) and pt.is_struct(kind):
            return _cast_struct(values, kind)
        if all(types.is_list(each) or pt.is_map(each) for each in (values.type, kind)):
            return _cast_list(values, kind)
        cast = values.cast(kind)
        return cast if _is_unchanged(values, cast) else None
    except (pa.ArrowException, TypeError):
        return None


def _cast_json_text(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """A CSV cell holds a list or an object in that form."""
    try:
        parsed = from_values("", [text and json.loads(text) for text in values.to_pylist()])
    except (ValueError, RecursionError):
        return None
    return _cast(parsed, kind)


def _cast_struct(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    held, count = arrays.split_struct(values), len(values)
    fields = {each.name: _cast(held.pop(each.name, pa.nulls(count)), each.type) for each in kind}
    if any(f is None for f in fields.values()) or any(f.null_count < count for f in held.values()):
        return None
    return arrays.join_struct(fields, count, arrays.null_mask(values))


def _cast_list(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    lengths, items = arrays.split_list(values)
    if (items := _cast(items, kind.field(0).type)) is None:
        return None
    if pt.is_map(kind):
        return values.cast(kind)
    nulls = arrays.null_mask(values)
    return arrays.join_list(pa.large_list(items.type), lengths, items, nulls).cast(kind)


def _is_unchanged(values: pa.Array, cast: pa.Array) -> bool:
    """Arrow's safe casts still overflow floats, wrap hex numbers, and cut to flags and days."""
    kind, is_text = cast.type, types.is_text(values.type)
    if pt.is_floating(kind):
        overflowed = values.filter(pc.is_inf(cast.cast(pa.float64()))).to_pylist()
        return all("inf" in str(value).lower() for value in overflowed)
    if is_text and pt.is_signed_integer(kind):
        return not pc.any(pc.and_not(pc.less(cast, 0), pc.starts_with(values, "-"))).as_py()
    if not is_text and (pt.is_boolean(kind) or pt.is_date(kind) or pt.is_time(kind)):
        return bool(cast.cast(values.type).equals(values))
    return True


def _holds_json(kind: pa.DataType) -> bool:
    children = (kind.field(number).type for number in range(kind.num_fields))
    return types.is_json(kind) or any(map(_holds_json, children))
