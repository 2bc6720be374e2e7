"""The tensors that have a value for each token: what fills each key's pieces, and its padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardfmt.batch.columns import TokenColumns
from shardfmt.batch.grid import Grid
from shardfmt.batch.kernel import COUNT, Origin
from shardfmt.batch.rows import HELD, spans
from shardfmt.format.arrays import Array, Flags, Ints, offsets_of
from shardfmt.format.label_columns import IGNORE, LABELS, PADDING, POSITIONS, TARGETS
from shardfmt.format.to_python import records

TRAINED = "__trained__"
"""Among what is held: the tokens that may have a label, unless all may."""

Batch = dict[str, Any]
Columns = dict[str, Iterator[Any]]
"""For each key, its value in each batch."""


def per_token_key(
    grid: Grid,
    key: str,
    sources: Sequence[TokenColumns],
    shares_rows: bool,
    dtype: np.dtype[Any] | None,
) -> Iterator[Array]:
    """One key of each batch, from the `per_token` arrays that the grid's rows point into."""

    def tensors(
        of_pieces: Callable[[dict[str, Array]], Origin],
        padding: Origin | list[int],
        first: int | None = None,
        room_for: Sequence[int] = (),
    ) -> Iterator[Array]:
        origins = [of_pieces(held.per_token) for held in grid.held]
        return grid.tensors(origins, padding, dtype, first, room_for)

    if key == "input_ids":
        own = [sources[held.source] for held in grid.held]
        pad_ids, filler_ids = [each.pad_id for each in own], [each.filler_id for each in own]
        return tensors(lambda held: held[key], pad_ids, room_for=filler_ids)
    if key == PADDING:
        return tensors(lambda held: held.get(key, 1), 0)
    if key == POSITIONS:
        return tensors(lambda held: held.get(key, COUNT), COUNT if shares_rows else 0)
    if key == LABELS:
        first = IGNORE if shares_rows else None
        labels = tensors(lambda held: held.get(key, held["input_ids"]), IGNORE, first)
        if all(TRAINED not in held.per_token for held in grid.held):
            return labels
        trained = [held.per_token.get(TRAINED, 1) for held in grid.held]
        return map(_only_where, labels, grid.tensors(trained, 1, np.dtype(bool)))
    return tensors(
        lambda held: held[key], IGNORE if dtype is None and is_named_as_labels(key) else 0
    )


def is_named_as_labels(key: str) -> bool:
    return key in TARGETS or key.endswith("_labels")


def batches_of(columns: Columns) -> Iterator[Batch]:
    return records(columns, 0)


def with_filler_tokens(
    batches: Iterator[Batch], grid: Grid, sources: Sequence[TokenColumns]
) -> Iterator[Batch]:
    """Give each filler row one token, since with nothing to attend to its gradients are NaN."""
    if not grid.filler.any():
        return batches
    of_held = np.array([sources[held.source].filler_id for held in grid.held])
    ids = of_held[grid.pieces[offsets_of(grid.counts)[:-1], HELD]]
    parts = zip(batches, spans(grid.sizes), strict=True)
    return (_with_first_tokens(batch, grid.filler[span], ids[span]) for batch, span in parts)


def _with_first_tokens(batch: Batch, filler: Flags, ids: Ints) -> Batch:
    if "input_ids" in batch:
        batch["input_ids"][filler, 0] = ids[filler]
    if PADDING in batch:
        batch[PADDING][filler, 0] = 1
    return batch


def _only_where(labels: Array, trained: Flags) -> Array:
    np.putmask(labels, ~trained, IGNORE)
    return labels
