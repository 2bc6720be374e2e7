"""Reading large values only when their samples are about to be used, in bounded memory."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays, types
from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.read import large
from shardfmt.read.memory import reuse_freed_memory
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample
from shardfmt.storage.activity import Activity, current
from shardfmt.storage.background import Background

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_STRETCH_BYTES = 2 * 2**20
_BYTES_AT_ONCE = 32 * 2**20
_BYTES_AHEAD = 64 * 2**20
_MOST_AHEAD = 64
_THREADS = 4


def stretches(sizes: Ints) -> list[tuple[int, slice]]:
    """Samples whose large values have these sizes, as stretches of a few MB with their sizes."""
    edges = offsets_of(sizes)
    stops = np.flatnonzero(np.diff(edges[:-1] // _STRETCH_BYTES, append=-1)) + 1
    return [(int(edges[b] - edges[a]), slice(a, b)) for a, b in pairwise([0, *stops.tolist()])]


def samples_at_once(reader: Reader, columns: Iterable[str]) -> int:
    """How many samples' large values in these columns may be read together."""
    large_columns = reader.large_columns.intersection(columns)
    size = sum(int(reader.run_large(name).sum()) for name in large_columns)
    return max(1, _BYTES_AT_ONCE * len(reader) // size) if size else sys.maxsize


def ahead(
    function: Callable[[_Item], _Result], items: Iterable[tuple[int, _Item]], is_remote: bool
) -> Generator[_Result, None, None]:
    """Like `map_ahead`, for items that come with their sizes, which bound how far it runs ahead."""
    if not is_remote:
        yield from (function(item) for _, item in items)
        return
    activity, coming, held = Activity(current()), deque[tuple[int, Future[_Result]]](), 0
    threads = Background("large", activity, _THREADS)
    try:
        for size, item in items:
            while coming and (held + size > _BYTES_AHEAD or len(coming) >= _MOST_AHEAD):
                yield coming[0][1].result()
                held -= coming.popleft()[0]
            coming.append((size, threads.submit(function, item)))
            held += size
        while coming:
            yield coming[0][1].result()
            coming.popleft()
    finally:
        if coming:
            activity.cancel()


@dataclass(frozen=True)
class Unread:
    """A large column of some samples, which `to_samples` has left out."""

    reader: Reader
    name: str
    references: pa.Array
    places: Ints
    """For each reference, its sample's place in a list. They ascend."""

    @classmethod
    def among(
        cls, reader: Reader, stored: pa.Table, kind: pa.StructType, places: Ints
    ) -> list["Unread"]:
        """An `Unread` for each column of `kind` that holds references in `stored`."""
        chosen = reader.large_columns.intersection(kind.names, stored.column_names)
        return [
            cls(reader, name, arrays.concat(stored[name].chunks), places)
            for name in sorted(chosen)
            if len(stored) and types.is_references(stored[name].type)
        ]


def completed(incomplete: Iterable[Sample], columns: Sequence[Unread]) -> Iterator[Sample]:
    """The samples with their large values. It lets go of each sample as it gives it.

    From a disk a value is read just when its sample is taken, so it is still in the CPU's cache.
    From a remote store values are read many at a time, and ahead of need.
    """
    if not columns:
        return iter(incomplete)
    samples = list(incomplete)
    reuse_freed_memory()
    if not any(each.reader.owner_of(each.name).store.is_remote for each in columns):
        return _filled(samples, columns, slice(0, len(samples)))
    sizes = np.zeros(len(samples), np.int64)
    for column in columns:
        sizes[column.places] += large.sizes(column.references)
    found = ahead(lambda some: list(_filled(samples, columns, some)), stretches(sizes), True)
    return (sample for some in found for sample in some)


def _filled(samples: list[Any], columns: Sequence[Unread], some: slice) -> Iterator[Sample]:
    owed: list[tuple[tuple[str, Iterator[Any]], ...]] = [()] * (some.stop - some.start)
    for column in columns:
        ours = slice(*column.places.searchsorted([some.start, some.stop]))
        if ours.start < ours.stop:
            values = large.each_value(column.reader, column.name, column.references[ours])
            debt = ((column.name, values),)
            for place in (column.places[ours] - some.start).tolist():
                owed[place] += debt
    for place, debts in enumerate(owed, some.start):
        sample, samples[place] = samples[place], None
        for name, values in debts:
            sample[name] = next(values)
        yield sample
