"""Following Lightning's epochs, which it tells only to a loader's sampler."""

import weakref
from collections.abc import Callable
from typing import Any

from shardfmt.batch.cursor import Cursor
from shardfmt.integrations.autodetect import callers
from shardfmt.torch.loader import BatchIterator


class SamplerEpoch:
    """The `set_epoch` of a loader's sampler. From Lightning, it only ever moves the loader on."""

    def __init__(self, set_epoch: Callable[[int], None], cursor: Cursor) -> None:
        self._set_epoch, self._cursor = set_epoch, cursor
        self._newest_pass: weakref.ref[BatchIterator] | None = None

    def note_pass(self, batches: BatchIterator) -> None:
        self._newest_pass = weakref.ref(batches)

    def __call__(self, epoch: int) -> None:
        if not any(frame.f_code.co_name == "_set_sampler_epoch" for frame in callers.frames()):
            self._set_epoch(epoch)
        # Fabric comes the same way, but with a count of its own passes that no checkpoint holds.
        elif callers.is_within(tuple(f"{name}loops.fit_loop" for name in callers.LIGHTNING)):
            self._move_on_to(epoch)

    def _move_on_to(self, epoch: int) -> None:
        """Lightning may have cut an epoch short, or resumed from the end of one."""
        if epoch <= self._cursor.epoch:
            return
        self._cursor.set_epoch(epoch)
        # On resuming, Lightning starts the pass before it names the epoch.
        batches = self._newest_pass and self._newest_pass()
        if batches is not None and not batches.has_yielded:
            batches.restart()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_newest_pass": None}
