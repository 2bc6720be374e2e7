"""Fetching rows in order, a window at a time. This is how all streaming reads."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.rows import Rows, Window
from shardfmt.format.arrays import Ints
from shardfmt.format.manifest import manifest_file
from shardfmt.plan import schedule
from shardfmt.plan.blend import Blend
from shardfmt.plan.cluster import Share
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.background import Background


@dataclass(frozen=True)
class _OpenWindow:
    rows: Rows
    """Those that this share needs."""
    positions: Ints
    """The place of each of `rows` in the epoch's list."""
    last_step: int


class WindowFetcher:
    """The rows of one share, from the windows that it has begun and not finished.

    The plan says in which order the windows are needed. So requests run ahead of decoding, and a
    thread decodes the next window while the batches of this one are used.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        blend: Blend,
        assembler: Assembler,
        share: Share,
        activity: Activity,
    ) -> None:
        self._readers, self._assembler, self._share = readers, assembler, share
        self._epoch = blend.epoch(share.epoch)
        self._open: dict[int, _OpenWindow] = {}
        self._coming: tuple[int, Future[_OpenWindow]] | None = None
        self._slots = schedule.slots_by_first_use(self._epoch, share)

        def fetch(run: schedule.Run) -> bytes:
            return readers[run[0]].fetch(readers[run[0]].runs, run[1])

        runs = schedule.runs_by_first_use(self._epoch, share)
        if any(reader.cache for reader in readers):
            # These are never taken from `_fetched`; they wait in the cache.
            coming = schedule.start_of_next_epoch(blend, share)
            runs = chain(runs, (run for run in coming if readers[run[0]].cache))
        is_remote = any(reader.store.is_remote for reader in readers)
        self._activity, self._fetched = activity, map_ahead(fetch, runs, is_remote, activity)
        self._thread = Background("decode", activity)

    def take(self, positions: Ints) -> Rows:
        """The rows at these positions of the epoch, which must be the share's next ones."""
        slots, parts = self._epoch.slots(positions), []
        for slot in [slots[0]] if (slots == slots[0]).all() else np.unique(slots):
            window = self._window(int(slot))
            parts.append(window.rows.take(window.positions.searchsorted(positions[slots == slot])))
        return Rows.joined(parts, slots)

    def release(self, step: int) -> None:
        """Let go of the windows that no step after `step` needs, and start on the next one."""
        self._open = {slot: each for slot, each in self._open.items() if each.last_step > step}
        if not self._coming and (slot := next(self._slots, None)) is not None:
            self._coming = slot, self._thread.submit(self._load, slot)

    def close(self) -> None:
        self._activity.cancel()
        # The generator belongs to the thread, which may still be in it.
        if self._coming:
            self._coming[1].add_done_callback(lambda _: self._fetched.close())
        else:
            self._fetched.close()

    def _window(self, slot: int) -> _OpenWindow:
        while slot not in self._open:
            if self._coming:
                loaded, future = self._coming
                self._open[loaded], self._coming = future.result(), None
            else:  # There is nothing to do meanwhile, and this core's cache will have the data.
                loaded = next(self._slots)
                self._open[loaded] = self._activity.run(self._load, loaded)
        return self._open[slot]

    def _load(self, number: int) -> _OpenWindow:
        slot = self._epoch.slot(number)
        reader, runs = self._readers[slot.source], slot.runs
        in_epoch, positions = self._epoch.rows_in(number)
        steps = self._share.steps_of(positions)
        window = Window(
            source=slot.source,
            tables=(reader.decode(reader.runs, run, next(self._fetched)) for run in runs.tolist()),
            indices=reader.runs.indices(runs),
            tokens=int(slot.plan.metadata.tokens[runs].sum()),
            arrange=slot.arrange,
            needed=in_epoch[steps >= 0],
        )
        rows = self._assembler.hold(window)
        if len(rows) != slot.rows:
            raise reader.store.damage(manifest_file(reader.number), "does not match its shards")
        rows = rows.take(in_epoch[steps >= 0])
        if len(rows) * 3 <= slot.rows:  # The rest is for other workers, ranks and epochs.
            rows = rows.compact()
        return _OpenWindow(rows, positions[steps >= 0], int(steps.max()))
