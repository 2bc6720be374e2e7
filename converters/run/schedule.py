"""Getting tasks done together with whoever else has made the same call."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence

from shardfmt.converters.run import launcher, pool
from shardfmt.converters.run.task import Setup, Task
from shardfmt.write.leases import TaskLeases

_ARRIVAL_SECONDS = 5
_MOST_SUBMITTED = 1024
_PAUSE = 0.05


class Committed(Exception):
    """Someone else has made the commit, so nothing is left to do."""


class Schedule:
    """This process's share of a conversion's tasks.

    Tasks are not dealt out in advance, so processes may come and go. The price is that each must
    keep listing the shared folder to learn what the others have done. It repeats these steps:

    1. Catch up with the results that have appeared.
    2. While its pool has room, lease a free task and start it.
    3. Wait for its own tasks, or for those that others hold.
    """

    def __init__(
        self, setup: Setup, leases: TaskLeases, size: float, is_committed: Callable[[], bool]
    ) -> None:
        """`size` is that of all the tasks that the progress counts."""
        self._leases, self._options, self._is_committed = leases, setup.options, is_committed
        self._meter = _Meter(size, setup.options.progress)
        self._pool = pool.Pool(setup, self._meter.advance)
        self._start = time.monotonic()

    def run(
        self, tasks: Sequence[Task], sequels: Callable[[str], Sequence[Task]] = lambda _: ()
    ) -> None:
        """Return once every task has a result, whoever ran it.

        `sequels` is given the name of each finished task, and returns those that it left work to.
        """
        left = {task.name: task for task in tasks}
        # Where each task lies in the input. None stands for waiting for uploads.
        order: dict[str | None, tuple[int, ...]] = {name: (n,) for n, name in enumerate(left)}
        last = (len(left),)
        failures: dict[tuple[int, ...], BaseException] = {}
        self._meter.expect(tasks)
        is_waiting = False
        while True:
            self._catch_up(is_waiting)
            while done := sorted(left.keys() & self._leases.done.keys()):
                for name in done:
                    del left[name]
                    further = {task.name: task for task in sequels(name)}
                    self._meter.finish(name, list(further))
                    left |= further
                    order |= {each: (*order[name], n) for n, each in enumerate(further)}
            if not left:
                return
            limit = self._limit()
            while not failures and len(self._pool.running) < limit and (free := self._take(left)):
                self._pool.submit(left[free], is_alone=min(limit, len(left)) == 1)
            self._pool.wind_down(limit)
            is_waiting = not self._pool.running
            for outcome, task in self._pool.wait(_PAUSE if is_waiting else 4 * _PAUSE):
                if error := pool.failure_of(outcome):
                    failures.setdefault(order.get(task, last), error)
                else:
                    self._leases.done |= {n: self._leases.done.get(n, 0) for n in outcome.result()}
            # The earlier tasks run on, so that the error is the first one in the input.
            running = (order.get(task, last) for task in self._pool.running.values())
            if failures and min(failures) <= min(running, default=last):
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
        if self._leases.is_stale(is_waiting):
            self._leases.look()
            if self._is_committed():
                raise Committed

    def _take(self, names: Iterable[str]) -> str | None:
        name = self._leases.take(names)
        if name and self._is_committed():  # The lease was free because all has been cleared away.
            raise Committed
        return name

    def _limit(self) -> int:
        """How many tasks this process may have under way just now."""
        workers, executor = self._options.workers, self._options.executor
        if executor:
            return workers or 2 * getattr(executor, "_max_workers", _MOST_SUBMITTED // 2)
        if multiprocessing.current_process().daemon:  # Such a process may not have children.
            return 1
        if workers:
            return workers
        # The processes on this machine share its cores. A launcher tells of those still to come,
        # but they may never make the call.
        here = self._leases.members.neighbours()
        is_early = time.monotonic() - self._start < _ARRIVAL_SECONDS
        count = max(len(here), launcher.ranks_on_this_machine() if is_early else 1)
        return max(1, len(range(here.index(self._leases.members.me), self._cores, count)))

    @functools.cached_property
    def _cores(self) -> int:
        return pool.cores()


class _Meter:
    """Adds up the progress of the tasks, and shows it."""

    def __init__(self, total: float, show: Callable[[int, int], None] | None) -> None:
        self._sizes: dict[str, float] = {}
        self._shares: dict[str, float] = {}
        self._done, self._total, self._show = 0.0, round(total), show
        self._move(0)

    def expect(self, tasks: Iterable[Task]) -> None:
        self._sizes |= {task.name: task.size for task in tasks}

    def advance(self, name: str, share: float) -> None:
        if self._sizes.get(name) and (step := min(1, share) - self._shares.get(name, 0)) > 0:
            self._shares[name] = min(1, share)
            self._move(step * self._sizes[name])

    def finish(self, name: str, sequels: Sequence[str]) -> None:
        """What the task has not done passes to its sequels."""
        if sequels:
            left = self._sizes.pop(name) * (1 - self._shares.get(name, 0))
            self._sizes |= dict.fromkeys(sequels, left / len(sequels))
        self.advance(name, 1)

    def finish_all(self) -> None:
        self._move(self._total)

    def _move(self, size: float) -> None:
        self._done += size
        if self._show:
            self._show(min(self._total, round(self._done)), self._total)
