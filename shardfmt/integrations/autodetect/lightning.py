"""Following Lightning without `LightningCallback`: its epochs, its stops and its checkpoints."""

import weakref
from collections.abc import Callable
from typing import Any

from shardfmt.batch.cursor import Cursor
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.releases import warn_if_untested
from shardfmt.integrations.lightning import ResumingCallback, settle_epoch
from shardfmt.torch.loader import BatchIterator, BatchLoader

_FIT_LOOP = tuple(f"{name}loops.fit_loop" for name in callers.LIGHTNING)


def join_lightning(loader: BatchLoader) -> None:
    """Add the callback that resumes exactly, if a fit loop is setting up `loader` and has none."""
    loop = next(
        (each for each, name in callers.methods_in(_FIT_LOOP) if name == "setup_data"), None
    )
    if loop is None or any(isinstance(each, ResumingCallback) for each in loop.trainer.callbacks):
        return
    warn_if_untested(type(loop).__module__.partition(".")[0])
    if loop._combined_loader is None or loader not in loop._combined_loader.flattened:
        return
    callback, others = ResumingCallback(), loop.trainer.callbacks
    # It comes first, but the learning-rate finder looks for its own callback in that place.
    place = sum(type(each).__name__ == "_LRCallback" for each in others[:1])
    loop.trainer.callbacks = [*others[:place], callback, *others[place:]]
    # The callback has missed the loading of a checkpoint, which the loop may have taken up already.
    if states := loop._combined_loader_states_to_load:
        restored = loop.state_dict()
        restored["state_dict"]["combined_loader"] = states
        settle_epoch(restored)
        loop.load_state_dict(restored)
    else:
        checkpoint = loop.trainer._checkpoint_connector._loaded_checkpoint
        callback.on_load_checkpoint(loop.trainer, loop.trainer.lightning_module, checkpoint)


class SamplerEpoch:
    """The `set_epoch` of a loader's sampler. From Lightning, it only ever moves the loader on."""

    def __init__(self, set_epoch: Callable[[int], None], cursor: Cursor) -> None:
        self._set_epoch, self._cursor = set_epoch, cursor
        self._newest_pass: weakref.ref[BatchIterator] | None = None

    def note_pass(self, batches: BatchIterator) -> None:
        self._newest_pass = weakref.ref(batches)

    def __call__(self, epoch: int) -> None:
        if callers.running("_set_sampler_epoch") is None:
            self._set_epoch(epoch)
        # Fabric comes the same way, but with a count of its own passes that no checkpoint holds.
        elif callers.is_within(_FIT_LOOP):
            self._move_on_to(epoch)

    def _move_on_to(self, epoch: int) -> None:
        """Lightning may have cut an epoch short, or resumed from the end of one."""
        if epoch <= self._cursor.epoch:
            return
        self._cursor.set_epoch(epoch)
        # On resuming, Lightning starts the pass before it names the epoch.
        batches = self._newest_pass() if self._newest_pass else None
        if batches is not None and not batches.has_yielded:
            batches.restart()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_newest_pass": None}
