"""The tokens of an Arrow table, as NumPy arrays."""

from itertools import pairwise
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

TOKENS = "input_ids"


def token_arrays(table: pa.Table) -> list[NDArray[Any]]:
    """A view for each sample. This is several times as fast as any library's row formatter."""
    column = table[TOKENS]
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    values = lists.values.to_numpy()
    return [values[start:stop] for start, stop in pairwise(lists.offsets.to_numpy().tolist())]
