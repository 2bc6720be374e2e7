"""Taking Arrow arrays apart and putting them together, without a loop over their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as pt

from shardfmt.format import types

Ints = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]
Array = npt.NDArray[Any]


def offsets_of(lengths: Array) -> Ints:
    """Where each of some consecutive ranges starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:], dtype=np.int64)
    return offsets


def ranges(starts: Array, lengths: Array) -> Ints:
    """The numbers of several ranges, one range after another."""
    offsets = offsets_of(lengths)
    numbers: Ints = (starts - offsets[:-1]).repeat(lengths)
    numbers += np.arange(offsets[-1])
    return numbers


def even_cuts(sizes: Ints, target: int) -> list[int]:
    """Where to cut things of these sizes into groups of about `target`, from 0 to their count."""
    ends = offsets_of(sizes)
    groups = max(1, round(ends[-1] / target))
    cuts = np.unique(np.searchsorted(ends, np.arange(groups + 1) * ends[-1] // groups))
    return [int(cut) for cut in cuts]


def divided(values: Ints, divisor: int) -> tuple[Ints, Ints]:
    """`divmod`, several times as fast as NumPy's, which has a shortcut only for `//`."""
    quotients = values // divisor
    return quotients, values - quotients * divisor


def to_numpy(array: pa.Array) -> Array:
    """Numbers as a NumPy array, which may share their memory. A null reads as zero."""
    # Not `array.to_numpy`: its first call imports pandas, which takes a third of a second.
    kind, count, start = array.type, len(array), array.offset
    dtype = np.dtype(bool) if pt.is_null(kind) else types.numpy_type(kind)
    if array.null_count == count:
        return np.zeros(count, dtype)
    valid, data = array.buffers()
    values = _bits(data, start, count) if dtype.kind == "b" else _view(data, dtype, start, count)
    return (
        np.where(_bits(valid, start, count), values, dtype.type(0)) if array.null_count else values
    )


def _view(data: pa.Buffer, dtype: np.dtype[Any], start: int, count: int) -> Array:
    values = np.frombuffer(data, dtype, count, start * dtype.itemsize)
    values.flags.writeable = False
    return values


def _bits(data: pa.Buffer, start: int, count: int) -> Flags:
    bits = np.unpackbits(
        np.frombuffer(data, np.uint8)[start // 8 :], count=start % 8 + count, bitorder="little"
    )
    return bits[start % 8 :].view(bool)


def from_numpy(values: Array) -> pa.Array:
    """Flat numbers as an Arrow array that may share their memory."""
    if values.dtype == bool:
        bits = np.packbits(values, bitorder="little")
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, pa.py_buffer(bits)])
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def binary(offsets: Ints, data: pa.Buffer | None) -> pa.Array:
    """`data` cut at `offsets` into strings of bytes, without a copy."""
    buffers = [None, pa.py_buffer(offsets), data or pa.py_buffer(b"")]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def null_mask(array: pa.Array) -> Flags:
    return to_numpy(array.is_null())


def split_list(array: pa.Array) -> tuple[Ints, pa.Array]:
    """The lengths of some lists or maps, and all their items. A null list is empty."""
    kind = array.type
    if pt.is_null(kind):
        return np.zeros(len(array), np.int64), pa.nulls(0)
    if pt.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        buffers = array.buffers()[:2]
        array = pa.Array.from_buffers(
            entries, len(array), buffers, offset=array.offset, children=[array.values]
        )
    elif len(array) and not array.null_count and (pt.is_list(kind) or pt.is_large_list(kind)):
        offsets = to_numpy(array.offsets)
        items = array.values.slice(offsets.item(0), offsets.item(-1) - offsets.item(0))
        return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64), items
    lengths = to_numpy(pc.list_value_length(array)).astype(np.int64)
    # For lists that are all null, `flatten` builds an empty array, which fails for extension types.
    return lengths, array.flatten() if lengths.any() else array.values.slice(0, 0)


def split_numbers(array: pa.Array) -> tuple[Ints, Array]:
    """`split_list` for lists of numbers, which it gives as NumPy's. A null number reads as zero."""
    kind = array.type
    if isinstance(kind, pa.ListType) and pt.is_integer(item := kind.value_type):
        # Every block of tokens comes this way, where each call to Arrow shows in the total.
        null_lists, offsets, null_items, items = array.buffers()
        if len(array) and not (null_lists or null_items or array.values.offset):
            edges = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)
            numbers = np.frombuffer(items or b"", types.numpy_type(item), edges[-1])
            return np.subtract(edges[1:], edges[:-1], dtype=np.int64), numbers[edges[0] :]
    lengths, items = split_list(array)
    return lengths, to_numpy(items)


