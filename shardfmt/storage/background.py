"""Threads that never outlive their work, and never hold up the interpreter's exit."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardfmt.storage.activity import Activity

_Result = TypeVar("_Result")

_Call = tuple[Future[Any], Callable[..., Any], tuple[object, ...]]

_EXIT_SECONDS = 3


class Background:
    """Runs calls in the order given, on up to `threads` threads, as a part of `activity`.

    It takes the place of a `ThreadPoolExecutor`, whose threads idle for as long as anything refers
    to it, and which Python waits for at exit, through every retry of every queued call. Here a
    thread ends once nothing is queued, so there is nothing to shut down. Cancel the activity to
    drop the queued calls and to end the retries of the running ones.
    """

    def __init__(self, name: str, activity: Activity, threads: int = 1) -> None:
        self._name, self._activity = name, activity
        self._queued: deque[_Call] = deque()
        self._spare_threads = threads
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            if self._spare_threads:
                _Thread(self._name, self._activity, self._work).start()
                self._spare_threads -= 1
            self._queued.append((future, function, arguments))
        return future

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._queued:
                self._spare_threads += 1
                return False
            future, function, arguments = self._queued.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._activity.run(function, *arguments))
            except BaseException as error:
                future.set_exception(error)
                del future  # The error refers to this frame, which would close a cycle.
        return True


class _Thread(threading.Thread):
    def __init__(self, name: str, activity: Activity, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=f"shardfmt-{name}", daemon=True)
        self.activity = activity


@atexit.register
def _end_threads() -> None:
    """Cancel what is running, and wait a moment for it.

    Python stops a daemon thread wherever it is. That is harmless in a wait for a silent server,
    but aborts the process in the middle of a call to Arrow.
    """
    threads = [thread for thread in threading.enumerate() if isinstance(thread, _Thread)]
    for thread in threads:
        thread.activity.cancel()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threads:
        if thread.is_alive():  # One that is only starting cannot be joined.
            thread.join(max(0, deadline - time.monotonic()))
