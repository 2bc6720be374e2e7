"""Getting tasks done together with whoever else has made the same call."""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Mapping

from shardfmt.converters.options import Options
from shardfmt.converters.run import pool
from shardfmt.converters.run.units import Task
from shardfmt.converters.run.worker import Call
from shardfmt.write.leases import Board

_ARRIVAL_SECONDS = 5
_MOST_SUBMITTED = 1024
_PAUSE = 0.05


class Committed(Exception):
    """Someone else has made the commit, so nothing is left to do."""


class Schedule:
    def __init__(
        self,
        task: Task,
        board: Board,
        options: Options,
        sizes: Mapping[str, float],
        is_committed: Callable[[], bool],
    ) -> None:
        """`sizes` are those of the tasks that the progress counts."""
        self._board, self._options, self._is_committed = board, options, is_committed
        self._meter = _Meter(sizes, options.progress)
        self._pool = pool.Pool(task, options.executor, self._meter.advance)
        self._start = time.monotonic()

    def run(self, calls: list[Call]) -> None:
        """Return once every task has a result, whoever ran it."""
        left, failures = {call.name: call for call in calls}, dict[int, BaseException]()
        order = {name: number for number, name in enumerate(left)}
        is_waiting = False
        while True:
            self._catch_up(is_waiting)
            for done in left.keys() & self._board.done.keys():
                self._meter.finish(done)
                del left[done]
            if not left:
                return
            limit = self._limit()
            while not failures and len(self._pool.running) < limit and (name := self._take(left)):
                self._pool.submit(left[name], is_alone=min(limit, len(left)) == 1)
            self._pool.wind_down(limit)
            is_waiting = not self._pool.running
            for outcome, name in self._pool.wait(_PAUSE if is_waiting else 4 * _PAUSE):
                if error := pool.failure_of(outcome):
                    failures.setdefault(order.get(name or "", len(order)), error)
                else:
                    self._board.done |= {n: self._board.done.get(n, 0) for n in outcome.result()}
            # The earlier units run on, so that the error is the first one in the input.
            running = (order.get(name or "", len(order)) for name in self._pool.running.values())
            if failures and min(failures) <= min(running, default=len(order)):
                raise failures[min(failures)]

    def wait_for_turn(self, name: str) -> None:
        """Return with the lease of a task that this process runs itself."""
        self._meter.finish_all()
        self._pool.wind_down(0)
        while not self._take([name]):
            time.sleep(_PAUSE)
            self._catch_up(is_waiting=True)

    def close(self) -> None:
        self._pool.close()

    def _catch_up(self, is_waiting: bool) -> None:
        if self._board.is_stale(is_waiting):
            self._board.look()
            if self._is_committed():
                raise Committed

    def _take(self, names: Iterable[str]) -> str | None:
        name = self._board.take(names)
        if name and self._is_committed():  # The lease was free because all has been cleared away.
            raise Committed
        return name

    def _limit(self) -> int:
        workers, executor = self._options.workers, self._options.executor
        if executor:
            return workers or 2 * getattr(executor, "_max_workers", _MOST_SUBMITTED // 2)
        if multiprocessing.current_process().daemon:  # Such a process may not have children.
            return 1
        if workers:
            return workers
        # The processes on this machine share its cores. A launcher tells of those still to come,
        # but they may never make the call.
        here = self._board.members.neighbours()
        is_early = time.monotonic() - self._start < _ARRIVAL_SECONDS
        count = max(len(here), _local_ranks() if is_early else 1)
        return max(1, len(range(here.index(self._board.members.me), self._cores, count)))

    @functools.cached_property
    def _cores(self) -> int:
        return pool.cores()


def _local_ranks() -> int:
    names = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return next((int(text) for n in names if (text := os.environ.get(n, "")).isdecimal()), 1)


class _Meter:
    def __init__(self, sizes: Mapping[str, float], show: Callable[[int, int], None] | None) -> None:
        self._left, self._show = dict(sizes), show
        self._done, self._total = 0.0, round(sum(sizes.values()))
        self._move(0)

    def advance(self, name: str, size: float) -> None:
        if name in self._left:
            size = max(0, min(size, self._left[name]))
            self._left[name] -= size
            self._move(size)

    def finish(self, name: str) -> None:
        self.advance(name, self._left.get(name, 0))

    def finish_all(self) -> None:
        self._move(self._total)

    def _move(self, size: float) -> None:
        self._done += size
        if self._show:
            self._show(min(self._total, round(self._done)), self._total)
