"""Hugging Face's `Json` feature: JSON text in Arrow, which `datasets` gives as the values.

The features travel in a schema's metadata, also through Parquet, so `datasets` is not needed here.
"""

import functools
import json
from typing import Any

import pyarrow as pa

from shardfmt.converters.formats.json.values import parse_value
from shardfmt.errors import RecordError
from shardfmt.format import arrays, types
from shardfmt.format.from_python import from_json_values


def with_json_values(records: pa.Array, metadata: dict[bytes, bytes] | None) -> pa.Array:
    """`records` with the text of each `Json` feature as our type for JSON values."""
    return _decoded(records, _features((metadata or {}).get(b"huggingface", b"")))


@functools.lru_cache(8)
def _features(text: bytes) -> Any:
    """None if there is no `Json` among them."""
    try:
        return json.loads(text)["info"]["features"] if b'"Json"' in text else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _decoded(array: pa.Array, feature: Any) -> pa.Array:
    kind = array.type
    if not isinstance(feature, dict):
        return array
    if isinstance(kind, pa.JsonType) and feature.get("decode", True):
        return from_json_values([*map(_value, array.storage.to_pylist())])
    if pa.types.is_struct(kind):
        fields = {n: _decoded(v, feature.get(n)) for n, v in arrays.split_struct(array).items()}
        return arrays.join_struct(fields, len(array), arrays.nulls_of(array))
    if types.is_list(kind):
        lengths, items = arrays.split_list(array)
        items = _decoded(items, feature.get("feature"))
        kind = types.with_item(kind, items.type)
        return arrays.join_list(kind, lengths, items, arrays.nulls_of(array))
    return array


def _value(text: str | None) -> Any:
    """Text that is no JSON stands for itself, as it does when `datasets` writes such a feature."""
    try:
        return text and parse_value(text.encode())
    except RecordError:
        return text
