"""An epoch number that reaches persistent DataLoader workers."""

from typing import Any

import torch
from torch.utils.data import get_worker_info


class SharedEpoch:
    def __init__(
        self, value: int = 0, shared: torch.Tensor | None = None, changes: int = 0
    ) -> None:
        self.value = value
        self.changes = changes
        """How often it has been set, so that a loader can tell that it was."""
        # A tensor stays shared on its way to a worker. Pickling and deepcopy give a private one.
        self._shared = torch.tensor(value, device="cpu") if shared is None else shared
        self._shared.share_memory_()  # type: ignore[no-untyped-call]
        self._has_served = False

    def set(self, value: int) -> None:
        self.value = value
        self.changes += 1
        self._shared.fill_(value)

    def for_pass(self) -> int:
        """A new worker goes by its own copy: the epoch may have been set since it began."""
        if get_worker_info() is None:
            return self.value
        is_new, self._has_served = not self._has_served, True
        return self.value if is_new else int(self._shared)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedEpoch, (self.value, self._shared, self.changes)
