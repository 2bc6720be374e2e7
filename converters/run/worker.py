"""What runs a conversion's tasks, in whichever process they land."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from shardfmt.converters.run.results import write_sections
from shardfmt.converters.run.units import Advance, Finish, Task
from shardfmt.converters.user_code import unpickled
from shardfmt.errors import StorageError
from shardfmt.write.leases import lease_file, result_file


@dataclass(frozen=True)
class Call:
    name: str
    run: Callable[[Task, Advance], Finish]


class Runner:
    """A task's uploads go on while the next one runs, and its result is written after them."""

    def __init__(self, task: Task, report: Callable[[str, float], None]) -> None:
        self._task, self._report = task, report
        self._finishing: Future[str] | None = None

    def run(self, call: Call | None) -> list[str]:
        """The name of the task before this one, once that is done. None only waits for it."""
        finish = call and call.run(self._task, functools.partial(self._report, call.name))
        earlier, self._finishing = self._finishing, None
        done = [earlier.result()] if earlier else []
        if call and finish:
            if not self._task.folder.is_remote:
                return [self._record(call.name, finish)]
            thread = ThreadPoolExecutor(1, "shardfmt-result")
            self._finishing = thread.submit(self._record, call.name, finish)
            thread.shutdown(wait=False)
        return done

    def _record(self, name: str, finish: Finish) -> str:
        write_sections(self._task.folder, name, finish())
        return name


def run_whole(task: Task | bytes, call: Call | bytes, _token: str) -> list[str]:
    """For any executor. The token keeps Dask from taking it for an earlier call's twin."""
    work: Task = _loaded(task) if isinstance(task, bytes) else task
    asked: Call = unpickled(call) if isinstance(call, bytes) else call
    # Dask repeats a finished call when its worker dies, perhaps after the commit has cleared up.
    if work.folder.exists(result_file(asked.name)):
        return [asked.name]
    if not work.folder.exists(lease_file(asked.name, 1)):
        raise StorageError(
            f"A worker finds no conversion under way in {work.folder.location}.\nCheck that all "
            "workers see the same folder or bucket, and run again."
        )
    runner = Runner(work, lambda *_: None)
    return runner.run(asked) + runner.run(None)


@functools.lru_cache(maxsize=1)
def _loaded(task: bytes) -> Any:
    return unpickled(task)


_reports: Any
_runner: Runner


def start(reports: Any, parent: int) -> None:
    """Set up one of our own worker processes."""
    global _reports
    _reports = reports
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def run_next(task: bytes | None, call: bytes) -> list[str]:
    """The task comes with the first call: sent at the start, it would hold up the other starts."""
    global _runner
    if task is not None:
        _runner = Runner(unpickled(task), lambda *report: _reports.put(report))
    return _runner.run(unpickled(call))


def _exit_with(parent: int) -> None:
    """A killed conversion must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
