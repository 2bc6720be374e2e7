"""Guarding a view that Trainer reads through another dataset, or through a loader of the user's.

Such a view must not take Trainer's epoch unasked: a `Subset` would hold other samples in each
epoch, and a split made with it would train on its own validation samples.
"""

import warnings
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from shardfmt.batch.cursor import Cursor
from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.sharing import trainers_purpose
from shardfmt.models.bounds import keep_samples_apart, needs_given_bounds
from shardfmt.torch.attention import has_bounds
from shardfmt.torch.dataset import RankDataset

_CAUSE = "Trainer reads this view inside another dataset, or in a loader that it has not prepared"
_INSTEAD = (
    "Give Trainer the view itself. To join datasets, use shardfmt.Mix, and to split one, "
    "convert(..., validation=)."
)
_guarded_models = weakref.WeakSet[Any]()


class WrappedUse:
    """Warns of what such a view cannot do, and hands Trainer's model the bounds of its rows."""

    def __init__(self, dataset: RankDataset) -> None:
        pipeline, is_seeded = dataset._pipeline, dataset._transform.seed is not None
        self._layout = pipeline.layout
        self._varies_by_epoch = pipeline.identity.shuffle or pipeline.is_mix or is_seeded
        self._said: set[str] = set()

    def check(self, cursor: Cursor, has_filler: bool) -> None:
        """Call it wherever rows are read by no loader that Accelerate has prepared."""
        is_stuck = self._varies_by_epoch and not cursor.was_set
        if not (is_stuck or has_filler or has_bounds(self._layout)):
            return
        if (purpose := trainers_purpose()[0]) == "unknown":
            return
        trainer = callers.trainer()
        if has_bounds(self._layout) and trainer.model not in _guarded_models:
            self._guard_model(trainer, purpose == "training")
        if purpose == "training" and is_stuck and trainer.state.num_train_epochs > 1:
            self._say("every epoch gets the rows, the order and the seeds of epoch 0")
        if has_filler:
            self._say("its filler rows count as samples, and may move a loss or a metric")

    def _guard_model(self, trainer: Any, is_training: bool) -> None:
        rows = trainer.args.train_batch_size if is_training else trainer.args.eval_batch_size
        if get_worker_info() is None:
            hooks = keep_samples_apart(trainer.model, self._layout, turns_cache_off=False)
            hooks.callback(_guarded_models.discard, trainer.model)
            weakref.finalize(trainer, hooks.close)
        elif needs_given_bounds(trainer.model, rows):  # A forked worker has only a copy to hook.
            raise UsageError(
                f"{_CAUSE}, and in a worker. The model's kernels cannot be given the bounds of "
                f"packed samples from there, so those would attend to each other. {_INSTEAD}"
            )
        _guarded_models.add(trainer.model)

    def _say(self, effect: str) -> None:
        if effect not in self._said:
            self._said.add(effect)
            warnings.warn(f"{_CAUSE}, so {effect}. {_INSTEAD}", stacklevel=5)
