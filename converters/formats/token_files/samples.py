"""Tokens from a file, as a chunk of samples."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.label_columns import USUAL_TOKENS
from shardfmt.format.shard import MAX_SAMPLE_SIZE

COLUMN = USUAL_TOKENS[0]
CHUNK_TOKENS = 2**20
MOST_TOKENS = MAX_SAMPLE_SIZE // 8
"""In one sample."""

# Far above any vocabulary, and far below what two tokens give when they are read as one.
_LARGEST_TOKEN = 2**24


def lists(lengths: Ints, values: Array, nulls: Array | None = None) -> pa.Array:
    """Lists of int64, as a tokeniser's are. The writer narrows them."""
    items = arrays.from_numpy(values.astype(np.int64, copy=False))
    return arrays.join_list(pa.list_(items.type), lengths, items, nulls)


def check_tokens(values: Array, place: Callable[[int], str], advice: str) -> None:
    """Refuse numbers that no tokeniser gives. `place` says where the value of a number lies."""
    is_whole = values.dtype.kind != "f" or np.array_equal(values, np.trunc(values))
    if is_whole and values.min(initial=0) >= 0 and values.max(initial=0).item() <= _LARGEST_TOKEN:
        return
    numbers = values.astype(np.float64)
    first = int((np.clip(np.trunc(numbers), 0, _LARGEST_TOKEN) != numbers).argmax())
    raise InputError(f"{place(first)}: {values[first]} is not the id of a token. {advice}")