def join_list(kind: pa.DataType, lengths: Array, items: pa.Array, nulls: Array | None) -> pa.Array:
    """The reverse of `split_list`."""
    buffers = [None if nulls is None else from_numpy(~nulls).buffers()[1]]
    if not pt.is_fixed_size_list(kind):
        offsets = from_numpy(offsets_of(lengths))
        buffers.append((offsets if pt.is_large_list(kind) else offsets.cast("int32")).buffers()[1])
    elif nulls is not None:
        # A null list of fixed size still takes up its slots.
        hidden = np.repeat(nulls, kind.list_size)
        items = items.take(pa.array(np.cumsum(~hidden) - 1, mask=hidden))
    return pa.Array.from_buffers(kind, len(lengths), buffers, children=[items])


def split_struct(array: pa.Array) -> dict[str, pa.Array]:
    """Each field's values. They are null where the struct is, if their type can say so."""
    # Arrow aborts the process when it is asked to mark nulls in a type that has no place for them.
    has_nulls = array.null_count > 0
    return {
        field.name: pc.struct_field(array, [n])
        if has_nulls and not (pt.is_union(field.type) or pt.is_run_end_encoded(field.type))
        else array.field(n)
        for n, field in enumerate(array.type)
    }


def join_struct(fields: dict[str, pa.Array], count: int, nulls: Array | None = None) -> pa.Array:
    """The reverse of `split_struct`. It needs `count` because there may be no fields."""
    kind = pa.struct([(name, child.type) for name, child in fields.items()])
    valid = None if nulls is None else from_numpy(~nulls).buffers()[1]
    return pa.Array.from_buffers(kind, count, [valid], children=list(fields.values()))


def split_union(array: pa.Array) -> tuple[list[pa.Array], Ints]:
    """The children of a union, and where each value lies when they are put end to end."""
    array = array.take(from_numpy(np.arange(len(array))))  # The accessors ignore slicing.
    children = [array.field(number) for number in range(array.type.num_fields)]
    starts = np.zeros(128, np.int64)
    starts[array.type.type_codes] = offsets_of(np.array([len(child) for child in children]))[:-1]
    if not len(array):
        return children, starts[:0]
    within = to_numpy(array.offsets) if array.type.mode == "dense" else np.arange(len(array))
    return children, starts[to_numpy(array.type_codes)] + within


def split_references(array: pa.Array) -> tuple[Flags, pa.Array]:
    """Which samples of a column of references hold their value inline, and those values."""
    lengths, inline = split_list(array.storage.field("inline"))
    return lengths > 0, inline


def join_references(
    kind: pa.DataType, places: Mapping[str, Array], is_inline: Flags, inline: pa.Array
) -> pa.Array:
    """The reverse of `split_references`. The fields that `places` lacks are zero."""
    *numbers, last = kind.storage_type
    fields = {
        f.name: from_numpy(places.get(f.name, np.zeros(len(is_inline), types.numpy_type(f.type))))
        for f in numbers
    }
    fields[last.name] = join_list(last.type, is_inline, inline, None)
    return pa.ExtensionArray.from_storage(kind, join_struct(fields, len(is_inline)))


def byte_lengths(array: pa.Array) -> Ints:
    """The length of each text or string of bytes; 0 for a null."""
    return to_numpy(pc.binary_length(array)).astype(np.int64)


def nulls_of(array: pa.Array) -> Array | None:
    return null_mask(array) if array.null_count else None


def value_sizes(array: pa.Array) -> Ints:
    """About how many bytes each value takes."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return value_sizes(array.storage)
    if pt.is_struct(kind):
        return sum(map(value_sizes, split_struct(array).values()), np.ones(len(array), np.int64))
    if pt.is_union(kind):
        children, places = split_union(array)
        return np.concatenate([places[:0], *map(value_sizes, children)])[places] + 5
    if types.is_list(kind) or pt.is_map(kind):
        lengths, items = split_list(array)
        if types.is_number(items.type):
            return lengths * max(1, int(items.type.bit_width) // 8) + 4
        return np.diff(offsets_of(value_sizes(items))[offsets_of(lengths)]) + 4
    if types.is_text(kind) or types.is_bytes(kind):
        return byte_lengths(array) + 4
    return np.full(len(array), 0 if pt.is_null(kind) else max(1, kind.bit_width // 8), np.int64)


def concat(arrays: Sequence[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
