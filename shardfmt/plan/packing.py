"""Three ways to put pieces of given lengths, none of them zero, in rows of a given width.

`offsets` say where each piece starts when they are put end to end, and where the last one ends.
`most` is the most pieces in a row.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from shardfmt.compiled import load
from shardfmt.format.arrays import Ints, offsets_of, ranges

compiled = load("shardfmt.plan._best_fit")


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


def best_fit(histogram: Ints, width: int, most: int | None) -> BestFit:
    """Best-fit decreasing, in time that grows with the distinct lengths and not with the pieces.

    `histogram` counts the pieces of each length. Rows that have taken the same lengths
    so far stay together as a range, and move as one.
    """
    most = most or width
    distinct = np.flatnonzero(histogram)[::-1]
    counts = histogram[distinct]
    shortest = int(distinct[-1]) if len(distinct) else 0
    if compiled is None:
        return _best_fit_in_python(distinct, counts, width, most, shortest)
    pairs = np.stack([distinct, counts], 1, dtype=np.int64).tobytes()
    rows, moves = compiled.moves(pairs, width, most, shortest)
    return BestFit(rows, np.frombuffer(moves, np.int64).reshape(-1, 4))


def _best_fit_in_python(
    distinct: Ints, counts: Ints, width: int, most: int, shortest: int
) -> BestFit:
    # No two pieces of over half a row fit together, so each starts a row.
    large = int(np.count_nonzero(distinct * 2 > width))
    firsts, spare = offsets_of(counts[:large]), width - distinct[:large]
    opening = np.stack([firsts[:-1], counts[:large], np.ones_like(spare), np.zeros_like(spare)], 1)
    rows = int(firsts[-1])
    waiting = {  # room -> (first row, rows, pieces held)
        room: [(row, count, 1)]
        for room, row, count in zip(spare.tolist(), firsts.tolist(), counts.tolist(), strict=False)
        if room >= shortest and most > 1
    }
    rooms = list(waiting)  # Sorted.

    moves: list[int] = []
    for length, left in zip(distinct[large:].tolist(), counts[large:].tolist(), strict=True):
        while left:
            tightest = bisect_left(rooms, length)
            if tightest == len(rooms):
                room, row, held = width, rows, 0
                each = min(width // length, most, left)
                count = left // each
                rows += count
            else:
                room = rooms[tightest]
                ranges_here = waiting[room]
                row, count, held = ranges_here.pop()
                each = 1 if room < 2 * length else min(room // length, most - held, left)
                if count * each > left:
                    used = left // each
                    ranges_here.append((row + used, count - used, held))
                    count = used
                elif not ranges_here:
                    del waiting[room], rooms[tightest]
            moves += row, count, each, held
            left -= count * each
            room -= each * length
            if room >= shortest and held + each < most:
                if room not in waiting:
                    waiting[room] = []
                    insort(rooms, room)
                waiting[room].append((row, count, held + each))
    return BestFit(rows, np.concatenate([opening, np.array(moves, np.int64).reshape(-1, 4)]))


def in_order(offsets: Ints, width: int, most: int | None) -> Ints:
    """The number of pieces in each row, when a row takes the next pieces while they fit."""
    pieces = len(offsets) - 1
    following = np.searchsorted(offsets, offsets[:-1] + width, side="right") - 1
    if most:
        following = np.minimum(following, np.arange(pieces) + most)
    firsts = [0]
    while firsts[-1] < pieces:
        firsts.append(following.item(firsts[-1]))
    counts: Ints = np.diff(np.array(firsts))
    return counts


def concat(offsets: Ints, width: int, most: int | None) -> Ints:
    """Where rows start when the pieces are joined and cut, and then where the last one ends."""
    pieces, total = len(offsets) - 1, int(offsets[-1])
    if not most:
        return np.append(np.arange(0, total, width), total)
    edges = [0]
    while edges[-1] < total:
        first = int(offsets.searchsorted(edges[-1], side="right")) - 1
        edges.append(min(edges[-1] + width, offsets.item(min(first + most, pieces))))
    return np.array(edges, np.int64)
