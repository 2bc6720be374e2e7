"""Rows that are made of pieces of samples."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints, offsets_of


@dataclass(frozen=True)
class PackedRows:
    """Row `r` is made of the pieces `order[first[r] : first[r] + count[r]]`."""

    values: dict[str, Array]
    offsets: Ints
    """Where each piece starts in each of `values`."""
    indices: Ints
    """The position in the dataset of each piece's sample."""
    order: Ints
    first: Ints
    count: Ints
    _binaries: dict[str, pa.Array]

    @classmethod
    def of(
        cls,
        values: dict[str, Array],
        lengths: Ints,
        indices: Ints,
        order: Ints,
        first: Ints,
        count: Ints,
    ) -> "PackedRows":
        offsets = offsets_of(lengths)
        # Arrow gathers short strings of bytes five times as fast as NumPy joins slices.
        binaries = {
            name: arrays.binary(offsets * held.itemsize, pa.py_buffer(held))
            for name, held in values.items()
        }
        return cls(values, offsets, indices, order, first, count, binaries)

    def __len__(self) -> int:
        return len(self.count)

    def pieces(self) -> Ints:
        """The pieces of all the rows, in order."""
        return self.order[arrays.ranges(self.first, self.count)]

    def take(self, rows: Ints) -> "PackedRows":
        return replace(self, first=self.first[rows], count=self.count[rows])

    def gather(self, pieces: Ints) -> tuple[dict[str, Array], Ints]:
        """The values of some pieces end to end, and their lengths."""
        values = {}
        for name, binary in self._binaries.items():
            taken, dtype = binary.take(arrays.from_numpy(pieces)), self.values[name].dtype
            _, ends, data = taken.buffers()
            offsets = np.frombuffer(ends, np.int64, len(pieces) + 1) // dtype.itemsize
            values[name] = np.frombuffer(data, dtype, offsets[-1])
        return values, offsets[1:] - offsets[:-1]

    def compact(self) -> "PackedRows":
        pieces = self.pieces()
        return _in_order(*self.gather(pieces), self.indices[pieces], self.count)

    def followed_by(self, others: list["PackedRows"]) -> "PackedRows":
        parts = [part.compact() for part in (self, *others)]
        return _in_order(
            {name: np.concatenate([part.values[name] for part in parts]) for name in self.values},
            np.concatenate([np.diff(part.offsets) for part in parts]),
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.count for part in parts]),
        )


def _in_order(values: dict[str, Array], lengths: Ints, indices: Ints, count: Ints) -> PackedRows:
    order, first = np.arange(len(lengths)), offsets_of(count)[:-1]
    return PackedRows.of(values, lengths, indices, order, first, count)
