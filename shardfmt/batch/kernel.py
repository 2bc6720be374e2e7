"""Writing tensors that are made of segments: the inner loop of `Pack` and `Pad`.

A segment is three numbers: its origin, its start there, and its length. The origin is an array, a
constant, or `COUNT`. Tokens, positions, masks and labels are all the same segments with other
origins. The compiled kernel writes each tensor in one pass. NumPy gives the same tensors where it
was not built, and with `SHARDFMT_KERNEL=numpy`.
"""

import importlib
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from shardfmt.batch.gather import gather
from shardfmt.format.arrays import Array, Ints, offsets_of

COUNT = None
"""The origin of 0, 1, 2 and so on, anew in each segment."""

Origin = Array | int | None
Shape = tuple[int, int]

# A few long samples, or a fixed length, can make batches hundreds of times the size of their data.
_CELLS_AT_ONCE = 2**20


def _load() -> ModuleType | None:
    if os.environ.get("SHARDFMT_KERNEL") == "numpy":
        return None
    try:
        return importlib.import_module("shardfmt.batch._kernel")
    except ImportError:
        return None


compiled = _load()


def tensors(
    origins: tuple[Origin, ...],
    segments: Ints,
    shapes: Sequence[Shape],
    dtype: np.dtype[Any],
    first: int | None = None,
) -> Iterator[Array]:
    """A new array of each shape, filled with the segments in turn, each when it is asked for.

    `dtype` must hold all the values. With `first`, each segment begins with that value instead.
    Raises IndexError if a segment lies outside its origin, or does not end where its array does.
    """
    if compiled is None or dtype.kind == "f":
        yield from _with_numpy(origins, segments, shapes, dtype, first)
        return
    write, number = compiled.write_segments, 0
    for shape in shapes:
        out = np.empty(shape, dtype)
        number = write(out, origins, segments, number, first)
        yield out


def joined(values: Array, starts: Ints, lengths: Ints) -> Array:
    """`values[start : start + length]` for each pair, end to end, in new memory."""
    if compiled is None:
        return gather(values, starts, lengths)
    segments = np.zeros((len(starts), 3), np.int64)
    segments[:, 1], segments[:, 2] = starts, lengths
    bits = values.view(f"u{values.itemsize}")  # The kernel knows only integers.
    out = next(tensors((bits,), segments, [(1, int(lengths.sum()))], bits.dtype))
    return out[0].view(values.dtype)


def holding(dtype: np.dtype[Any], *numbers: int) -> np.dtype[Any]:
    """A type for values of `dtype` that holds these numbers too."""
    if dtype.kind == "f":
        return dtype
    wider = np.result_type(dtype, *(np.min_scalar_type(number) for number in numbers if number))
    return np.dtype(np.int64) if wider.kind == "f" else wider


def narrowest(origins: Sequence[Origin], longest: int, *numbers: int) -> np.dtype[Any]:
    """A small type for segments of these origins, of up to `longest` values, and for `numbers`."""
    types = [each.dtype for each in origins if isinstance(each, np.ndarray)]
    constants = [each for each in origins if isinstance(each, int)]
    if any(each is COUNT for each in origins):
        constants.append(longest)
    return holding(np.result_type(np.uint8, *types), *constants, *numbers)


def _with_numpy(
    origins: tuple[Origin, ...],
    segments: Ints,
    shapes: Sequence[Shape],
    dtype: np.dtype[Any],
    first: int | None,
) -> Iterator[Array]:
    """One array is too small to repay NumPy's calls, so many are laid out at once, still narrow."""
    sizes = np.array(shapes, np.int64).reshape(-1, 2).prod(axis=1)
    edges, offsets = offsets_of(sizes), offsets_of(segments[:, 2])
    bounds = offsets.searchsorted(edges).clip(max=len(segments))
    if segments[: bounds[-1], 2].min(initial=0) < 0 or not np.array_equal(offsets[bounds], edges):
        raise IndexError("A segment lies outside its array.")
    firsts = np.unique(edges[1:] // _CELLS_AT_ONCE, return_index=True)[1]
    for start, stop in pairwise([*firsts.tolist(), len(shapes)]):
        cells = _end_to_end(origins, segments[bounds[start] : bounds[stop]], first)
        places = pairwise((edges[start : stop + 1] - edges[start]).tolist())
        for (low, high), shape in zip(places, shapes[start:stop], strict=True):
            yield cells[low:high].reshape(shape).astype(dtype)


def _end_to_end(origins: tuple[Origin, ...], segments: Ints, first: int | None) -> Array:
    """The segments end to end. What they need of each origin is first put in one array."""
    numbers, starts, lengths = segments.T
    if numbers.min(initial=0) < 0 or numbers.max(initial=0) >= len(origins):
        raise IndexError("A segment lies outside its array.")
    dtype = narrowest(origins, int(lengths.max(initial=0)), first or 0)
    parts, places, end = [np.zeros(0, dtype)], np.empty_like(starts), 0
    for number in np.flatnonzero(np.bincount(numbers)).tolist():
        origin, here = origins[number], np.flatnonzero(numbers == number)
        places[here] = end
        if isinstance(origin, np.ndarray):
            parts.append(gather(origin, starts[here], lengths[here]))
            places[here] += offsets_of(lengths[here])[:-1]
        elif origin is COUNT:
            parts.append(np.arange(lengths[here].max()))
        else:
            parts.append(np.full(lengths[here].max(), origin))
        end += len(parts[-1])
    cells = gather(np.concatenate(parts, dtype=dtype, casting="unsafe"), places, lengths)
    if first is not None:
        cells[offsets_of(lengths)[:-1][lengths > 0]] = first
    return cells
