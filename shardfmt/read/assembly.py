"""What the three layouts share: turning a window into rows, and rows into batches."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.randomness import Random

_Self = TypeVar("_Self")


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self: _Self, rows: Ints) -> _Self:
        """These rows in this order, in memory of their own."""

    def followed_by(self: _Self, others: list[_Self]) -> _Self:
        """Joins results of `take`."""


class Assembler(Protocol):
    def rows(self, blocks: Iterable[pa.RecordBatch], indices: Ints, random: Random | None) -> Any:
        """The `Rows` of a window, whose samples are at `indices` in the dataset."""

    def batches(self, rows: Any, sizes: list[int], filler: Flags) -> Iterator[Any]:
        """Cut a result of `take` into batches. `filler` marks the rows that are only copies."""
