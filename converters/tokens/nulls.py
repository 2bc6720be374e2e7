"""Values without the nulls that Arrow gives to the keys that an object lacks."""

from typing import Any

import pyarrow as pa

from shardfmt.format import types
from shardfmt.format.to_python import to_python


def as_written(column: pa.Array) -> list[Any]:
    """A column's values, each object with only its own keys."""
    kind = column.type
    return [without_filling(value, kind) for value in to_python(column)]


def without_filling(value: Any, kind: pa.DataType | None = None) -> Any:
    """The value without the keys that are null, at any depth.

    Its Arrow type, if that is known, shows where a null is the data's own: in JSON, and in a map.
    """
    if type(value) not in (dict, list) or (kind is not None and not kind.num_fields):
        return value
    if kind is not None and pa.types.is_map(kind):
        return {key: without_filling(item, kind.item_type) for key, item in value}
    if kind is not None and pa.types.is_union(kind):
        return value
    if type(value) is list:
        item_kind = kind.value_type if kind is not None and types.is_list(kind) else None
        return [without_filling(item, item_kind) for item in value]
    return {
        key: without_filling(item, None if kind is None else kind[key].type)
        if type(item) in (dict, list)
        else item
        for key, item in value.items()
        if item is not None
    }
