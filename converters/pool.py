"""Running units in worker processes, and handing back their results in order."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import loky

from shardfmt.converters.units import Converted, Task, Unit
from shardfmt.errors import ShardfmtError
from shardfmt.write.shards import unfinished

_Result = TypeVar("_Result")

# The workers already use every core.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_worker: tuple[Task, Any]


def run_units(
    task: Task, units: list[Unit], workers: int, advance: Callable[[float], None]
) -> Generator[Converted, None, None]:
    """Each unit's result. Once they have all been taken, every shard is in the store."""
    workers = min(workers, len(units))
    if workers > 1:
        with closing(_Pool(task, workers, advance)) as pool:
            yield from pool.run(units)
        return
    uploads: list[futures.Future[object]] = []
    for unit in units:
        converted = task.run(unit, advance)
        uploads = unfinished(uploads + converted.uploads)
        yield converted
    for upload in uploads:
        upload.result()


class _Pool:
    """Workers report on a queue: a number for bytes done, None for an upload, or its error."""

    def __init__(self, task: Task, workers: int, advance: Callable[[float], None]) -> None:
        self._workers, self._advance = workers, advance
        self._uploading = 0
        self._reports = loky.backend.get_context().SimpleQueue()
        # loky starts fresh interpreters, as forking is unsafe beside threads, and unlike
        # `multiprocessing` it does not run the user's script again in each.
        self._executor = loky.ProcessPoolExecutor(
            workers,
            initializer=_start,
            initargs=(task, self._reports, os.getpid()),
            env=_ONE_THREAD,
        )

    def run(self, units: list[Unit]) -> Iterator[Converted]:
        running: deque[futures.Future[tuple[Converted, int]]] = deque()
        try:
            for unit in units:
                running.append(self._executor.submit(_run, unit))
                if len(running) > 2 * self._workers:
                    yield self._result(running.popleft())
            yield from map(self._result, running)
            while self._uploading:  # Waiting on a task, so that a worker's death is noticed.
                self._wait(self._executor.submit(time.sleep, 0.02))
        except ShardfmtError as error:
            raise error from None  # The worker's traceback would bury the message.
        except futures.BrokenExecutor as error:
            raise ShardfmtError(
                "A conversion worker died, perhaps for lack of memory. Try fewer workers."
            ) from error

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)

    def _result(self, future: futures.Future[tuple[Converted, int]]) -> Converted:
        converted, uploads = self._wait(future)
        self._uploading += uploads
        return converted

    def _wait(self, future: futures.Future[_Result]) -> _Result:
        while True:
            done = futures.wait([future], timeout=0.1).done
            while not self._reports.empty():
                report = self._reports.get()
                if isinstance(report, BaseException):
                    raise report
                if report is None:
                    self._uploading -= 1
                else:
                    self._advance(report)
            if done:
                return future.result()


def cores() -> int:
    """The cores that this process may use, within a container's quota too."""
    return int(loky.cpu_count())


def _start(task: Task, reports: Any, parent: int) -> None:
    global _worker
    _worker = task, reports
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A killed conversion must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(unit: Unit) -> tuple[Converted, int]:
    """A unit's result, and the number of uploads that will be reported."""
    task, reports = _worker
    converted = task.run(unit, reports.put)
    for upload in converted.uploads:
        upload.add_done_callback(lambda done: reports.put(done.exception()))
    return replace(converted, uploads=[]), len(converted.uploads)
