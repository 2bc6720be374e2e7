"""Picking shuffled values out of a window's Arrow arrays."""

import numpy as np
import pyarrow as pa
from pyarrow import types as pt

from shardfmt.batch import kernel
from shardfmt.format import arrays
from shardfmt.format.arrays import Ints, offsets_of


def take(array: pa.Array, rows: Ints) -> pa.Array:
    """Like `array.take`, which copies lists number by number, and waits for memory at each text."""
    kind = array.type
    if len(array) and not array.null_count:
        if pt.is_struct(kind):
            fields = {name: take(each, rows) for name, each in arrays.split_struct(array).items()}
            return arrays.join_struct(fields, len(rows))
        if pt.is_large_string(kind) or pt.is_large_binary(kind):
            _, offsets, data = array.buffers()
            starts, lengths = _stretches(np.frombuffer(offsets, np.int64), rows + array.offset)
            joined = kernel.joined(np.frombuffer(data or b"", np.uint8), starts, lengths)
            buffers = [None, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(joined)]
            return pa.Array.from_buffers(kind, len(rows), buffers)
        if pt.is_large_list(kind) and _holds_only_numbers(array.values):
            starts, lengths = _stretches(arrays.to_numpy(array.offsets), rows)
            joined = kernel.joined(arrays.to_numpy(array.values), starts, lengths)
            return arrays.join_list(kind, lengths, arrays.from_numpy(joined), None)
    return array.take(arrays.from_numpy(rows))


def _stretches(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    starts = offsets[rows]
    return starts, offsets[rows + 1] - starts


def _holds_only_numbers(items: pa.Array) -> bool:
    return bool(pt.is_integer(items.type) or pt.is_floating(items.type)) and not items.null_count
