"""What runs a conversion's tasks, in whichever process they land."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardfmt.converters.run.results import write_sections
from shardfmt.converters.run.task import Finish, Setup, Task
from shardfmt.converters.user_code import unpickled
from shardfmt.errors import StorageError
from shardfmt.read.memory import reuse_freed_memory
from shardfmt.storage.activity import Activity
from shardfmt.storage.background import Background
from shardfmt.write.leases import lease_file, result_file

Report = Callable[[str, float], None]
"""Is told a task's name, and what share of it is done."""


class Runner:
    """Runs tasks in turn. A task's uploads go on beside the next, and its result follows them."""

    def __init__(self, setup: Setup, report: Report) -> None:
        reuse_freed_memory()
        self._setup, self._report = setup, report
        self._finishing: Future[str] | None = None

    def run(self, task: Task | None) -> list[str]:
        """Returns the names of the tasks that are now done. None only waits for the last one."""
        finish = task and task.run(self._setup, functools.partial(self._report, task.name))
        earlier, self._finishing = self._finishing, None
        done = [earlier.result()] if earlier else []
        if task and finish:
            if not self._setup.folder.is_remote:
                return [self._record(task.name, finish)]
            self._finishing = Background("result", Activity()).submit(
                self._record, task.name, finish
            )
        return done

    def _record(self, name: str, finish: Finish) -> str:
        write_sections(self._setup.folder, name, finish())
        return name


def run_whole(sent_setup: Setup | bytes, sent_task: Task | bytes, _token: str) -> list[str]:
    """Run a task on any executor. The token keeps Dask from taking it for an earlier one's twin."""
    setup: Setup = _loaded(sent_setup) if isinstance(sent_setup, bytes) else sent_setup
    task: Task = unpickled(sent_task) if isinstance(sent_task, bytes) else sent_task
    # Dask repeats a finished task when its worker dies, perhaps after the commit has cleared up.
    if setup.folder.exists(result_file(task.name)):
        return [task.name]
    if not setup.folder.exists(lease_file(task.name, 1)):
        raise StorageError(
            f"A worker finds no conversion under way in {setup.folder.location}.\nCheck that all "
            "workers see the same folder or bucket, and run again."
        )
    runner = Runner(setup, lambda *_: None)
    return runner.run(task) + runner.run(None)


@functools.lru_cache(maxsize=1)
def _loaded(setup: bytes) -> Any:
    return unpickled(setup)


_reports: Any
_runner: Runner


def start(reports: Any, parent: int) -> None:
    """Set up one of our own worker processes."""
    global _reports
    _reports = reports
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def run_next(setup: bytes | None, task: bytes) -> list[str]:
    """The setup comes with the first task: sent at the start, it would hold up other starts."""
    global _runner
    if setup is not None:
        _runner = Runner(unpickled(setup), lambda *report: _reports.put(report))
    return _runner.run(unpickled(task))


def _exit_with(parent: int) -> None:
    """A killed conversion must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
