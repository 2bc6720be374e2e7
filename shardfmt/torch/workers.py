"""Building batches in worker processes, by way of a torch `DataLoader`.

The main process tells the workers which steps to build, so they keep no epoch or position that
could go stale, whether they persist or not.
"""

import errno
import pickle
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Pack
from shardfmt.torch.batches import BatchBuilder, Built
from shardfmt.torch.shared_memory import SharedBuffers

# A message from a worker costs as much as building several batches of tokens.
_MESSAGE_TOKENS, _MOST_BATCHES_A_MESSAGE = 2**17, 16
_SHM_FIX = "Free or enlarge it (in Docker, with --shm-size), or pass num_workers=0."


class WorkerPool:
    """Worker processes that serve one pass at a time. After any error they are started anew.

    Args:
        settings: Arguments for torch's `DataLoader`. With no workers, it only pins the batches.
    """

    def __init__(self, builder: BatchBuilder, settings: dict[str, Any]) -> None:
        self._builder, self._settings = builder, settings
        self._workers = max(1, settings["num_workers"])
        self._tasks = _Tasks(self._workers, settings["prefetch_factor"] or 1)
        self._worker = _Worker(builder)
        if settings["worker_init_fn"] is not None:
            settings = settings | {"worker_init_fn": partial(_init, settings["worker_init_fn"])}
        self._loader = DataLoader(
            self._worker, None, sampler=self._tasks, collate_fn=_unchanged, **settings
        )
        self._messages: Any = None
        """torch's iterator, which owns the processes."""
        self._finalizer: Callable[[], object]
        self._serving: object = None
        """Stands for the pass that has the workers."""

    @property
    def is_busy(self) -> bool:
        return self._serving is not None

    def batches(self, share: Share) -> Generator[Built, None, None]:
        """Set the workers to a share at once. The batches end early if they are set to another."""
        self._serving = ticket = object()
        self._tasks.share, self._tasks.batches = share, self._batches_a_message(share)
        if self._messages is not None:
            self._wake()
        if self._messages is None:
            self._start()
        return self._in_order(ticket, share)

    def _start(self) -> None:
        try:
            self._messages = iter(self._loader)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise UsageError(f"Workers cannot start, as /dev/shm is full. {_SHM_FIX}") from error
        # This runs when the pool is dropped, and at exit before multiprocessing waits for children.
        self._finalizer = Finalize(self, _end_workers, [self._messages], exitpriority=0)

    def _wake(self) -> None:
        """Set persistent workers to the new tasks, or stop them if one has died meanwhile."""
        is_awake = False
        try:
            with suppress(RuntimeError):  # As torch reports a worker that is dead or too slow.
                if all(process.is_alive() for process in self._messages._workers):
                    iter(self._loader)
                    is_awake = True
        finally:
            if not is_awake:  # Also after Ctrl-C, which would leave old messages in the pipe.
                self._stop()

    def _stop(self) -> None:
        self._messages = self._loader._iterator = None
        self._finalizer()

    def _in_order(self, ticket: object, share: Share) -> Generator[Built, None, None]:
        """Each message holds several batches of one worker, and the workers' batches alternate."""
        waiting = [deque[Built]() for _ in range(self._workers)]
        has_failed = False
        try:
            for step in range(share.first, share.deal.steps):
                if self._serving is not ticket:
                    return
                ready = waiting[(step - share.first) % self._workers]
                if not ready:
                    has_failed = True
                    first, batches = next(self._messages)
                    if first != step:
                        raise RuntimeError(f"A worker sent step {first} in place of {step}.")
                    ready.extend(batches)
                    has_failed = False
                yield ready.popleft()
        finally:
            if self._serving is ticket:
                self._serving = None
                if has_failed or not self._settings["persistent_workers"]:
                    self._stop()

    def _batches_a_message(self, share: Share) -> int:
        layout = self._builder.pipeline.layout
        if not isinstance(layout, Pack) or self._builder.runs_user_code:
            return 1  # Such batches may have any size.
        fitting = _MESSAGE_TOKENS // (layout.seq_len * share.deal.batch_size)
        return max(1, min(_MOST_BATCHES_A_MESSAGE, fitting))


def _end_workers(messages: Any) -> None:
    """End the processes of a torch iterator in a bounded time, whatever state they are in."""
    processes = getattr(messages, "_workers", [])
    if not processes:
        return
    if messages._worker_pids_set:  # Or torch would raise, wherever the main thread is by then.
        messages._worker_pids_set = False
        torch._C._remove_worker_pids(id(messages))
    if not all(process.is_alive() for process in processes):
        # The dead worker may have taken a lock with it, on which the others and torch would wait.
        for process in processes:
            process.kill()
        messages._workers_done_event = threading.Event()
    messages._shutdown_workers()
    # At exit, torch does nothing. And a worker that is stopped or stuck may ignore SIGTERM.
    for end in ("terminate", "kill"):
        for process in processes:
            getattr(process, end)()
        for process in processes:
            process.join(1)


class _Task(NamedTuple):
    """What one message from a worker is to hold."""

    step: int
    batches: int
    """How many of the worker's steps to build, from `step` on."""
    buffer: int
    """The shared buffer to put them in."""
    share: Share | None
    """The rank's share, with each worker's first task of a pass."""


class _Tasks(Sampler[_Task]):
    """The tasks for a share. torch hands them to its workers in turn."""

    share: Share
    batches: int

    def __init__(self, workers: int, prefetch_factor: int) -> None:
        self._workers = workers
        # torch has at most this many tasks under way, so a buffer is read before it is used again.
        self._buffers = workers * prefetch_factor

    def __iter__(self) -> Iterator[_Task]:
        share, batches, workers = self.share, self.batches, self._workers
        steps = (
            step
            for first in range(share.first, share.deal.steps, workers * batches)
            for step in range(first, min(first + workers, share.deal.steps))
        )
        return (
            _Task(step, batches, number % self._buffers, share if number < workers else None)
            for number, step in enumerate(steps)
        )


class _Worker(Dataset[Any]):
    """What runs in a worker: it goes on with a stream of its own, task after task."""

    def __init__(self, builder: BatchBuilder) -> None:
        self._builder, self._buffers = builder, SharedBuffers()
        self._stream: Iterator[tuple[int, Built]] = iter(())

    def __getitem__(self, task: _Task) -> Any:
        if (worker := get_worker_info()) is None:
            return self._message(task, 1, for_sending=False)
        with _errors_made_sendable():
            message = self._message(task, worker.num_workers, for_sending=True)
            return self._buffers.put(task.buffer, message)

    def _message(self, task: _Task, stride: int, for_sending: bool) -> Any:
        """The batches, after the number of the first one's step."""
        if task.share is not None:
            batches = self._builder.batches(task.share.of_worker(task.step, stride), for_sending)
            self._stream = zip(count(task.step, stride), batches)
        built = dict(islice(self._stream, task.batches))
        return min(built, default=None), list(built.values())


def _init(worker_init_fn: Callable[[int], None], number: int) -> None:
    with _errors_made_sendable():
        worker_init_fn(number)


@contextmanager
def _errors_made_sendable() -> Iterator[None]:
    """torch sends an error's class to the main process, which waits for ever if that fails."""
    try:
        yield
    except Exception as error:
        # torch names its files in /dev/shm like this.
        if "</torch_" in str(error) and "No space left" in str(error):
            raise UsageError(f"A worker's batch does not fit in /dev/shm. {_SHM_FIX}") from error
        try:
            pickle.dumps(type(error))
        except (AttributeError, pickle.PicklingError):
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


def _unchanged(message: Any) -> Any:
    return message
