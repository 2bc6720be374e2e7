"""Three ways to put pieces of given lengths, none of them zero, in rows of a given width."""

import bisect
from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of, ranges


@dataclass(frozen=True)
class BestFit:
    """Where best-fit decreasing puts pieces, longest first, as a list of moves.

    A move gives `each` pieces to each of `count` rows from `row` on, which held `held` before.
    """

    rows: int
    moves: Ints

    def slots(self) -> tuple[Ints, Ints]:
        """Each piece's place when the rows are put end to end, and each row's number of pieces."""
        row, count, each, held = self.moves.T
        rows = ranges(row, count)
        each, held = np.repeat(each, count), np.repeat(held, count)
        sizes = np.bincount(rows, each, self.rows).astype(np.int64)
        return ranges(offsets_of(sizes)[rows] + held, each), sizes


def best_fit(lengths: Array, width: int, most: int | None) -> BestFit:
    """Best-fit decreasing, in time that grows with the distinct lengths and not with the pieces.

    Rows that have taken the same lengths so far stay together as a range, and move as one.
    """
    most = most or width
    histogram = np.bincount(lengths)
    distinct = np.flatnonzero(histogram)[::-1]
    rooms: list[int] = []  # The keys of `waiting`, sorted.
    waiting: dict[int, list[tuple[int, int, int]]] = {}  # room -> (first row, rows, pieces held)
    moves, rows = [], 0
    shortest = int(distinct[-1]) if len(distinct) else 0
    for length, left in zip(distinct.tolist(), histogram[distinct].tolist(), strict=True):
        while left:
            tightest = bisect.bisect_left(rooms, length)
            is_new = tightest == len(rooms)
            room = width if is_new else rooms[tightest]
            row, available, held = (rows, left, 0) if is_new else waiting[room].pop()
            each = min(room // length, most - held, left)
            count = min(available, left // each)
            if is_new:
                rows += count
            elif count < available:
                waiting[room].append((row + count, available - count, held))
            elif not waiting[room]:
                del waiting[room], rooms[tightest]
            moves.append((row, count, each, held))
            left -= count * each
            room -= each * length
            if room >= shortest and held + each < most:
                if room not in waiting:
                    waiting[room] = []
                    bisect.insort(rooms, room)
                waiting[room].append((row, count, held + each))
    return BestFit(rows, np.array(moves, np.int64).reshape(-1, 4))


def in_order(lengths: Array, width: int, most: int | None) -> Ints:
    """The number of pieces in each row, when a row takes the next pieces while they fit."""
    offsets = offsets_of(lengths)
    following = np.searchsorted(offsets, offsets[:-1] + width, side="right") - 1
    if most:
        following = np.minimum(following, np.arange(len(lengths)) + most)
    firsts = [0]
    while firsts[-1] < len(lengths):
        firsts.append(following.item(firsts[-1]))
    counts: Ints = np.diff(np.array(firsts))
    return counts


def concat(lengths: Array, width: int, most: int | None) -> Ints:
    """Where rows start when the pieces are joined and cut, and then where the last one ends."""
    offsets = offsets_of(lengths)
    total = int(offsets[-1])
    if not most:
        return np.append(np.arange(0, total, width), total)
    edges = [0]
    while edges[-1] < total:
        first = int(offsets.searchsorted(edges[-1], side="right")) - 1
        edges.append(min(edges[-1] + width, offsets.item(min(first + most, len(lengths)))))
    return np.array(edges, np.int64)
