"""Writing tensors that are made of segments: the inner loop of `Pack` and `Pad`.

A segment is a line of a table that starts with three numbers: its origin, its start there, and its
length. The origin is an array, a constant, or `COUNT`. Tokens, positions, masks and labels are all
the same segments with other origins. The compiled kernel writes each tensor in one pass. NumPy
gives the same tensors where it was not built, and with `SHARDFMT_KERNEL=numpy`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shardfmt.batch.gather import gather
from shardfmt.compiled import load
from shardfmt.format.arrays import Array, Ints, offsets_of, ranges

COUNT = None
"""The origin of 0, 1, 2 and so on, anew in each segment."""

Origin = Array | int | None
Shape = tuple[int, int]
Gathered = dict[tuple[int, ...], tuple[int, Array]]
"""For some origins: the batch at which NumPy last gathered cells from them, and those cells."""

# A few long samples, or a fixed length, can make batches hundreds of times the size of their data.
_CELLS_AT_ONCE = 2**21


compiled = load("shardfmt.batch._kernel")


def tensors(
    origins: tuple[Origin, ...],
    segments: Ints,
    shapes: Sequence[Shape],
    dtype: np.dtype[Any],
    first: int | None = None,
    gathered: Gathered | None = None,
) -> Iterator[Array]:
    """A new array of each shape, filled with the segments in turn, each when it is asked for.

    `dtype` must hold all the values. With `first`, each segment begins with that value instead.
    Calls with the same segments may share `gathered`, so that labels reuse the tokens' work.
    Raises IndexError if a segment lies outside its origin, or does not end where its array does.
    """
    if compiled is None or dtype.kind == "f":
        yield from _with_numpy(
            origins, segments, shapes, dtype, first, {} if gathered is None else gathered
        )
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
    gathered: Gathered,
) -> Iterator[Array]:
    """`tensors` without the compiled kernel.

    One array is too small to repay NumPy's calls, so many are laid out at once, in narrow types.
    """
    sizes = np.array(shapes, np.int64).reshape(-1, 2).prod(axis=1)
    edges, offsets = offsets_of(sizes), offsets_of(segments[:, 2])
    bounds = offsets.searchsorted(edges).clip(max=len(segments))
    if segments[: bounds[-1], 2].min(initial=0) < 0 or not np.array_equal(offsets[bounds], edges):
        raise IndexError("A segment lies outside its array.")
    firsts = np.unique(edges[1:] // _CELLS_AT_ONCE, return_index=True)[1]
    key = tuple(0 if isinstance(origin, int) else id(origin) for origin in origins)
    for start, stop in pairwise([*firsts.tolist(), len(shapes)]):
        some, cell_edges = segments[bounds[start] : bounds[stop]], edges[start : stop + 1]
        gathered_at, cells = gathered.get(key, (None, np.zeros(0)))
        if gathered_at == start:  # They may hold other constants.
            wrong = [isinstance(origin, int) for origin in origins]
        else:
            cells = _end_to_end(origins, some)
            gathered[key] = start, cells
            wrong = [isinstance(o, int) and holding(cells.dtype, o) != cells.dtype for o in origins]
        places, constants = _corrections(origins, some, wrong, first)
        cell_edges = cell_edges - edges[start]
        place_edges = places.searchsorted(cell_edges)
        places -= cell_edges[:-1].repeat(np.diff(place_edges))
        spans = zip(pairwise(cell_edges.tolist()), pairwise(place_edges.tolist()), strict=True)
        for ((low, high), (since, until)), shape in zip(spans, shapes[start:stop], strict=True):
            out = cells[low:high].astype(dtype)
            if since < until:
                out[places[since:until]] = constants[since:until]
            yield out.reshape(shape)


def _end_to_end(origins: tuple[Origin, ...], segments: Ints) -> Array:
    """The segments in a type that holds their arrays' values, but perhaps not their constants.

    Widening all cells for the sake of -100 would be slow, so that is put in afterwards.
    """
    numbers, starts, lengths = segments.T[:3].copy()
    if numbers.min(initial=0) < 0 or numbers.max(initial=0) >= len(origins):
        raise IndexError("A segment lies outside its array.")
    longest = int(lengths.max(initial=0))
    dtype = narrowest([each for each in origins if not isinstance(each, int)], longest)
    arrays = []
    for number, origin in enumerate(origins):
        here = numbers == number
        if not isinstance(origin, np.ndarray):
            starts[here] = 0
            values = np.arange(longest) if origin is COUNT else np.full(longest, origin)
            arrays.append(values.astype(dtype))
        elif origin.dtype == dtype:
            arrays.append(origin)
        else:  # Only what is needed of it is widened.
            arrays.append(joined(origin, starts[here], lengths[here]).astype(dtype))
            starts[here] = offsets_of(lengths[here])[:-1]
    return gather(arrays, numbers, starts, lengths)


def _corrections(
    origins: tuple[Origin, ...], segments: Ints, wrong: list[bool], first: int | None
) -> tuple[Ints, Ints]:
    """The places of `first`, and of the constants that the cells have `wrong`, and their values."""
    numbers, _, lengths = segments.T[:3]
    counts = np.where(np.array(wrong)[numbers], lengths, (lengths > 0) & (first is not None))
    some = np.flatnonzero(counts)
    constants = np.array([origin if isinstance(origin, int) else 0 for origin in origins])
    values = constants[numbers[some]].repeat(counts[some])
    if first is not None:
        values[offsets_of(counts[some])[:-1]] = first
    return ranges(offsets_of(lengths)[some], counts[some]), values
