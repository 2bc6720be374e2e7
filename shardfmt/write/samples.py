"""Turning records into samples by giving each its id."""

import binascii
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfmt import options
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays
from shardfmt.format.ids import content_ids
from shardfmt.format.to_python import to_python
from shardfmt.format.types import ID, ID_TEXT, ID_TYPE, INDEX, is_text


def id_field_names(id_fields: Iterable[str] | None) -> tuple[str, ...] | None:
    chosen = options.names("id_fields", id_fields)
    if chosen == ():
        raise UsageError("id_fields is empty. Name a field, or leave it out to use them all.")
    return chosen


def with_ids(records: pa.StructArray, id_fields: tuple[str, ...] | None) -> pa.StructArray:
    """Add a field of ids to `records`. Those read from a dataset keep the ids that they carry."""
    count, fields = len(records), arrays.split_struct(records)
    carried = fields.pop(ID, None)
    if fields.pop(INDEX, None) is not None and carried is None:
        raise RecordError(f"the name {INDEX!r} is reserved for a sample's position. Rename it.")
    if id_fields is not None:
        ids = _ids_from_fields(fields, id_fields, count)
    elif carried is not None and not carried.null_count:
        ids = _parsed(carried)
    else:
        ids = content_ids(arrays.join_struct(fields, count))
        if carried is not None:
            ids = _parsed(carried).fill_null(ids)
    return arrays.join_struct({ID: ids, **fields}, count)


def id_words(ids: pa.Array) -> tuple[arrays.Array, arrays.Array]:
    """The first and the last eight bytes of each id, as big-endian numbers."""
    words = np.frombuffer(ids.buffers()[1] or b"", ">u8", 2 * len(ids), 16 * ids.offset)
    return words[::2].astype(np.uint64), words[1::2].astype(np.uint64)


def scattered(high: arrays.Array, low: arrays.Array) -> arrays.Array:
    """Hash ids to evenly spread numbers, even if a user counted the ids up.

    Validation splits depend on these numbers.
    """
    golden = np.uint64(0x9E3779B97F4A7C15)
    mixed: arrays.Array = (high * golden + low) * golden
    return mixed


def _ids_from_fields(fields: dict[str, pa.Array], names: tuple[str, ...], count: int) -> pa.Array:
    chosen = {name: fields.get(name, pa.nulls(count)) for name in names}
    for name, values in chosen.items():
        if values.null_count:
            raise RecordError(
                f"{name!r} is one of the id fields, but it is missing or null here. Give it a "
                f"value, or choose the id fields from {options.quoted(fields)}.",
                int(arrays.null_mask(values).argmax()),
            )
    return content_ids(arrays.join_struct(chosen, count))


def _parsed(ids: pa.Array) -> pa.Array:
    if ids.type == ID_TYPE:
        return ids
    if (
        is_text(ids.type)
        and pc.all(pc.match_substring_regex(ids, f"^{ID_TEXT.pattern}$"), skip_nulls=False).as_py()
    ):
        digits = ids.cast(pa.binary()).cast(pa.binary(32))
        data = binascii.unhexlify(digits.buffers()[1][digits.offset * 32 :][: len(ids) * 32])
        return pa.Array.from_buffers(ID_TYPE, len(ids), [None, pa.py_buffer(data)])
    return pa.array([_parse(value, row) for row, value in enumerate(to_python(ids))], ID_TYPE)


def _parse(value: Any, row: int) -> bytes | None:
    if isinstance(value, str) and ID_TEXT.fullmatch(value):
        return bytes.fromhex(value)
    if value is None or (isinstance(value, bytes) and len(value) == ID_TYPE.byte_width):
        return value
    raise RecordError(
        f"the name {ID!r} is reserved for ids of 32 hex digits, but it holds {value!r:.60}. "
        "Rename it.",
        row,
    )
