"""Turning the pipeline's batches into tensors, and rows into batches."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from shardfmt.format.arrays import Array

_NUMBERS = (bool, float, np.number, np.bool_)


class NarrowBatch:
    """A batch of a layout, still in narrow types.

    From a worker it travels as these few bytes and arrives as a dict of tensors, which is several
    times faster than handing over each tensor in shared memory.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _widened, (self._values,)


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Turn the arrays in a layout's batch into tensors over the same memory, and return it."""
    for key, held in batch.items():
        if type(held) is ndarray:
            batch[key] = from_numpy(held)
    return batch


def _widened(batch: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _wide_tensor(held) if type(held) is ndarray else held for key, held in batch.items()
    }


def to_rows(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a layout's batch. Each tensor has its own memory."""
    columns = (_row_tensors(held) if type(held) is ndarray else held for held in batch.values())
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def collate_samples(samples: list[dict[str, Any]], ragged: frozenset[str]) -> dict[str, Any]:
    """`collate` for stored samples, which all have the same keys. `ragged` keys stay lists."""
    columns = {key: list(map(itemgetter(key), samples)) for key in samples[0]}
    return {key: held if key in ragged else _stack(held) for key, held in columns.items()}


def collate(rows: Sequence[Any]) -> Any:
    """Numbers and arrays of one shape become tensors. The rest stay lists."""
    if all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        keys = dict.fromkeys(chain.from_iterable(rows))
        return {key: _stack([row.get(key) for row in rows]) for key in keys}
    if all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return tuple(_stack(list(column)) for column in zip(*rows, strict=True))
    return _stack(list(rows))


def _stack(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {int}:
        try:
            return from_numpy(np.array(values, np.int64))
        except OverflowError:
            return values
    if all(issubclass(kind, torch.Tensor) for kind in kinds):
        return torch.stack(values) if _are_alike(values) else values
    if kinds == {ndarray}:
        stackable = _are_alike(values) and values[0].dtype.kind in "biufc"
    else:
        stackable = len(kinds) == 1 and issubclass(kinds.pop(), _NUMBERS)
    if not stackable or isinstance(values[0], np.timedelta64):
        return values
    stacked = np.array(values)
    # torch can do almost nothing with unsigned numbers wider than a byte.
    is_awkward = stacked.dtype in (np.uint16, np.uint32)
    return from_numpy(stacked.astype(np.int64) if is_awkward else stacked)


def _are_alike(arrays: list[Any]) -> bool:
    return len({(array.shape, array.dtype) for array in arrays}) == 1


def _wide_tensor(values: Array) -> torch.Tensor:
    return from_numpy(values.astype(_full_type(values), copy=False))


def _row_tensors(values: Array) -> list[torch.Tensor]:
    dtype = _full_type(values)
    return [from_numpy(np.array(row, dtype)) for row in values]


def _full_type(values: Array) -> Any:
    return np.int64 if values.dtype.kind in "iu" else values.dtype
