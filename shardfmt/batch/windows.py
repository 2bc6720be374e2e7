"""One process's batches of one epoch, with the next window decoded ahead on a thread."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembly import Rows, Window, joined, spans
from shardfmt.batch.mix import interleave
from shardfmt.batch.pipeline import Pipeline
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.manifest import manifest_file
from shardfmt.plan import schedule
from shardfmt.plan.cluster import Share
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity
from shardfmt.storage.ahead import map_ahead

# Batches are built in groups: large enough to hide Python's costs, small enough for the CPU cache.
_GROUP_BYTES = 2**22


@dataclass(frozen=True)
class _Held:
    source: int
    rows: Rows
    positions: Ints
    """The place of each of `rows` in the epoch's list."""
    last_step: int


def stream_batches(
    pipeline: Pipeline, share: Share, activity: Activity, narrow: bool
) -> Generator[Any, None, None]:
    """Lists of samples, or dicts of arrays. With `narrow`, integers may be narrower than int64.

    `activity` counts the reads, and is cancelled at the end.
    """
    windows = _Windows(pipeline, share, activity)
    blend = pipeline.blend
    raw_size = blend.total([int(plan.metadata.raw_sizes.sum()) for plan in blend.plans])
    try:
        for steps in share.steps(min(2048, _GROUP_BYTES * blend.rows // max(1, raw_size))):
            turns, filler = share.deal.turns(share.rank, steps)
            rows, sources = windows.take(share.lanes.positions(turns))
            windows.release(int(steps[-1]))
            sizes = share.deal.sizes(steps).tolist()
            if pipeline.is_mix:
                yield from _mixed(pipeline, rows, sources, sizes, filler)
            else:
                yield from pipeline.sources[0].assembler.batches(rows[0], sizes, filler, narrow)
    finally:
        windows.close()


def _mixed(
    pipeline: Pipeline, rows: dict[int, Rows], sources: Ints, sizes: list[int], filler: Flags
) -> Iterator[Any]:
    """Each dataset builds its share of each batch."""
    steps, shares = np.arange(len(sizes)).repeat(sizes), {}
    for source, held in rows.items():
        counts = np.unique(steps[sources == source], return_counts=True)[1].tolist()
        shares[source] = pipeline.sources[source].assembler.batches(
            held, counts, filler[sources == source], True
        )
    for span in spans(sizes):
        present = {source: next(shares[source]) for source in sorted(set(sources[span].tolist()))}
        yield interleave(pipeline, present, sources[span], filler[span])


class _Windows:
    """The decoded windows that a worker has begun and not finished."""

    def __init__(self, pipeline: Pipeline, share: Share, activity: Activity) -> None:
        self._pipeline, self._share = pipeline, share
        self._epoch = pipeline.blend.epoch(share.epoch)
        self._open: dict[int, _Held] = {}
        self._coming: tuple[int, Future[_Held]] | None = None
        self._slots = schedule.slots_by_first_use(self._epoch, share)
        readers = [source.reader for source in pipeline.sources]

        def fetch(run: schedule.Run) -> bytes:
            return readers[run[0]].fetch(readers[run[0]].runs, run[1])

        runs = schedule.runs_by_first_use(self._epoch, share)
        if any(reader.cache for reader in readers):
            # These are never taken from `_fetched`; they wait in the cache.
            coming = schedule.start_of_next_epoch(pipeline.blend, share)
            runs = chain(runs, (run for run in coming if readers[run[0]].cache))
        is_remote = any(reader.store.is_remote for reader in readers)
        self._activity, self._fetched = activity, map_ahead(fetch, runs, is_remote, activity)
        self._thread = ThreadPoolExecutor(1, "shardfmt-decode")

    def take(self, positions: Ints) -> tuple[dict[int, Rows], Ints]:
        """Each dataset's rows at `positions`, in order, and the dataset at each position."""
        slots, sources = self._epoch.slots(positions), np.zeros(len(positions), np.int64)
        parts: dict[int, list[Rows]] = defaultdict(list)
        for slot in [slots[0]] if (slots == slots[0]).all() else np.unique(slots):
            held, here = self._held(int(slot)), slots == slot
            parts[held.source].append(held.rows.take(held.positions.searchsorted(positions[here])))
            sources[here] = held.source
        rows = {source: joined(held, slots[sources == source]) for source, held in parts.items()}
        return rows, sources

    def release(self, step: int) -> None:
        """Let go of the windows that no step after `step` needs, and start on the next one."""
        self._open = {slot: held for slot, held in self._open.items() if held.last_step > step}
        if not self._coming and (slot := next(self._slots, None)) is not None:
            self._coming = self._start(slot)

    def close(self) -> None:
        self._activity.cancel()
        self._thread.shutdown(wait=False)
        # The generator belongs to the thread, which may still be in it.
        if self._coming:
            self._coming[1].add_done_callback(lambda _: self._fetched.close())
        else:
            self._fetched.close()

    def _held(self, slot: int) -> _Held:
        while slot not in self._open:
            loaded, future = self._coming = self._coming or self._start(next(self._slots))
            self._open[loaded], self._coming = future.result(), None
        return self._open[slot]

    def _start(self, slot: int) -> tuple[int, Future[_Held]]:
        return slot, self._thread.submit(self._load, slot)

    def _load(self, number: int) -> _Held:
        slot = self._epoch.slot(number)
        source, runs = self._pipeline.sources[slot.source], slot.runs
        reader, indices = source.reader, source.reader.runs.indices(runs)
        tokens = int(slot.plan.metadata.tokens[runs].sum())
        chosen, positions = self._epoch.rows_in(number)
        steps = self._share.steps_of(positions)
        needed = chosen[steps >= 0]
        rows = source.assembler.rows(
            Window(self._runs(reader, runs), indices, tokens, slot.arrange, needed)
        )
        if len(rows) != slot.rows:
            raise reader.store.damage(manifest_file(reader.number), "does not match its shards")
        rows = rows.take(needed)
        if len(rows) * 3 <= slot.rows:  # The rest is for other workers, ranks and epochs.
            rows = rows.compact()
        return _Held(slot.source, rows, positions[steps >= 0], int(steps.max()))

    def _runs(self, reader: Reader, runs: Ints) -> Iterator[pa.Table]:
        for run in runs.tolist():
            yield reader.decode(reader.runs, run, next(self._fetched))
