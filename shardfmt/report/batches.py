"""A picture of some of a run's batches. They are built as the loader builds them, then measured."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardfmt.batch.blocks import BlockFetcher
from shardfmt.batch.budget import unfolded
from shardfmt.batch.columns import pairs
from shardfmt.batch.pipeline import Pipeline
from shardfmt.batch.rows import HELD, LENGTH, SAMPLE, Rows
from shardfmt.batch.token_names import token_column_names
from shardfmt.format.arrays import Array, Flags, offsets_of
from shardfmt.format.label_columns import IGNORE, LABELS, PADDING
from shardfmt.format.token_columns import INPUT_IDS
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.wording import counted

MOST_RANKS = 8
_FIRST_STEPS = 2
_FEWEST_ROWS, _MOST_ROWS = 2, 8
_SAMPLES_READ = 1000
"""Each may cost a request, so fewer rows are shown where a row holds many samples."""
_MOST_MARKS = 128
"""A row is a few hundred pixels wide, so more pieces or stretches of labels could not be seen."""


@dataclass(frozen=True)
class Piece:
    start: int
    length: int
    title: str


@dataclass(frozen=True)
class Row:
    """Whatever no piece covers is padding."""

    number: int
    source: int
    is_filler: bool
    pieces: list[Piece]
    labelled: list[tuple[int, int]]
    """The start and the length of each stretch of tokens that have a label."""


@dataclass(frozen=True)
class Tensor:
    """The shown rows of one key of tokens. Without a layout, it is nameless and one place wide."""

    key: str
    shape: tuple[int, ...]
    width: int
    rows: list[Row]


@dataclass(frozen=True)
class Step:
    number: int
    is_last: bool
    batches: list[list[Tensor]]
    """One for each rank that is shown."""


def steps_of(pipeline: Pipeline, share: Share) -> list[Step]:
    """The first steps and the last. The one before that is shown too if it has filler."""
    steps, fetcher = share.deal.steps, pipeline.random_access()
    shares = [replace(share, rank=rank) for rank in range(min(MOST_RANKS, share.deal.ranks))]
    numbers = sorted({*range(min(_FIRST_STEPS, steps)), steps - 1} - {-1})
    if steps - 2 >= _FIRST_STEPS and any(s.rows(np.array([steps - 2]))[1].any() for s in shares):
        numbers.insert(-1, steps - 2)
    most = _rows_to_show(pipeline, len(numbers) * len(shares))
    return [
        Step(n, n == steps - 1, [_batch(pipeline, fetcher, each, n, most) for each in shares])
        for n in numbers
    ]


def _rows_to_show(pipeline: Pipeline, batches: int) -> int:
    """Of each of so many batches."""
    if not isinstance(pipeline.layout, Pack):
        return _MOST_ROWS
    in_a_row = max(plan.samples / max(1, plan.rows) for plan in pipeline.blend.plans)
    return int(np.clip(_SAMPLES_READ / max(1, batches * in_a_row), _FEWEST_ROWS, _MOST_ROWS))


def _batch(
    pipeline: Pipeline, fetcher: BlockFetcher, share: Share, step: int, most_rows: int
) -> list[Tensor]:
    positions, filler = share.rows(np.array([step]))
    if pipeline.budget or isinstance(pipeline.layout, Pad):  # All the rows decide the shape.
        rows = fetcher.take(share.start, positions)
        if pipeline.budget:
            rows, _, filler = unfolded(rows, [1], filler)
        count = len(filler)
        numbers = places = _shown(count, most_rows)
    else:
        count, numbers = len(filler), _shown(len(filler), most_rows)
        rows, filler = fetcher.take(share.start, positions[numbers]), filler[numbers]
        places = list(range(len(numbers)))

    def tensor(key: str, is_token: Flags, labels: Array | None) -> Tensor:
        has_label = np.zeros_like(is_token) if labels is None else labels != IGNORE
        shown = []
        for number, place in zip(numbers, places, strict=True):
            source, pieces = _pieces(pipeline, rows.take(np.array([place])), is_token[place])
            labelled = _stretches(has_label[place].ravel())
            is_filler = bool(filler[place])
            shown.append(Row(number, source, is_filler, [] if is_filler else pieces, labelled))
        return Tensor(key, (count, *is_token.shape[1:]), is_token[0].size, shown)

    if pipeline.layout is None:
        return [tensor("", np.ones(len(rows), bool), None)]
    batch = next(pipeline.assemble(rows, [len(rows)], filler, True))
    return [tensor(*each) for each in _keys_of_tokens(pipeline, batch)]


def _shown(rows: int, most: int) -> list[int]:
    """The first rows of a batch, and one or two from its end, where filler is."""
    last = max(1, most // 4)
    return [n for n in range(rows) if n < most - last or n >= rows - last]


def _keys_of_tokens(
    pipeline: Pipeline, batch: dict[str, Any]
) -> Iterator[tuple[str, Flags, Array | None]]:
    """Each key that holds tokens, with which of its places are not masked, and its labels."""
    keys = [key for key in batch if key.endswith(INPUT_IDS)]
    has_target = _has_target(pipeline, batch, len(keys))
    for key in keys:
        prefix = key.removesuffix(INPUT_IDS)
        mask = batch.get(prefix + PADDING, np.ones_like(batch[key]))
        labels = None if has_target else batch.get(prefix + LABELS)
        pairs_up = (
            getattr(labels, "shape", None) == batch[key].shape
        )  # A class for each row does not.
        yield key, mask != 0, labels if pairs_up else None
    if has_target:
        yield LABELS, batch[LABELS] != IGNORE, batch[LABELS]


def _has_target(pipeline: Pipeline, batch: dict[str, Any], inputs: int) -> bool:
    """Whether `labels` are a text of their own, as for an encoder-decoder model."""
    reader, layout = pipeline.readers[0], pipeline.layout
    if not isinstance(layout, Pad) or getattr(batch.get(LABELS), "ndim", 0) < 2:
        return False
    columns = token_column_names(reader, layout)
    is_stored = LABELS in reader.manifest.lists and LABELS not in layout.ignore
    return len(columns) > inputs or (is_stored and not pairs(reader, LABELS, columns[0]))


def _pieces(pipeline: Pipeline, row: Rows, is_token: Flags) -> tuple[int, list[Piece]]:
    """One row's source and pieces. Only the plan knows where packed samples end."""
    planned = row.in_order()
    held = row.held[planned[0, HELD]]
    indices = held.indices[planned[:, SAMPLE]].tolist()
    where = f" of {pipeline.names[held.source]}" if pipeline.is_mix else ""
    name = f"Sample {indices[0]:,}{where}"
    if pipeline.layout is None:
        return held.source, [Piece(0, 1, name)]
    if isinstance(pipeline.layout, Pad):
        width, lines = is_token.shape[-1], np.atleast_2d(is_token)  # A line for each document.
        return held.source, [
            Piece(line * width + start, length, f"{name}: {counted(length, 'token')}")
            for line, flags in enumerate(lines[:_MOST_MARKS])
            for start, length in _stretches(flags)
        ]
    assert isinstance(pipeline.layout, Pack)
    edges, together = offsets_of(planned[:, LENGTH]).tolist(), -(-len(planned) // _MOST_MARKS)
    pieces = []
    for first, stop in pairwise([*range(0, len(planned), together), len(planned)]):
        name = f"Sample {indices[first]:,}" if stop - first == 1 else f"{stop - first:,} samples"
        length = edges[stop] - edges[first]
        pieces.append(Piece(edges[first], length, f"{name}{where}: {counted(length, 'token')}"))
    return held.source, pieces


def _stretches(flags: Flags) -> list[tuple[int, int]]:
    """The start and length of each run of true flags. If those are too many, a coarser likeness."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    if len(edges) > 2 * _MOST_MARKS:
        cuts = np.linspace(0, len(flags), 2 * _MOST_MARKS + 1).astype(np.int64)
        # A cell is marked each time that the flags so far add up to another one.
        cells = np.rint(offsets_of(flags)[cuts] * (2 * _MOST_MARKS / len(flags)))
        edges = cuts[np.flatnonzero(np.diff(np.diff(cells) > 0, prepend=False, append=False))]
    return [(start, stop - start) for start, stop in edges.reshape(-1, 2).tolist()]
