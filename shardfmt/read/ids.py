"""All of a dataset's ids in order, to find samples and to count duplicates."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardfmt.errors import UsageError
from shardfmt.format.types import ID, ID_TEXT, ID_TYPE

_SIZE = ID_TYPE.byte_width


def id_bytes(text: object) -> bytes:
    if not isinstance(text, str) or not ID_TEXT.fullmatch(text):
        raise UsageError(f"An id is 32 hex digits, as in a sample's {ID!r}, not {text!r:.60}.")
    return bytes.fromhex(text)


class IdIndex:
    """It keeps 24 bytes a sample."""

    def __init__(self, blocks: Iterable[pa.RecordBatch], samples: int) -> None:
        ids, done = np.empty(samples, f"S{_SIZE}"), 0
        for block in blocks:
            column = block[ID]
            data = np.frombuffer(column.buffers()[1], ids.dtype, len(column), column.offset * _SIZE)
            ids[done : done + len(data)] = data
            done += len(data)
        self._positions = np.lexsort(ids.view(">u8").reshape(-1, 2).T[::-1])
        self._ids = ids[self._positions]

    def first(self, wanted: bytes) -> int | None:
        key = np.array(wanted, self._ids.dtype)
        start, stop = self._ids.searchsorted(key), self._ids.searchsorted(key, "right")
        return int(self._positions[start]) if start < stop else None

    def duplicates(self) -> dict[str, int]:
        """The samples whose id an earlier one has, and how many ids those are."""
        repeats = self._ids[1:] == self._ids[:-1]
        firsts = np.diff(repeats.view(np.int8), prepend=0) == 1
        return {"samples": int(repeats.sum()), "ids": int(firsts.sum())}
