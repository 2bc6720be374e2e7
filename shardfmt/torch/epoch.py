"""Epoch numbers: one that reaches persistent DataLoader workers, and the one Lightning is in."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

from shardfmt.integrations.autodetect import callers


class SharedEpoch:
    def __init__(
        self,
        value: int = 0,
        shared: torch.Tensor | None = None,
        changes: int = 0,
        followers: Iterable["SharedEpoch"] = (),
    ) -> None:
        self.value = value
        self.changes = changes
        """How often it has been set, so that a loader can tell that it was."""
        # A tensor stays shared on its way to a worker. Pickling and deepcopy give a private one.
        self._shared = torch.tensor(value, device="cpu") if shared is None else shared
        self._shared.share_memory_()  # type: ignore[no-untyped-call]
        self._has_served = False
        self._followers = WeakSet(followers)

    def follower(self) -> "SharedEpoch":
        """An epoch that is set whenever this one is, and can be set alone too."""
        self._followers.add(follower := SharedEpoch(self.value))
        return follower

    def set(self, value: int) -> None:
        self.value = value
        self.changes += 1
        self._shared.fill_(value)
        for follower in self._followers:
            follower.set(value)

    @property
    def latest(self) -> int:
        """As it was set last, in any process."""
        return int(self._shared)

    def for_pass(self) -> int:
        """A new worker goes by its own copy: the epoch may have been set since it began."""
        if get_worker_info() is None:
            return self.value
        is_new, self._has_served = not self._has_served, True
        return self.value if is_new else self.latest

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedEpoch, (self.value, self._shared, self.changes, list(self._followers))


class SamplerEpoch:
    """The `set_epoch` of a loader's sampler, which is the only one that Lightning calls."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch, self._lightnings = set_epoch, 0

    def __call__(self, epoch: int) -> None:
        if not any(frame.f_code.co_name == "_set_sampler_epoch" for frame in callers.frames()):
            self._set_epoch(epoch)
        # Fabric comes the same way, but with a count of its own passes that no checkpoint holds.
        elif callers.is_within(tuple(f"{name}loops.fit_loop" for name in callers.LIGHTNING)):
            self._lightnings = epoch

    def take_lightnings(self) -> int:
        """The training epoch that Lightning has named since the last call, or else 0."""
        epoch, self._lightnings = self._lightnings, 0
        return epoch
