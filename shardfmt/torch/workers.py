"""Building batches in worker processes, by way of a torch `DataLoader`.

The rank reads, and sends each worker the rows of its next batches. So nothing is read twice, and
workers keep no epoch or position that could go stale, whether they persist or not.
"""

import errno
import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Pack
from shardfmt.read.memory import reuse_freed_memory
from shardfmt.storage.activity import Activity
from shardfmt.torch.batches import BatchBuilder, Built, Made, Parcel, delivered
from shardfmt.torch.shared_memory import SharedBuffers

# A message from a worker costs as much as building several batches of tokens.
_MESSAGE_TOKENS, _MOST_BATCHES_A_MESSAGE = 2**17, 16
_SHM_FIX = "Free or enlarge it (in Docker, with --shm-size), or pass num_workers=0."


class WorkerPool:
    """Worker processes that build the batches of one pass at a time.

    The rank reads the blocks and sends each worker its rows. That costs a copy, but no block is
    read twice. After any error the workers are started anew.

    Args:
        settings: Arguments for torch's `DataLoader`. With no workers, it only pins the batches.
    """

    def __init__(self, builder: BatchBuilder, settings: dict[str, Any]) -> None:
        self._builder, self._settings = builder, settings
        reuse_freed_memory()  # This process makes a copy of every batch that arrives.
        buffers = SharedBuffers()
        self._tasks = _Tasks(buffers, settings["num_workers"], settings["prefetch_factor"] or 1)
        self._worker = _Worker(builder, buffers)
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
        set_tasks = partial(self._tasks.start, self._builder, share, self._batches_a_message(share))
        if self._messages is not None:
            set_tasks()
            self._wake()
        if self._messages is None:
            set_tasks()
            self._start()
        return self._in_order(ticket)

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

    def _in_order(self, ticket: object) -> Generator[Built, None, None]:
        tasks, has_failed = self._tasks, False
        try:
            for expected in count():
                if self._serving is not ticket:
                    return
                has_failed = True
                if (reply := next(self._messages, None)) is None:
                    tasks.raise_any_error()
                    has_failed = False
                    return
                number, made, counts = reply
                if number != expected:
                    raise RuntimeError(f"A worker answered task {number} in place of {expected}.")
                has_failed = False
                tasks.activity.count(**counts)
                for batch, failures in made:
                    if self._serving is not ticket:
                        return
                    yield delivered(batch, failures, tasks.activity)
        finally:
            if self._serving is ticket:
                self._serving = None
                tasks.close()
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
    """Asks a worker for one message of batches."""

    number: int
    batches: int
    buffer: int
    """The shared buffer that brings the parcel, and takes the batches back."""
    parcel: Parcel | None
    """The rows for this and the worker's next tasks; None if an earlier task has brought them."""


class _Tasks(Sampler[_Task]):
    """Reads a share as torch asks for tasks, which it hands to its workers in turn."""

    activity: Activity

    def __init__(self, buffers: SharedBuffers, workers: int, prefetch_factor: int) -> None:
        self._buffers, self._is_sending, self._workers = buffers, workers > 0, max(1, workers)
        # torch has at most this many tasks under way, so a buffer is read before it is used again.
        self._buffers_in_use = self._workers * prefetch_factor
        self._coming: Generator[_Task, None, None] | None = None
        self._error: Exception | None = None

    def start(self, builder: BatchBuilder, share: Share, batches_a_task: int) -> None:
        """Nothing is read, and so no thread runs, until torch has started the workers."""
        self.close()
        self.activity = Activity()
        self._coming = self._tasks(builder.parcels(share, self.activity), batches_a_task)

    def __iter__(self) -> Iterator[_Task]:
        return self._coming or iter(())

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error  # `close` then lets go of it.

    def close(self) -> None:
        coming, self._coming, self._error = self._coming, None, None
        if coming is not None:
            coming.close()

    def _tasks(
        self, parcels: Generator[Parcel, None, None], batches_a_task: int
    ) -> Generator[_Task, None, None]:
        """A worker gets its part of a parcel at once: that is cheaper, and lets it read ahead."""
        numbers = count()
        try:
            for parcel in parcels:
                task_of_batch = np.arange(len(parcel.sizes)) // batches_a_task
                for task, batches in enumerate(np.bincount(task_of_batch).tolist()):
                    number, part = next(numbers), None
                    buffer = number % self._buffers_in_use
                    if task < self._workers:
                        part = parcel.part(np.flatnonzero(task_of_batch % self._workers == task))
                        part = self._buffers.put(buffer, part) if self._is_sending else part
                    yield _Task(number, batches, buffer, part)
                del parcel  # So that a window goes with its last batch.
        except Exception as error:  # It waits until the batches before it have been delivered.
            self._error = error
        finally:
            parcels.close()


class _Worker(Dataset[Any]):
    """What runs in a worker. It answers a task with a number, the batches and their counts."""

    _activity: Activity

    def __init__(self, builder: BatchBuilder, buffers: SharedBuffers) -> None:
        self._builder, self._buffers = builder, buffers
        self._made: Iterator[Made] = iter(())
        self._numbers: Iterator[int] = iter(())
        """Of the tasks that the batches in `_made` are meant for."""

    def __getitem__(self, task: _Task) -> Any:
        if (worker := get_worker_info()) is None:
            return self._reply(task, 1, for_sending=False)
        with _errors_made_sendable():
            reply = self._reply(task, worker.num_workers, for_sending=True)
            return self._buffers.put(task.buffer, reply)

    def _reply(self, task: _Task, workers: int, for_sending: bool) -> Any:
        if task.parcel is not None:
            self._activity, self._numbers = Activity(), count(task.number, workers)
            self._made = self._builder.made(task.parcel, self._activity, for_sending)
        made = list(islice(self._made, task.batches))
        return next(self._numbers), made, self._activity.take_counts() or {}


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
