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
from shardfmt.format.arrays import Array, Ints, offsets_of, ranges

COUNT = None
"""The origin of 0, 1, 2 and so on, anew in each segment."""

Origin = Array | int | None
Shape = tuple[int, int]

# A few long samples, or a fixed length, can make batches hundreds of times the size of their data.
_CELLS_AT_ONCE = 2**21


def _load() -> ModuleType | None:
    if os.environ.get("SHARDFMT_KERNEL", "").lower() == "numpy":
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
        return gather([values], np.zeros_like(starts), starts, lengths)
    if lengths.min(initial=0) < 0:  # The kernel would stop short of it, with a full array.
        raise IndexError("A segment lies outside its array.")
    segments = np.zeros((len(starts), 3), np.int64)
    segments[:, 1], segments[:, 2] = starts, lengths
    bits = values.view(f"u{values.itemsize}")  # The kernel knows only integers.
    out = np.empty(lengths.sum(), bits.dtype)
    compiled.write_segments(out, (bits,), segments, 0, None)
    return out.view(values.dtype)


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
        some, cell_edges = segments[bounds[start] : bounds[stop]], edges[start : stop + 1]
        cells, places, constants = _end_to_end(origins, some, first)
        cell_edges = cell_edges - edges[start]
        place_edges = places.searchsorted(cell_edges)
        places -= cell_edges[:-1].repeat(np.diff(place_edges))
        spans = zip(pairwise(cell_edges.tolist()), pairwise(place_edges.tolist()), strict=True)
        for ((low, high), (since, until)), shape in zip(spans, shapes[start:stop], strict=True):
            out = cells[low:high].astype(dtype)
            if since < until:
                out[places[since:until]] = constants[since:until]
            yield out.reshape(shape)


def _end_to_end(
    origins: tuple[Origin, ...], segments: Ints, first: int | None
) -> tuple[Array, Ints, Ints]:
    """The segments end to end in a narrow type, and the places and values of some corrections.

    The type holds the arrays' values, but perhaps not `first` or a constant such as -100. Widening
    all cells for their sake would be slow, so the caller puts those in once it has widened a batch.
    """
    numbers, starts, lengths = segments.T.copy()
    if numbers.min(initial=0) < 0 or numbers.max(initial=0) >= len(origins):
        raise IndexError("A segment lies outside its array.")
    longest = int(lengths.max(initial=0))
    dtype = narrowest([each for each in origins if not isinstance(each, int)], longest)
    arrays = []
    is_too_wide, constants = np.zeros(len(origins), bool), np.zeros(len(origins), np.int64)
    for number, origin in enumerate(origins):
        here = numbers == number
        if not isinstance(origin, np.ndarray):
            starts[here] = 0
            values = np.arange(longest) if origin is COUNT else np.full(longest, origin)
            arrays.append(values.astype(dtype))
            if origin is not COUNT and holding(dtype, origin) != dtype:
                is_too_wide[number], constants[number] = True, origin
        elif origin.dtype == dtype:
            arrays.append(origin)
        else:  # Only what is needed of it is widened.
            arrays.append(gather([origin], 0 * starts[here], starts[here], lengths[here]))
            arrays[-1], starts[here] = arrays[-1].astype(dtype), offsets_of(lengths[here])[:-1]
    cells = gather(arrays, numbers, starts, lengths)

    counts = np.where(is_too_wide[numbers], lengths, (lengths > 0) & (first is not None))
    places, values = ranges(offsets_of(lengths)[:-1], counts), constants[numbers].repeat(counts)
    if first is not None:
        values[offsets_of(counts)[:-1][counts > 0]] = first
    return cells, places, values
