"""Making Trainer's evaluation of a view on several processes equal to that on one.

Trainer gathers a step's outputs from all ranks, and cuts off what lies beyond the last real row.
It gives each row its batch's loss, and cuts those alike. That is exact if filler is in no batch
with real rows, and each batch's loss is a mean over that batch alone.
"""

from functools import partial
from typing import Any

from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.sharing import Sharing


def keep_filler_out(loader: Any, sharing: Sharing) -> None:
    """For the rest of this pass over `loader`. It may be called more than once."""
    if (trainer := callers.trainer()) is None:
        return
    accelerator = trainer.accelerator
    # Trainer itself sets `gather_function` back after each evaluation.
    if trainer.gather_function == accelerator.gather:  # Seq2SeqTrainer's, which cuts nothing off.
        trainer.gather_function = accelerator.gather_for_metrics
    if not sharing.takes_short_batches or sharing.ranks == 1:
        return
    if not isinstance(trainer.gather_function, _EvenGather):
        trainer.gather_function = _EvenGather(accelerator, trainer.gather_function)
    if not isinstance(trainer.prediction_step, _OwnMeanStep):
        trainer.prediction_step = _OwnMeanStep(trainer)
    trainer.prediction_step.loader = loader


class _EvenGather:
    """Pads the outputs of a last batch that is short of its filler. The padding is cut off."""

    def __init__(self, accelerator: Any, gather: Any) -> None:
        self._accelerator, self._gather = accelerator, gather

    def __call__(self, outputs: Any) -> Any:
        from accelerate.utils import recursively_apply

        if self._accelerator.gradient_state.end_of_dataloader:
            pad = partial(self._accelerator.pad_across_processes, dim=0)
            outputs = recursively_apply(pad, outputs)
        return self._gather(outputs)


class _OwnMeanStep:
    """A `prediction_step` that divides by its own labels and not by all ranks', for one pass."""

    loader: Any

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._step = trainer, trainer.prediction_step
        self._was_replaced = "prediction_step" in vars(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        settings, state = self._trainer.args, self._trainer.accelerator.gradient_state
        is_ours = state.active_dataloader is self.loader  # Not if that pass was broken off.
        if not is_ours or state.end_of_dataloader:
            self._leave()
        asked = settings.average_tokens_across_devices
        settings.average_tokens_across_devices = asked and not is_ours
        try:
            return self._step(*args, **kwargs)
        finally:
            settings.average_tokens_across_devices = asked

    def _leave(self) -> None:
        if self._was_replaced:
            self._trainer.prediction_step = self._step
        else:
            del self._trainer.prediction_step
