"""Looking up and comparing ids, which does not read the samples."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.errors import UsageError
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.checksums import digest
from shardfmt.format.types import ID, ID_TEXT, ID_TYPE
from shardfmt.read.join import content_of
from shardfmt.read.reader import Reader
from shardfmt.read.scan import count, scan_ids, stored_range
from shardfmt.read.shared import shared

_SIZE = ID_TYPE.byte_width
_DTYPE = np.dtype(f"S{_SIZE}")
_COMPARED_AT_ONCE = 2**20


def id_bytes(text: object) -> bytes:
    if not isinstance(text, str) or not ID_TEXT.fullmatch(text):
        raise UsageError(f"An id is 32 hex digits, as in a sample's {ID!r}, not {text!r:.60}.")
    return bytes.fromhex(text)


class IdSet:
    """A user's ids, against which a dataset's are tested."""

    def __init__(self, ids: Iterable[Any]) -> None:
        if isinstance(ids, pa.Array | pa.ChunkedArray):
            ids = ids.to_pylist()
        elif isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            ids = [ids]
        self._ids = np.unique(np.frombuffer(b"".join(map(id_bytes, ids)), _DTYPE))
        self.digest = digest(self._ids.tobytes())
        # A search takes a microsecond. This table rules out most ids in a hundredth of that.
        self._may_hold = np.zeros(32 * len(self._ids) + 1, bool)
        self._may_hold[self._buckets(self._ids)] = True

    def holds(self, samples: pa.Table) -> Flags:
        ids = _as_numpy(samples)
        flags: Flags = self._may_hold[self._buckets(ids)]
        likely = ids[flags]
        flags[flags] = self._ids.take(self._ids.searchsorted(likely), mode="clip") == likely
        return flags

    def _buckets(self, ids: Array) -> Array:
        halves = ids.view(np.uint64)
        buckets: Array = (halves[::2] ^ halves[1::2]) % np.uint64(len(self._may_hold))
        return buckets


class IdIndex:
    """All the ids of a dataset or a view in order. It keeps 24 bytes a sample."""

    def __init__(self, reader: Reader) -> None:
        ids = _ids_between(reader, 0, count(reader))
        self._positions = np.lexsort(ids.view(">u8").reshape(-1, 2).T[::-1])
        self._ids = ids[self._positions]

    def first(self, wanted: bytes) -> int | None:
        key = np.array(wanted, _DTYPE)
        start, stop = self._ids.searchsorted(key), self._ids.searchsorted(key, "right")
        return int(self._positions[start]) if start < stop else None

    def duplicates(self) -> dict[str, int]:
        """The samples whose id an earlier one has, and how many ids those are."""
        repeats = self._ids[1:] == self._ids[:-1]
        firsts = np.diff(repeats.view(np.int8), prepend=0) == 1
        return {"samples": int(repeats.sum()), "ids": int(firsts.sum())}


def positions_of(reader: Reader, ids: IdSet) -> Iterator[Ints]:
    """The stored positions of the selected samples that have these ids, some at a time."""
    return (indices[ids.holds(table)] for indices, table in scan_ids(reader))


def first_difference(a: Reader, b: Reader) -> tuple[int, str | None, str | None] | None:
    """Where the ids of two datasets or views first differ, and the two ids. None is the end."""
    common = min(count(a), count(b))
    for part, ours, theirs in zip(
        _parts(common), _hashes(a, common), _hashes(b, common), strict=True
    ):
        if not np.array_equal(ours, theirs):
            ids = [_ids_between(each, part.start, part.stop) for each in (a, b)]
            position = part.start + int((ids[0] != ids[1]).argmax())
            return position, _id_at(a, position), _id_at(b, position)
    return None if count(a) == count(b) else (common, _id_at(a, common), _id_at(b, common))


def _parts(samples: int) -> list[range]:
    starts = range(0, samples, _COMPARED_AT_ONCE)
    return [range(start, min(start + _COMPARED_AT_ONCE, samples)) for start in starts]


def _hashes(reader: Reader, samples: int) -> list[Array]:
    """A hash of each part's ids. Further ranks and further joins find them in the cache."""

    def of_part(part: range) -> Array:
        ids = _ids_between(reader, part.start, part.stop)
        return np.frombuffer(digest(ids.tobytes()).encode(), np.uint8)

    return shared(reader, f"ids of {content_of(reader.only([]))}", _parts(samples), of_part)


def _id_at(reader: Reader, position: int) -> str | None:
    if position >= count(reader):
        return None
    return _ids_between(reader, position, position + 1).tobytes().hex()


def _ids_between(reader: Reader, start: int, stop: int) -> Array:
    ids, done = np.empty(stop - start, _DTYPE), 0
    for _, table in scan_ids(reader, stored_range(reader, start, stop)):
        ids[done : done + len(table)] = _as_numpy(table)
        done += len(table)
    return ids


def _as_numpy(samples: pa.Table) -> Array:
    ids = arrays.concat(samples[ID].chunks)
    return np.frombuffer(ids.buffers()[1], _DTYPE, len(ids), ids.offset * _SIZE)
