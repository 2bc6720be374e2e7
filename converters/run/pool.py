"""The places where a conversion's tasks run: this process, its own workers, or an executor."""

import functools
import os
import secrets
import time
from concurrent import futures
from typing import Any

from shardfmt.converters.run import worker
from shardfmt.converters.run.task import Setup, Task
from shardfmt.converters.run.worker import Report, Runner
from shardfmt.converters.user_code import pickled
from shardfmt.errors import ShardfmtError

# The workers already use every core.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

Outcome = futures.Future[list[str]]
"""Gives the names of the tasks that are done."""


class Pool:
    """Runs tasks on a user's executor, or else in as many processes as it is allowed just now."""

    def __init__(self, setup: Setup, report: Report) -> None:
        self.running: dict[Outcome, str | None] = {}
        """Each with its task's name; None where it only waits for uploads."""
        self._setup, self._executor, self._report = setup, setup.options.executor, report
        self._here = _Here(Runner(setup, report))
        self._workers: list[_Worker] = []

    def submit(self, task: Task, is_alone: bool) -> None:
        """Start a task. One that `is_alone` is not worth starting a process for."""
        outcome: Outcome
        if isinstance(self._executor, futures.ThreadPoolExecutor):
            outcome = self._executor.submit(worker.run_whole, self._setup, task, "")
        elif self._executor:
            token = secrets.token_hex(8)
            outcome = self._executor.submit(worker.run_whole, self._shipped, pickled(task), token)
        else:
            place = next((each for each in self._workers if each.outcome not in self.running), None)
            if place is None and not is_alone:
                self._workers.append(place := _Worker(self._pickled, self._reports))
            outcome = (place or self._here).submit(task)
        self.running[outcome] = task.name

    def wind_down(self, limit: int) -> None:
        """Have idle places finish their uploads, and end the workers that are one too many."""
        places: list[_Here | _Worker] = [self._here, *self._workers]
        for place in places:
            if place.outcome in self.running:
                continue
            if place.has_uploads:
                self.running[place.submit(None)] = None
            elif isinstance(place, _Worker) and len(self._workers) > limit:
                self._workers.remove(place)
                place.close()

    def wait(self, seconds: float) -> list[tuple[Outcome, str | None]]:
        """Wait up to `seconds`, and return each finished outcome with its task's name."""
        if not self.running:
            time.sleep(seconds)
        ended = futures.wait(self.running, seconds, futures.FIRST_COMPLETED).done
        while self._workers and not self._reports.empty():
            self._report(*self._reports.get())
        return [(outcome, self.running.pop(outcome)) for outcome in ended]

    def close(self) -> None:
        for place in self._workers:
            place.close()
        if self._executor:
            for outcome in self.running:
                outcome.cancel()

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickled(self._setup)

    @functools.cached_property
    def _shipped(self) -> Any:
        """It may hold a tokeniser of many MB. Dask can take that once, for all tasks."""
        client = getattr(self._executor, "_client", None)
        is_dask = type(client).__module__.startswith("distributed.")
        return client.submit(bytes, self._pickled) if client and is_dask else self._pickled

    @functools.cached_property
    def _reports(self) -> Any:
        import loky

        return loky.backend.get_context().SimpleQueue()


def failure_of(outcome: Outcome) -> BaseException | None:
    error = outcome.exception()
    if isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
        return ShardfmtError(
            "A conversion worker died, perhaps for lack of memory. Run again, with fewer workers: "
            "the finished units are kept."
        )
    if isinstance(error, ShardfmtError) and "RemoteTraceback" in type(error.__cause__).__name__:
        error.__cause__ = None  # The worker's traceback would bury the message.
    return error


class _Here:
    """Runs tasks in the calling process, in the manner of a `_Worker`."""

    def __init__(self, runner: Runner) -> None:
        self.outcome: Outcome | None = None
        self.has_uploads = False
        self._runner = runner

    def submit(self, task: Task | None) -> Outcome:
        self.outcome, self.has_uploads = futures.Future(), task is not None
        try:
            self.outcome.set_result(self._runner.run(task))
        except ShardfmtError as error:
            self.outcome.set_exception(error)
        return self.outcome


class _Worker:
    """A pool of one, since a larger one would start all its processes at once."""

    def __init__(self, setup: bytes, reports: Any) -> None:
        import loky

        self.outcome: Outcome | None = None
        self.has_uploads = False
        self._setup: bytes | None = setup
        # loky starts fresh interpreters, as forking is unsafe beside threads, and unlike
        # `multiprocessing` it does not run the user's script again in each.
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=worker.start, initargs=(reports, os.getpid()), env=_ONE_THREAD
        )

    def submit(self, task: Task | None) -> Outcome:
        try:
            outcome: Outcome = self._executor.submit(worker.run_next, self._setup, pickled(task))
        except futures.BrokenExecutor as error:  # It died while it was idle.
            outcome = futures.Future()
            outcome.set_exception(error)
        self.outcome, self.has_uploads, self._setup = outcome, task is not None, None
        return outcome

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


def cores() -> int:
    """The cores that this process may use, within a container's quota too."""
    import loky

    return int(loky.cpu_count())
