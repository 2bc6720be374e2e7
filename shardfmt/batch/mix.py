"""Joining the shares that the datasets of a mix have in one batch."""

from typing import Any

import numpy as np

from shardfmt.batch.columns import IGNORE, TARGETS, holding
from shardfmt.batch.pipeline import Pipeline
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.format.types import INDEX

SOURCE = "__source__"


def interleave(pipeline: Pipeline, shares: dict[int, Any], sources: Ints, filler: Flags) -> Any:
    """`shares` has a batch for each dataset that `sources`, by row, names."""
    marks = np.where(filler, -1, sources)
    columns = pipeline.sources[0].columns
    if columns is None:
        absent = dict.fromkeys(key for source in pipeline.sources for key in source.keys)
        samples = _in_order(shares, sources)
        return [
            absent | sample | {SOURCE: mark}
            for sample, mark in zip(samples, marks.tolist(), strict=True)
        ]
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for share in shares.values() for key in share):
        parts = {
            source: share.get(key, [None] * np.sum(sources == source))
            for source, share in shares.items()
        }
        if all(isinstance(part, np.ndarray) for part in parts.values()):
            is_tokens = key == "input_ids" or key in columns.others
            fill = IGNORE if key in TARGETS else columns.pad_id if is_tokens else 0
            batch[key] = _joined(parts, sources, fill)
        else:
            batch[key] = _in_order(parts, sources)
    return batch | {SOURCE: marks} if INDEX in batch else batch


def _in_order(parts: dict[int, Any], sources: Ints) -> list[Any]:
    left = {source: iter(part) for source, part in parts.items()}
    return [next(left[source]) for source in sources.tolist()]


def _joined(parts: dict[int, Array], sources: Ints, fill: int) -> Array:
    """Under `Pad`, the shares may differ in width."""
    shapes, dtype = {part.shape[1:] for part in parts.values()}, np.result_type(*parts.values())
    if len(shapes) == 1:
        joined = np.empty((len(sources), *max(shapes)), dtype)
    else:
        fill = fill if dtype.kind in "iu" else 0
        joined = np.full((len(sources), *max(shapes)), fill, holding(dtype, fill))
    for source, part in parts.items():
        joined[(sources == source, *map(slice, part.shape[1:]))] = part
    return joined
