"""Fetching rows in order, a window at a time. This is how all streaming reads."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.downloads import Downloads, Fetched
from shardfmt.batch.lengths import has_cheap_lengths, slot_lengths
from shardfmt.batch.measure import Measure
from shardfmt.batch.route import Load, Lookahead, Route
from shardfmt.batch.rows import Rows, Window
from shardfmt.format.arrays import Flags, Ints, offsets_of
from shardfmt.format.manifest import manifest_file
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.grouping import groups_of
from shardfmt.plan.passes import Slot
from shardfmt.read.memory import reuse_freed_memory
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity
from shardfmt.storage.background import Background


@dataclass
class _OpenWindow:
    """A decoded window, and how many of its rows have been used."""

    rows: Rows
    """Those of one load, in the order of their use."""
    used: int = 0


class WindowFetcher:
    """Fetches one route's rows in order, and holds the windows that it has begun.

    The plan says in which order the windows are needed. So requests run ahead of decoding, and a
    thread decodes the next window while the batches of this one are used. With a cache, the
    requests go on into the start of `next_route`.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        measures: Sequence[Measure],
        assembler: Assembler,
        route: Route,
        next_route: Route | None,
        activity: Activity,
    ) -> None:
        reuse_freed_memory()
        self._readers, self._assembler, self._activity = readers, assembler, activity
        self._measures = measures
        lookahead = Lookahead(route, assembler.most_rows)
        self._groups = lookahead.groups()
        loads = map(self._narrowed, lookahead.loads())
        self._downloads = Downloads(readers, loads, route, next_route, activity)
        self._open: dict[int, _OpenWindow] = {}
        self._coming: Future[dict[int, _OpenWindow]] | None = None
        self._thread = Background("decode", activity)

    def __iter__(self) -> "WindowFetcher":
        return self

    def __next__(self) -> tuple[Rows, list[int], Flags]:
        """The rows of the next few batches, the batches' sizes, and which rows are filler."""
        return self._activity.run(self._next_group)

    def close(self) -> None:
        self._activity.cancel()
        self._open, self._coming = {}, None

    def _next_group(self) -> tuple[Rows, list[int], Flags]:
        group = next(self._groups)
        parts = [self._take(slot, len(group.slots[here])) for slot, here in groups_of(group.slots)]
        if self._coming is None and not self._had_better_wait(group.slots):
            self._coming = self._thread.submit(self._open_next)
        return Rows.joined(parts, group.slots), group.sizes, group.filler

    def _had_better_wait(self, slots: Ints) -> bool:
        """Whether these rows end a window whose memory the next could have, a group later."""
        left = [len(window.rows) - window.used for window in self._open.values()]
        return int(slots[0]) not in self._open and min(left, default=0) > 2 * len(slots)

    def _take(self, slot: int, count: int) -> Rows:
        while slot not in self._open:
            # With nothing on its way, this thread loads: its core's cache will then have the data.
            coming, self._coming = self._coming, None
            self._open |= coming.result() if coming else self._open_next()
        window = self._open[slot]
        start, window.used = window.used, window.used + count
        if window.used == len(window.rows):
            del self._open[slot]
        return window.rows.take(slice(start, window.used))

    def _open_next(self) -> dict[int, _OpenWindow]:
        """The next load by its window's number, if there is one."""
        following = islice(self._downloads, 1)
        return {load.number: _OpenWindow(self._load(load, fetched)) for load, fetched in following}

    def _narrowed(self, load: Load) -> Load:
        """The same rows from only the blocks that hold them, if many others would be read."""
        slot, blocks = load.slot, load.slot.blocks
        reader, measure = self._readers[load.source], self._measures[load.source]
        samples = int(blocks.samples.sum())
        kept = samples * measure.selection.count // len(reader) if measure.selection else samples
        is_sparse = 1 < len(blocks) > kept * len(load.rows) / slot.rows
        if not is_sparse or not has_cheap_lengths(reader, measure):
            return load
        lengths = slot_lengths(reader, measure, slot)
        whole = slot.arrange(lengths)
        self._expect(load, len(whole.count) == slot.rows)
        is_needed = np.zeros(len(blocks), bool)
        firsts = offsets_of(blocks.samples)
        is_needed[firsts.searchsorted(whole.samples_in(load.rows), side="right") - 1] = True
        held = np.flatnonzero(is_needed.repeat(blocks.samples))
        part = whole.part(load.rows, held)

        def arrange(found: Ints) -> Arrangement:
            self._expect(load, np.array_equal(found, lengths[held]))
            return part

        rows = np.arange(len(load.rows))
        return replace(load, slot=Slot(blocks.take(is_needed), len(rows), arrange), rows=rows)

    def _load(self, load: Load, fetched: Fetched) -> Rows:
        slot, reader = load.slot, self._readers[load.source]
        tables = reader.decode_each(slot.blocks.stored, slot.blocks.numbers.tolist(), fetched)
        window = Window(load.source, tables, slot.indices, slot.tokens, slot.arrange, load.rows)
        rows = self._assembler.hold(window)
        self._expect(load, len(rows) == slot.rows)
        rows = rows.take(load.rows)
        # The rest is for other workers, ranks and epochs, for later, or not selected.
        return rows.compact() if rows.share_of_held() <= 0.5 else rows

    def _expect(self, load: Load, is_so: bool) -> None:
        if not is_so:
            reader = self._readers[load.source]
            raise reader.store.damage(manifest_file(reader.number), "does not match its shards")
