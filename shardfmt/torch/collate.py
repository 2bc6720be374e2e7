"""Turning the pipeline's batches into tensors, and rows into batches."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardfmt.format.arrays import Array


class NarrowBatch:
    """A batch of a layout, still in narrow types.

    From a worker it travels as these few bytes and arrives as a dict of tensors, which is several
    times faster than handing over each tensor in shared memory.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return to_tensors, (self._values,)


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _tensor(held) if isinstance(held, np.ndarray) else held for key, held in batch.items()
    }


def to_rows(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a layout's batch. Each tensor has its own memory."""
    columns = (
        [_tensor(held[row, ...], copy=True) for row in range(len(held))]
        if isinstance(held, np.ndarray)
        else held
        for held in batch.values()
    )
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def collate(rows: Sequence[Any], ragged: frozenset[str] = frozenset()) -> Any:
    """Numbers and arrays of one shape become tensors. The rest stay lists, as `ragged` keys do."""
    if all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        keys = dict.fromkeys(chain.from_iterable(rows))
        columns = {key: [row.get(key) for row in rows] for key in keys}
        return {key: held if key in ragged else _stack(held) for key, held in columns.items()}
    if all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return tuple(_stack(list(column)) for column in zip(*rows, strict=True))
    return _stack(list(rows))


def _stack(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if all(issubclass(kind, torch.Tensor) for kind in kinds):
        return torch.stack(values) if _are_alike(values) else values
    if kinds == {np.ndarray}:
        stackable = _are_alike(values) and values[0].dtype.kind in "biufc"
    elif kinds == {int}:
        stackable = min(values) >= -(2**63) and max(values) < 2**63
    else:
        stackable = len(kinds) == 1 and issubclass(kinds.pop(), bool | float | np.number | np.bool_)
    if not stackable or isinstance(values[0], np.timedelta64):
        return values
    stacked = np.array(values)
    # torch can do almost nothing with unsigned numbers wider than a byte.
    is_awkward = stacked.dtype in (np.uint16, np.uint32)
    return torch.from_numpy(stacked.astype(np.int64) if is_awkward else stacked)


def _are_alike(arrays: list[Any]) -> bool:
    return len({(array.shape, array.dtype) for array in arrays}) == 1


def _tensor(values: Array, copy: bool = False) -> torch.Tensor:
    if values.dtype.kind in "iu":
        return torch.from_numpy(values.astype(np.int64, copy=copy or not values.flags.writeable))
    return torch.from_numpy(values.copy())
