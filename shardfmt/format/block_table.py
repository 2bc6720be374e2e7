"""A shard's block table: a record of fixed width for each block, so that any can be read alone."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.format import types
from shardfmt.format.manifest import decode_schema

TOKENS = "tokens:"
"""Starts the name of a column, in a run or block table, that counts a list column's items."""

_FIELDS = [
    ("offset", "<u8"),
    ("checksum", "<u8"),
    ("ids_checksum", "<u8"),
    ("size", "<u4"),
    ("raw_size", "<u4"),
    ("samples", "<u4"),
    ("run", "<u4"),
]


def counted_columns(kind: pa.StructType) -> list[str]:
    """The columns whose lengths are stored. A list of nulls may hold numbers in another shard."""
    return [
        field.name
        for field in kind
        if types.is_number_list(field.type)
        or (types.is_list(field.type) and field.type.value_type == pa.null())
    ]


@functools.lru_cache(256)
def record_type(schema: bytes) -> np.dtype[Any]:
    """The record of a block in a shard of this schema."""
    counted = counted_columns(types.without_references(pa.struct(decode_schema(schema))))
    return np.dtype([*_FIELDS, *((TOKENS + name, "<u4") for name in counted)])
