"""The columns that the benchmarks store, and their values in an Arrow table."""

from itertools import pairwise
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

TOKENS, TEXT, BYTES = "input_ids", "text", "bytes"


def token_arrays(table: pa.Table) -> list[NDArray[Any]]:
    """A view for each sample. This is several times as fast as any library's row formatter."""
    column = table[TOKENS]
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    values = lists.values.to_numpy()
    return [values[start:stop] for start, stop in pairwise(lists.offsets.to_numpy().tolist())]


def values(table: pa.Table, column: str) -> list[Any]:
    """Arrays of tokens, strings or bytes."""
    return token_arrays(table) if column == TOKENS else table[column].to_pylist()


def storable(table: pa.Table, column: str) -> list[Any]:
    """As `values`, but with tokens as bytes, which every peer reads faster than its arrays."""
    found = values(table, column)
    return [tokens.tobytes() for tokens in found] if column == TOKENS else found
