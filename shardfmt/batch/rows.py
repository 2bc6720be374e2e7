"""What passes between fetching and building: windows of samples, and rows that point into them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch import kernel
from shardfmt.batch.take import take
from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.grouping import groups_of

HELD, START, LENGTH, SAMPLE = range(4)
"""The columns of `Rows.pieces`."""


@dataclass(frozen=True)
class Window:
    """Samples on their way from the store to a layout: a whole window, or just the needed ones."""

    source: int
    tables: Iterable[pa.Table]
    """The samples in stored order. They are decoded as they are taken, and can be taken once."""
    indices: Ints
    """Each sample's position in the dataset."""
    tokens: int
    arrange: Callable[[Ints], Arrangement]
    """Gives the rows of samples of these lengths."""
    needed: Ints | slice
    """The rows that will be built. The samples of the others need not be held."""


@dataclass(frozen=True)
class Held:
    """Samples of one source, in the form in which their layout keeps them in memory."""

    source: int
    indices: Ints
    per_sample: pa.StructArray | Array | None = None
    """A struct of columns, or an array of Python objects."""
    per_token: dict[str, Array] = field(default_factory=dict)
    """For each column, all the samples' values end to end, as narrow as they are stored."""

    def values_of(self, samples: Ints) -> Any:
        """`per_sample` for these samples."""
        values = self.per_sample
        if values is None:
            return None
        return values[samples] if isinstance(values, np.ndarray) else take(values, samples)


@dataclass(frozen=True)
class Rows:
    """Rows as references to held samples, so that choosing and joining rows copies no data.

    Row `r` is made of `count[r]` pieces from `first[r]` on. Only packed rows have more than one.
    """

    held: tuple[Held, ...]
    pieces: Ints
    """A line for each piece: its `Held`, its first token there, its length and its sample."""
    first: Ints
    count: Ints

    @classmethod
    def of(cls, held: Held, arranged: Arrangement) -> "Rows":
        cut, order = arranged.pieces, arranged.order
        pieces = np.zeros((len(order), 4), np.int64)
        pieces[:, START] = offsets_of(cut.length)[order]
        pieces[:, LENGTH], pieces[:, SAMPLE] = cut.length[order], cut.sample[order]
        return cls((held,), pieces, arranged.first, arranged.count)

    @classmethod
    def joined(cls, parts: Sequence["Rows"], owners: Ints) -> "Rows":
        """Rows from several windows. `owners` says of each row which part it is the next one of."""
        if len(parts) == 1:
            return parts[0]
        pieces = [part.in_order() for part in parts]
        for number, each in enumerate(pieces):
            each[:, HELD] = number
        count = np.concatenate([part.count for part in parts])
        held = tuple(each for part in parts for each in part.held)
        rows = cls(held, np.concatenate(pieces), offsets_of(count)[:-1], count)
        return rows.take(np.argsort(np.argsort(owners, kind="stable")))

    def __len__(self) -> int:
        return len(self.count)

    def take(self, rows: Ints | slice) -> "Rows":
        return replace(self, first=self.first[rows], count=self.count[rows])

    def in_order(self) -> Ints:
        """The pieces of all the rows, row after row."""
        return self.pieces.take(ranges(self.first, self.count), axis=0)

    def share_of_held(self) -> float:
        """How much of what one window holds is in these rows."""
        (held,) = self.held
        if not held.per_token:
            return int(self.count.sum()) / len(held.indices)
        ends = offsets_of(self.pieces[:, LENGTH])
        tokens = int((ends[self.first + self.count] - ends[self.first]).sum())
        return tokens / max(1, len(next(iter(held.per_token.values()))))

    def compact(self) -> "Rows":
        """The same rows with a copy of just their data, to send, or so that the rest can go."""
        pieces, kept = self.in_order(), list[Held]()
        for number, here in groups_of(pieces[:, HELD].copy()):
            held, (_, starts, lengths, samples) = self.held[number], pieces[here].T
            per_token = {
                name: kernel.joined(each, starts, lengths) for name, each in held.per_token.items()
            }
            kept.append(
                Held(held.source, held.indices[samples], held.values_of(samples), per_token)
            )
            pieces[here, HELD], pieces[here, START] = len(kept) - 1, offsets_of(lengths)[:-1]
            pieces[here, SAMPLE] = np.arange(len(samples))
        return Rows(tuple(kept), pieces, offsets_of(self.count)[:-1], self.count)

    def sources(self) -> Ints:
        """Each row's source."""
        sources: Ints = np.array([held.source for held in self.held])[self.pieces[self.first, HELD]]
        return sources


class ByHeld:
    """Pieces, sorted by the `Held` that they point into, with the way back to their own order."""

    def __init__(self, held: Sequence[Held], pieces: Ints) -> None:
        self.parts, self._back = [(held[0], pieces)], None
        self._owners = pieces[:, HELD]
        if len(held) > 1:
            order = np.argsort(pieces[:, HELD], kind="stable")
            counts = np.bincount(pieces[:, HELD], minlength=len(held)).tolist()
            parts = (pieces[order[span]] for span in spans(counts))
            self.parts, self._back = list(zip(held, parts, strict=True)), np.argsort(order)

    def array(self, parts: Sequence[Array]) -> Array:
        """One array with a value for each piece, from an array for each part."""
        return parts[0] if self._back is None else np.concatenate(parts)[self._back]

    def objects(self, parts: Sequence[Iterable[Any]]) -> Iterator[Any]:
        """The same for Python's values, each of which is taken only when it is asked for."""
        left = list(map(iter, parts))
        if self._back is None:
            return left[0]
        return map(next, map(left.__getitem__, self._owners.tolist()))

    def indices(self) -> Ints:
        """The position in its dataset of each piece's sample."""
        return self.array([held.indices[pieces[:, SAMPLE]] for held, pieces in self.parts])


def spans(sizes: Iterable[int]) -> Iterator[slice]:
    """Slices of these sizes, one after another."""
    return (slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))
