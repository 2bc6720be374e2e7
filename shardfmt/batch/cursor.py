"""Where a reader stands: the epoch and position of its next pass, and how far its passes are."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any
from weakref import WeakSet

from shardfmt.plan.cluster import Share
from shardfmt.plan.history import Position

# A freed number's memory would be given to another, while a child process may still use it.
_KEPT: list[c_int64] = []


@dataclass(eq=False)
class Pass:
    """One iteration over the rest of an epoch. It counts its own batches."""

    start: Position
    share: Share
    moves: int
    """How often its cursor had been moved when the pass last looked."""
    done: int = 0
    """The batches that the consumer has received. Those built ahead do not count."""
    is_open: bool = True

    @property
    def is_under_way(self) -> bool:
        return self.is_open and self.done < self.share.deal.steps

    def is_ahead_of(self, other: "Pass") -> bool:
        """Whether `other` has taken only a first batch, or none that this pass has not."""
        return other.done <= (self.done if other.start == self.start else 1)


class Cursor:
    """The epoch and position of a dataset, a loader or a view.

    A dataset's cursor leads. Each of its loaders and views has a follower, which takes the epoch
    that is set on the leader, and can also move alone. A loader reports its passes:

    1. It calls `begin` with the share from `start`.
    2. It calls `advance` for each batch. After the last one, `start` is the next epoch.
    3. It calls `finish` when the consumer has seen the end, or `abandon` if the consumer leaves.

    No pass moves another. Only `skip` does, and a pass that `has_moved` must begin again.
    """

    def __init__(self, leader: "Cursor | None" = None) -> None:
        self._leader = leader
        self._followers = WeakSet[Cursor]()
        self._reached = Position(leader.epoch if leader else 0)
        """Where the last whole pass, or a loaded state, has left the cursor."""
        self._chosen: int | None = None
        """The epoch that was asked for, until a pass has completed it."""
        self._passes: list[Pass] = []
        """The pass that yielded last, after the open ones that yielded before it."""
        self._moves = 0
        self._skipped = range(0)
        """The epochs whose ends `skip` has passed, until the next batch is delivered."""
        self._is_next_pass_skipped = False
        self._setter: Cursor | None = None
        self._shared_epoch = _shared_number(self.epoch)
        self.was_set = False
        self.has_served_worker = False
        """Whether a pass has begun in this worker since it got its copy of the cursor."""
        if leader:
            leader._followers.add(self)

    def follower(self) -> "Cursor":
        return type(self)(self)

    @property
    def start(self) -> Position:
        """Where the next pass begins. Naming the epoch of a loaded state keeps its place."""
        if self._chosen is None or self._chosen == self._reached.epoch:
            return self._reached
        return self._reached.at_epoch(self._chosen)

    @property
    def epoch(self) -> int:
        return self.start.epoch

    @property
    def position(self) -> Position:
        """What a state saves: the place after the last batch, unless another was chosen since."""
        if self._passes:
            last = self._passes[-1]
            if last.is_under_way or self._chosen is None or last.start == self.start:
                return last.share.position_after(last.done)
        return self.start

    @property
    def gave_last_batch(self) -> bool:
        """Whether the batch that was delivered last was the last of its pass."""
        return any(each.done == each.share.deal.steps for each in self._passes[-1:])

    @property
    def latest_epoch(self) -> int:
        """The epoch as it was set last, in this process or in the one that started it."""
        return self._shared_epoch.value

    def epoch_for_pass(self, in_worker: bool) -> int:
        """The epoch of a pass that begins now, in a loader that is not ours.

        A new worker goes by its own copy, since the epoch may have been set again while the worker
        was starting. A persistent worker's later passes go by the main process.
        """
        if not in_worker:
            return self.epoch
        has_served, self.has_served_worker = self.has_served_worker, True
        return self.latest_epoch if has_served else self.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that begin from now on, here and in the followers.

        A loop that counts its own epochs may name one that was just skipped. Its pass is empty.
        """
        self._is_next_pass_skipped = epoch in self._skipped
        self._chosen = self._reached.epoch if self._is_next_pass_skipped else epoch
        self._shared_epoch.value = epoch
        self.was_set, self.has_served_worker = True, False
        for follower in self._followers:
            if self._setter in (None, follower) or not follower._is_within_epoch():
                follower.set_epoch(epoch)

    @contextmanager
    def set_by(self, follower: "Cursor") -> Iterator[None]:
        """In this block, `set_epoch` spares other followers that are in the middle of an epoch."""
        self._setter = follower
        try:
            yield
        finally:
            self._setter = None

    def load(self, position: Position) -> None:
        self._reached, self._chosen, self._passes = position, position.epoch, []
        self._skipped, self._is_next_pass_skipped = range(0), False

    def skip(self, position: Position) -> None:
        """Like `load`, but the open passes go on from there too."""
        first = self._skipped.start if self._skipped else self.position.epoch
        self._reached, self._chosen, self._passes = position, position.epoch, []
        self._skipped = range(first, position.epoch)
        self._moves += 1

    def begin(self, share: Share) -> Pass | None:
        """None for the pass of an epoch that was skipped."""
        is_skipped, self._is_next_pass_skipped = self._is_next_pass_skipped, False
        return None if is_skipped else Pass(self.start, share, self._moves)

    def has_moved(self, current: Pass) -> bool:
        """Whether the pass's next batch is no longer the one that follows its last."""
        return current.moves != self._moves

    def advance(self, current: Pass) -> None:
        if not self._passes or self._passes[-1] is not current:
            earlier = [each for each in self._passes if each.is_open and each is not current]
            self._passes, self._skipped = [*earlier, current], range(0)
        current.done += 1
        # A loop over exactly len() batches never asks for more, so this cannot wait for `finish`.
        if current.done == current.share.deal.steps:
            self._complete(current)

    def finish(self, current: Pass) -> None:
        current.is_open = False
        if not current.share.deal.steps:  # As after loading the end of an epoch.
            self._complete(current)
        if self._passes and self._passes[-1] is current:
            self._passes = []

    def abandon(self, current: Pass) -> None:
        """A look at a few batches leaves the position to the pass that it interrupted."""
        current.is_open = False
        if self._passes and self._passes[-1] is current:
            interrupted = [each for each in self._passes if each.is_open]
            if interrupted and interrupted[-1].is_ahead_of(current):
                self._passes = interrupted

    def _complete(self, current: Pass) -> None:
        """Move to the next epoch, unless another place was chosen while the pass ran."""
        if self._chosen is None or current.start == self.start:
            end = current.share.position_after(current.share.deal.steps)
            self._reached, self._chosen = end.at_epoch(end.epoch + 1), None

    def _is_within_epoch(self) -> bool:
        return bool(self.start.progress) or any(each.is_under_way for each in self._passes)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process shares the epoch with this one. Any other copy has its own."""
        return vars(self) | {
            "_followers": None,
            "_passes": [replace(each, is_open=False) for each in self._passes[-1:]],
            "_shared_epoch": self._shared_epoch if get_spawning_popen() else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _followers=WeakSet())
        if self._shared_epoch is None:
            self._shared_epoch = _shared_number(self.epoch)
        if self._leader:
            self._leader._followers.add(self)


class StepCursor(Cursor):
    """The one position of a run by steps. Every pass goes on from there. It has no epochs."""

    @property
    def start(self) -> Position:
        return self.position

    @property
    def position(self) -> Position:
        if not self._passes:
            return self._reached
        return self._passes[-1].share.position_after(self._passes[-1].done)

    def set_epoch(self, epoch: int) -> None:
        """It moves nothing. A loader that is not ours learns from it that the run is over."""
        self._shared_epoch.value = epoch

    def load(self, position: Position) -> None:
        self.skip(position)

    def advance(self, current: Pass) -> None:
        current.done += 1
        current.moves = self._moves = self._moves + 1
        self._passes = [current]

    def finish(self, current: Pass) -> None:
        current.is_open = False

    abandon = finish


def _shared_number(value: int) -> c_int64:
    """A number that child processes share. It moves to a temporary file if /dev/shm is full."""
    try:
        _KEPT.append(number := RawValue(c_int64, value))
        return number
    except OSError:  # Without /dev/shm no workers can start, so nobody needs to share it.
        return c_int64(value)
