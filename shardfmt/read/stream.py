"""One process's batches of one epoch, with the next window decoded ahead on a thread."""

import functools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Ints
from shardfmt.format.manifest import manifest_file
from shardfmt.plan import schedule
from shardfmt.plan.cluster import Share
from shardfmt.read.assembly import Rows, Window
from shardfmt.read.feed import Feed
from shardfmt.storage.activity import Activity

# Batches are built in groups: large enough to hide Python's costs, small enough for the CPU cache.
_GROUP_BYTES = 2**20


@dataclass(frozen=True)
class _Held:
    rows: Rows
    positions: Ints
    """The place of each of `rows` in the epoch's list."""
    last_step: int


def stream_batches(
    feed: Feed, share: Share, activity: Activity, narrow: bool
) -> Generator[Any, None, None]:
    """Lists of samples, or dicts of arrays. With `narrow`, integers may be narrower than int64.

    `activity` counts the reads, and is cancelled at the end.
    """
    windows = _Windows(feed, share, activity)
    row_size = max(1, int(feed.plan.metadata.raw_sizes.sum()) // max(1, feed.plan.rows))
    try:
        for steps in share.steps(min(2048, _GROUP_BYTES // row_size)):
            turns, filler = share.deal.turns(share.rank, steps)
            rows = windows.take(share.lanes.positions(turns))
            windows.release(int(steps[-1]))
            yield from feed.assembler.batches(
                rows, share.deal.sizes(steps).tolist(), filler, narrow
            )
    finally:
        windows.close()


class _Windows:
    """The decoded windows that a worker has begun and not finished."""

    def __init__(self, feed: Feed, share: Share, activity: Activity) -> None:
        self._feed, self._share = feed, share
        self._epoch = feed.plan.epoch(share.epoch)
        self._open: dict[int, _Held] = {}
        self._coming: deque[tuple[int, Future[_Held]]] = deque()
        self._slots = schedule.slots_by_first_use(self._epoch, share)
        runs = schedule.runs_by_first_use(self._epoch, share)
        if feed.reader.cache:  # These are never taken from `_fetched`; they wait in the cache.
            runs = chain(runs, schedule.start_of_next_epoch(feed.plan, share))
        self._activity, self._fetched = activity, feed.reader.fetch_runs(runs, activity)
        self._thread = ThreadPoolExecutor(1, "shardfmt-decode")

    def take(self, positions: Ints) -> Rows:
        slots = self._epoch.slots(positions)
        if (slots == slots[0]).all():
            return self._take(int(slots[0]), positions)
        first, *others = (
            self._take(int(slot), positions[slots == slot]) for slot in np.unique(slots)
        )
        return first.followed_by(others).take(np.argsort(np.argsort(slots, kind="stable")))

    def release(self, step: int) -> None:
        """Let go of the windows that no step after `step` needs, and start on the next one."""
        self._open = {slot: held for slot, held in self._open.items() if held.last_step > step}
        self._look_ahead()

    def close(self) -> None:
        self._activity.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        # The generator belongs to the thread, which may still be in it.
        if self._coming:
            self._coming[-1][1].add_done_callback(lambda _: self._fetched.close())
        else:
            self._fetched.close()

    def _take(self, slot: int, positions: Ints) -> Rows:
        while slot not in self._open:
            self._look_ahead()
            loaded, future = self._coming[0]
            self._open[loaded] = future.result()
            self._coming.popleft()
        window = self._open[slot]
        return window.rows.take(np.searchsorted(window.positions, positions))

    def _look_ahead(self) -> None:
        for slot in islice(self._slots, 1 - len(self._coming)):
            self._coming.append((slot, self._thread.submit(self._load, slot)))

    def _load(self, slot: int) -> _Held:
        reader, epoch = self._feed.reader, self._epoch
        runs, firsts = epoch.runs(slot), reader.runs.first_sample
        indices = arrays.ranges(firsts[runs], firsts[runs + 1] - firsts[runs])
        tokens = int(self._feed.plan.metadata.tokens[runs].sum())
        arrange = functools.partial(self._feed.plan.arrange, epoch, slot)
        rows = self._feed.assembler.rows(Window(self._blocks(runs), indices, tokens, arrange))
        positions = np.arange(epoch.starts[slot], epoch.starts[slot + 1])
        if len(rows) != len(positions):
            raise reader.store.damage(manifest_file(reader.number), "does not match its shards")
        steps = self._share.steps_of(positions)
        ours = np.flatnonzero(steps >= 0)
        if len(ours) * 3 <= len(positions):  # The rest is for other workers and ranks.
            rows, positions = rows.take(ours).compact(), positions[ours]
        return _Held(rows, positions, int(steps.max()))

    def _blocks(self, runs: Ints) -> Iterator[pa.RecordBatch]:
        reader = self._feed.reader
        for run in runs.tolist():
            yield from reader.decode(reader.runs, run, next(self._fetched))
