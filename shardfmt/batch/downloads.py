"""Getting the stored bytes of a route's loads, from a remote store before they are needed."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from shardfmt.batch.prefetch import Arrivals, Prefetch, ranges_by_run
from shardfmt.batch.route import Load, Route
from shardfmt.read.files import Files, Range, neighbours
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity
from shardfmt.storage.ahead import SMALL_IN_FLIGHT
from shardfmt.storage.background import Background

Fetched = Iterator[bytes]
"""The checked bytes of each block of a load."""

_AHEAD = 32 * 2**20


class Downloads:
    """Yields each load with its bytes.

    Local files are read as their blocks are decoded. From a remote store, about one more window
    is on its way into memory, and `Prefetch` works further ahead if there is a cache.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        loads: Iterator[Load],
        route: Route,
        next_route: Route | None,
        activity: Activity,
    ) -> None:
        self._readers, self._threads = readers, Background("fetch", activity, SMALL_IN_FLIGHT)
        threads = Background("prefetch", activity, SMALL_IN_FLIGHT)
        self._loads = Prefetch(readers, loads, route, next_route, threads)
        self._started = deque[tuple[Load, Fetched]]()
        self._is_remote = any(reader.store.is_remote for reader in readers)
        self._has_yielded = False

    def __iter__(self) -> "Downloads":
        return self

    def __next__(self) -> tuple[Load, Fetched]:
        # The first load has the network to itself, so that the first batch comes soon.
        looks_ahead, self._has_yielded = self._is_remote and self._has_yielded, True
        if looks_ahead:
            self._loads.run_ahead()
        while not self._started or (looks_ahead and self._waiting() < _AHEAD):
            if (following := next(self._loads, None)) is None:
                break
            self._started.append((following[0], self._start(*following)))
        if not self._started:
            raise StopIteration
        return self._started.popleft()

    def _waiting(self) -> int:
        return sum(int(load.slot.blocks.raw_sizes.sum()) for load, _ in list(self._started)[1:])

    def _start(self, load: Load, arrivals: Arrivals) -> Fetched:
        reader, blocks = self._readers[load.source], load.slot.blocks
        if not reader.store.is_remote:
            return reader.fetch_each(blocks.stored, blocks.numbers.tolist())
        runs = ranges_by_run(reader, blocks).values()
        groups = [group for run in runs for group in neighbours(run)]
        if arrivals:
            return self._prefetched(reader.files, groups, arrivals)
        return self._requested(reader.files, groups)

    def _requested(self, files: Files, groups: list[list[Range]]) -> Fetched:
        return _results(deque(self._threads.submit(files.read_together, g) for g in groups))

    def _prefetched(self, files: Files, groups: list[list[Range]], arrivals: Arrivals) -> Fetched:
        """From the cache, until that has lost a block. Others are then likely to be lost too."""
        for number, group in enumerate(groups):
            for block in group:
                arrivals[block].result()
            if (found := files.cached(group)) is None:
                for request in set(arrivals.values()):
                    request.result()
                yield from self._requested(files, groups[number:])
                return
            yield from found


def _results(futures: deque[Future[list[bytes]]]) -> Fetched:
    while futures:
        yield from futures.popleft().result()
