"""What the three layouts share: turning a window into rows, and rows into batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.rows import Arrangement

_Self = TypeVar("_Self")


@dataclass(frozen=True)
class Window:
    """A window as it is being read."""

    runs: Iterable[pa.Table]
    indices: Ints
    """Each sample's position in the dataset."""
    tokens: int
    arrange: Callable[[Ints], Arrangement]
    """Gives the rows of samples of these lengths."""
    needed: Ints | slice
    """The rows that will be taken. The others may be left empty."""


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self: _Self, rows: Ints) -> _Self:
        """These rows in this order. No data is copied."""

    def compact(self: _Self) -> _Self:
        """The same rows, with their data in order in memory of their own."""

    def followed_by(self: _Self, others: list[_Self]) -> _Self: ...


class Assembler(Protocol):
    def rows(self, window: Window) -> Rows: ...

    def batches(self, rows: Any, sizes: list[int], filler: Flags, narrow: bool) -> Iterator[Any]:
        """Cut rows into batches. `filler` marks the rows that are only copies.

        With `narrow`, the caller prefers the smallest integer types to int64.
        """


def joined(parts: list[Rows], slots: Ints) -> Rows:
    """Rows from several windows in their order. `parts` go by slot, and `slots` has each row's."""
    first, *others = parts
    if not others:
        return first
    return first.followed_by(others).take(np.argsort(np.argsort(slots, kind="stable")))


def spans(sizes: Iterable[int]) -> Iterator[slice]:
    return (slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))
