"""Filling the cache well ahead of the reader, with few and large requests."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from shardfmt.batch.route import Load, Lookahead, Route
from shardfmt.plan.windows import WINDOWS_A_POOL, Blocks
from shardfmt.read.files import Files, Range, neighbours
from shardfmt.read.reader import Reader
from shardfmt.storage.background import Background

Arrivals = dict[Range, Future[None]]
"""For some blocks, the request that puts each into the cache."""

# Nobody knows whether another epoch will follow, so only this share of one is fetched on spec.
_SPECULATION = 0.05
_MOST_SOURCES = 4
_LEAST_ROW_SIZE = 256  # Looking ahead takes memory for each row, however small it is.


@dataclass
class _Known:
    """Blocks that will be needed. Those of the next epoch have no load."""

    load: Load | None
    source: int
    by_run: dict[int, list[Range]]
    raw_size: int
    size: int
    arrivals: Arrivals | None = None


class Prefetch:
    """Passes loads on, each with the requests that bring its blocks into the cache.

    A window takes a short stretch of many runs, and the next windows take the stretches beside
    those. Stores charge by the request, so one request also fetches the neighbours that later
    loads need, and no others. A pool's first window thus fetches most of the pool, which is why
    requests are a whole pool ahead. What they bring waits on disk, and takes no memory.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        loads: Iterator[Load],
        route: Route,
        next_route: Route | None,
        threads: Background,
    ) -> None:
        self._readers, self._threads = readers, threads
        limits = [reader.cache.limit for reader in readers if reader.cache]
        # Up to eight ranks may share the cache, which also still holds what they have just read.
        self._room = min(limits, default=0) / min(16, max(4, 2 * route.share.deal.ranks))
        self._lead = WINDOWS_A_POOL * route.window_size
        self._horizon = 2 * self._lead * min(len(readers), _MOST_SOURCES)
        self._coming = self._all(loads, next_route if limits else None)
        self._known = deque[_Known]()
        self._unrequested = defaultdict[tuple[int, int], set[Range]](set)
        self._requested: Arrivals = {}

    def __iter__(self) -> "Prefetch":
        return self

    def __next__(self) -> tuple[Load, Arrivals]:
        if not (self._known or self._learn()) or not (load := self._known[0].load):
            raise StopIteration
        known = self._known.popleft()
        self._request(known)
        return load, known.arrivals or {}

    def run_ahead(self) -> None:
        while (
            sum(known.raw_size for known in self._known) < self._horizon
            and sum(known.size for known in self._known) < self._room
            and self._learn()
        ):
            pass
        lead = 0
        for known in self._known:
            self._request(known)
            if (lead := lead + known.raw_size) >= self._lead:
                break

    def _learn(self) -> bool:
        if (known := next(self._coming, None)) is None:
            return False
        self._known.append(known)
        for run, blocks in known.by_run.items():
            self._unrequested[known.source, run].update(blocks)
        return True

    def _request(self, known: _Known) -> None:
        if known.arrivals is not None:
            return
        known.arrivals, files = {}, self._readers[known.source].files
        for run, blocks in known.by_run.items():
            waiting, own = self._unrequested[known.source, run], set(blocks)
            waiting.update(own.difference(self._requested))
            for group in neighbours(sorted(waiting)):
                if own.intersection(group):
                    waiting.difference_update(group)
                    request = self._threads.submit(_bring, files, group)
                    self._requested.update(dict.fromkeys(group, request))
            known.arrivals.update((block, self._requested.pop(block)) for block in blocks)
            if not waiting:
                del self._unrequested[known.source, run]

    def _all(self, loads: Iterator[Load], next_route: Route | None) -> Iterator[_Known]:
        for load in loads:
            yield self._described(load, load.source, load.slot.blocks)
        if next_route is None:
            return
        budget = next_route.share.deal.rows_per_rank * next_route.row_size * _SPECULATION
        for load in Lookahead(next_route, 2**16).loads():
            blocks = load.slot.blocks
            fits = np.cumsum(blocks.raw_sizes) <= budget
            yield self._described(None, load.source, blocks.take(fits))
            if (budget := budget - blocks.raw_sizes.sum()) <= 0:
                return

    def _described(self, load: Load | None, source: int, blocks: Blocks) -> _Known:
        reader, size = self._readers[source], int(blocks.sizes.sum())
        by_run = ranges_by_run(reader, blocks) if reader.cache and size <= self._room else {}
        raw_size = max(int(blocks.raw_sizes.sum()), _LEAST_ROW_SIZE * len(load.rows) if load else 0)
        return _Known(load, source, by_run, raw_size, size)


def ranges_by_run(reader: Reader, blocks: Blocks) -> dict[int, list[Range]]:
    """Where the blocks lie. No request goes beyond a run, so that many can be in flight."""
    by_run = defaultdict(list)
    for run, number in zip(blocks.runs.tolist(), blocks.numbers.tolist(), strict=True):
        by_run[run].append(reader.range_of(blocks.stored, number))
    return by_run


def _bring(files: Files, group: list[Range]) -> None:
    if files.cache and files.cache._is_keeping:
        files.read_together(group)
