"""Running units in worker processes, and handing back their results in order."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any

import loky

from shardfmt.converters.units import Converted, Task, Unit
from shardfmt.errors import ShardfmtError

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
    workers = min(workers, len(units))
    if workers == 1:
        yield from (task.run(unit, advance) for unit in units)
        return
    # loky starts fresh interpreters, as forking is unsafe beside threads, and unlike
    # `multiprocessing` it does not run the user's script again in each.
    progress = loky.backend.get_context().SimpleQueue()
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start, initargs=(task, progress, os.getpid()), env=_ONE_THREAD
    )

    def result(future: futures.Future[Converted]) -> Converted:
        while True:
            done = futures.wait([future], timeout=0.1).done
            while not progress.empty():
                advance(progress.get())
            if done:
                return future.result()

    running: deque[futures.Future[Converted]] = deque()
    try:
        for unit in units:
            running.append(pool.submit(_run, unit))
            if len(running) > 2 * workers:
                yield result(running.popleft())
        yield from map(result, running)
    except ShardfmtError as error:
        raise error from None  # The worker's traceback would bury the message.
    except futures.BrokenExecutor as error:
        raise ShardfmtError(
            "A conversion worker died, perhaps for lack of memory. Run again with fewer workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def cores() -> int:
    """The cores that this process may use, within a container's quota too."""
    return int(loky.cpu_count())


def _start(task: Task, progress: Any, parent: int) -> None:
    global _worker
    _worker = task, progress
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A killed conversion must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(unit: Unit) -> Converted:
    task, progress = _worker
    return task.run(unit, progress.put)
