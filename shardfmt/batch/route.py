"""Looking ahead along a share, to learn which rows of which windows to load, and in what order."""

import threading
from collections import deque
from collections.abc import Iterator, Sized
from dataclasses import dataclass

import numpy as np

from shardfmt.batch.rows import spans
from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.cluster import Share
from shardfmt.plan.epoch import Epoch
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.passes import Slot

HELD_BYTES = 512 * 2**20
"""The most that a process holds of its open windows together, or four windows if that is more."""

# Rows are taken in groups: large enough to hide Python's costs, small enough for the CPU's cache.
_GROUP_BYTES = 2**22
_GROUPS_A_STRIDE = 8
_BYTES_TO_FIND_A_ROW = 64
# Loading a tiny window again costs less than planning thousands of passes to find its last rows.
_SEARCHED_FOR_A_ROW = 64


@dataclass(frozen=True)
class Route:
    """The rows that one process is to build."""

    epoch: Epoch
    share: Share
    row_size: float
    """The mean bytes of a row."""
    window_size: int


@dataclass(frozen=True)
class Group:
    """The rows of some consecutive batches."""

    sizes: list[int]
    filler: Flags
    slots: Ints
    """The slot of each row."""


@dataclass(frozen=True)
class _Stride:
    """The rows of several groups, which are found together."""

    rows: int
    unclaimed: dict[int, Ints]
    """For each slot, its rows here, until a load has them."""


@dataclass(frozen=True)
class Load:
    """Rows of one window, in the order in which they will be used."""

    number: int
    source: int
    slot: Slot
    rows: Ints


class Lookahead:
    """Looks ahead along a route, for its groups of batches and the window loads that they need.

    A load takes its window's rows as far ahead as `HELD_BYTES` of all rows reach. With few windows
    open, that is all of them. In a large mix each source gets memory by its share, and a window is
    loaded again when its part has been used. One thread may take the groups, and another the loads.
    """

    def __init__(self, route: Route, most_rows: int) -> None:
        self._route = route
        group_rows = min(most_rows, int(_GROUP_BYTES / max(1, route.row_size)))
        self._group_steps = max(1, group_rows // route.share.deal.batch_size)
        row_size = route.row_size + _BYTES_TO_FIND_A_ROW
        groups = max(1, int(route.window_size / row_size) // max(1, group_rows))
        self._steps = route.share.steps(min(groups, _GROUPS_A_STRIDE) * group_rows)
        self._least = 2 * route.window_size / row_size
        self._most = max(HELD_BYTES, 4 * route.window_size) / row_size
        self._unused, self._unclaimed = deque[Group](), deque[_Stride]()
        self._lock = threading.Lock()

    def groups(self) -> Iterator[Group]:
        while self._reach(self._unused, 1):
            yield self._unused.popleft()

    def loads(self) -> Iterator[Load]:
        while self._reach(self._unclaimed, 1):
            if self._unclaimed[0].unclaimed:
                yield self._claim(next(iter(self._unclaimed[0].unclaimed)))
            else:
                self._unclaimed.popleft()

    def _claim(self, number: int) -> Load:
        with self._lock:
            source, slot = self._route.epoch.slot(number)
        parts, place, claimed, seen, last_seen = [], 0, 0, 0, 0
        lowest = slot.rows  # A rank or a resumed run may start within a window.
        least = min(self._least, _SEARCHED_FOR_A_ROW * slot.rows)
        while self._reach(self._unclaimed, place + 1):
            stride, place = self._unclaimed[place], place + 1
            seen += stride.rows
            if (rows := stride.unclaimed.pop(number, None)) is not None:
                parts.append(rows)
                claimed, last_seen, lowest = claimed + len(rows), seen, min(lowest, int(rows.min()))
            seems_over = lowest + claimed >= slot.rows or seen >= max(least, 2 * last_seen)
            if seems_over or seen >= self._most:
                break
        return Load(number, source, slot, np.concatenate(parts))

    def _reach(self, queue: Sized, count: int) -> bool:
        """Whether a queue has this many items, after going a stride further if need be."""
        if len(queue) >= count:
            return True
        with self._lock:
            return len(queue) >= count or self._extend()

    def _extend(self) -> bool:
        if (steps := next(self._steps, None)) is None:
            return False
        share = self._route.share
        positions, filler = share.rows(steps)
        slots, rows = self._route.epoch.locate(positions)
        by_slot = {slot: rows[here] for slot, here in groups_of(slots)}
        sizes, most = share.deal.sizes(steps).tolist(), self._group_steps
        groups = [sizes[first : first + most] for first in range(0, len(sizes), most)]
        for own, span in zip(groups, spans(map(sum, groups)), strict=True):
            self._unused.append(Group(own, filler[span], slots[span]))
        self._unclaimed.append(_Stride(len(slots), by_slot))
        return True
