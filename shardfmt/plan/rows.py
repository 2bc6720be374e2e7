"""The rows that a layout makes of one window's samples, given only their lengths."""

from dataclasses import dataclass, replace

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
from shardfmt.plan import packing
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.plan.packing import BestFit
from shardfmt.plan.randomness import Random


@dataclass(frozen=True)
class Pieces:
    """Samples cut to fit rows. End to end, the pieces are all the tokens in stored order."""

    sample: Ints
    length: Ints
    kept: Ints
    """The pieces that are not dropped."""


@dataclass(frozen=True)
class Arrangement:
    """Row `r` is made of the pieces `order[first[r] : first[r] + count[r]]`."""

    pieces: Pieces
    order: Ints
    first: Ints
    count: Ints


def arrange(
    layout: Layout, lengths: Ints, random: Random | None, fit: BestFit | None = None
) -> Arrangement:
    """`random` shuffles the rows and what they hold, but never changes their number.

    `fit` saves work: it is what `count_packed` gave for the same lengths.
    """
    pieces = cut(layout, lengths)
    if not isinstance(layout, Pack):
        order = pieces.kept if random is None else random.permutation(pieces.kept)
        if layout is not None and layout.group_by_length:
            order = _group_by_length(order, pieces.length[order], layout._group_size)
        return Arrangement(pieces, order, np.arange(len(order)), np.ones(len(order), np.int64))
    if layout.strategy == "best-fit":
        order, count = _best_fit(layout, pieces, random, fit or _fit(layout, lengths))
    elif layout.strategy == "in-order":
        order = pieces.kept
        count = packing.in_order(pieces.length[order], layout.seq_len, layout.max_samples)
    else:
        pieces, count = _concat(layout, pieces, random)
        order = pieces.kept
    first = offsets_of(count)[:-1]
    if random is not None:
        rows = random.permutation(len(count))
    else:
        rows = np.argsort(np.minimum.reduceat(order, first), kind="stable")
    return Arrangement(pieces, order, first[rows], count[rows])


def count_packed(layout: Pack, lengths: Array) -> tuple[int, BestFit | None]:
    """The number of rows that `arrange` makes, and the best fit if that took one."""
    if layout.strategy == "best-fit":
        fit = _fit(layout, lengths)
        return fit.rows, fit
    pieces = cut(layout, lengths.astype(np.int64))
    arguments = pieces.length[pieces.kept], layout.seq_len, layout.max_samples
    if layout.strategy == "in-order":
        return len(packing.in_order(*arguments)), None
    return len(packing.concat(*arguments)) - 1, None


def cut(layout: Layout, lengths: Ints) -> Pieces:
    """Apply the overlong policy. `Pack` also leaves out samples that have no tokens."""
    sample = np.arange(len(lengths))
    keep = lengths > 0 if isinstance(layout, Pack) else np.ones(len(lengths), bool)
    limit = limit_of(layout)
    if layout is not None and limit and lengths.max(initial=0) > limit:
        if layout.overlong == "drop":
            keep &= lengths <= limit
        else:
            splits = layout.overlong == "split"
            counts = np.maximum(1, -(-lengths // limit)) if splits else 1 + (lengths > limit)
            sample = np.repeat(sample, counts)
            ends = np.cumsum(counts) - 1
            rests = lengths - (counts - 1) * limit
            lengths = np.full(len(sample), limit)
            lengths[ends] = rests
            keep = keep[sample]
            if not splits:
                keep[ends[counts > 1]] = False
    return Pieces(sample, lengths, np.flatnonzero(keep))


def limit_of(layout: Layout) -> int | None:
    """The length beyond which a sample needs the overlong policy. `concat` splits by itself."""
    if isinstance(layout, Pack) and (layout.strategy, layout.overlong) == ("concat", "split"):
        return None
    return None if layout is None else layout._limit


def _fit(layout: Pack, lengths: Array) -> BestFit:
    """Only the overlong samples are cut, as the others count as they are."""
    fits = lengths <= layout.seq_len
    pieces = cut(layout, lengths[~fits].astype(np.int64))
    histogram = np.bincount(
        np.concatenate([lengths[fits], pieces.length[pieces.kept]], dtype=np.int64)
    )
    histogram[:1] = 0
    return packing.best_fit(histogram, layout.seq_len, layout.max_samples)


def _best_fit(
    layout: Pack, pieces: Pieces, random: Random | None, fit: BestFit
) -> tuple[Ints, Ints]:
    # The packing depends on the lengths alone; the shuffle decides among pieces of equal length.
    kept = pieces.kept if random is None else random.permutation(pieces.kept)
    slots, count = fit.slots()
    order = np.empty_like(kept)
    order[slots] = kept[_stable_order(layout.seq_len - pieces.length[kept])]
    return order, count


def _concat(layout: Pack, pieces: Pieces, random: Random | None) -> tuple[Pieces, Ints]:
    """Cut the pieces again where rows end. The kept ones come in the order of the rows."""
    # Under a cap, the order of the samples would change the number of rows.
    kept = pieces.kept if random is None or layout.max_samples else random.permutation(pieces.kept)
    offsets = offsets_of(pieces.length[kept])
    edges = packing.concat(pieces.length[kept], layout.seq_len, layout.max_samples)
    holders = offsets.searchsorted(edges, side="right") - 1
    is_cut = offsets[holders] != edges
    cuts = np.insert(offsets, holders[is_cut] + 1, edges[is_cut])
    parts = np.ones(len(pieces.length), np.int64)
    np.add.at(parts, kept[holders[is_cut]], 1)
    order = ranges(offsets_of(parts)[kept], parts[kept])
    length = np.repeat(pieces.length, parts)
    length[order] = np.diff(cuts)
    recut = replace(pieces, sample=np.repeat(pieces.sample, parts), length=length, kept=order)
    return recut, np.diff(holders + is_cut.cumsum())


def _group_by_length(order: Ints, lengths: Ints, size: int) -> Ints:
    """Sort each group, up and down in turn, so that a batch that spans two is still even.

    Batch sizes play no part, so that a state can be resumed with another one.
    """
    size = min(size, max(64, len(order) // 8))  # A small window must not end up wholly sorted.
    group = np.arange(len(order)) // size
    return order[np.lexsort((np.where(group % 2, lengths, -lengths), group))]


def _stable_order(values: Array) -> Ints:
    # NumPy sorts 16-bit numbers in linear time.
    return np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")
