"""Guarding a plain Trainer's run on our rows: its collator, its model and its checkpoints."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.releases import warn_if_untested
from shardfmt.integrations.autodetect.sharing import SampleOrder
from shardfmt.integrations.prepared import refuse_split_rows
from shardfmt.models.bounds import keep_samples_apart
from shardfmt.models.collator_check import CheckedCollator, object_to
from shardfmt.models.releases import attends_by_mask
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.torch.dataset import RankDataset

_guarded = weakref.WeakSet[Any]()


def check_collator(loader: Any, layout: Layout, is_strict: bool) -> None:
    """Once for each loader that Accelerate has prepared, before its workers start."""
    inner = loader.base_dataloader
    if layout is not None and not isinstance(inner.collate_fn, CheckedCollator):
        inner.collate_fn = CheckedCollator(inner.collate_fn, layout, is_strict)


def guard_trainer(
    loader: Any, dataset: RankDataset, order: Callable[[], SampleOrder], is_strict: bool = False
) -> None:
    """Once for each loader that a Trainer is about to train on or to evaluate.

    Args:
        is_strict: Whether a cache that is left on is an error in training, and not a warning.
    """
    if loader in _guarded or (trainer := callers.trainer()) is None:
        return
    layout, training = dataset._pipeline.layout, callers.running("_inner_training_loop")
    if callers.running("evaluation_loop"):
        hooks = keep_samples_apart(trainer.model, layout, turns_cache_off=False)
        weakref.finalize(loader, hooks.close)
    elif training and training.f_locals.get("train_dataloader") is loader:
        from shardfmt.integrations.autodetect.trainer_checkpoints import PlainTrainerRun
        from shardfmt.integrations.trainer_state import add_callback

        add_callback(trainer, PlainTrainerRun(loader, dataset, order))
    else:
        return
    _guarded.add(loader)
    warn_if_untested("transformers", "accelerate")
    refuse_split_rows(trainer.accelerator, layout)
    if isinstance(layout, Pack):
        _check_caches(trainer.model, loader, is_strict)


def _check_caches(model: torch.nn.Module, loader: Any, is_strict: bool) -> None:
    """Trainer turns off the cache of the model that it was made with, but of none inside or later.

    Only a call shows whether the cache is used: a wrapper or `compute_loss` may turn it off too.
    Kernels that take bounds, and no mask, obey them with or without a cache.
    """
    for module in model.modules():
        is_cached = getattr(getattr(module, "config", None), "use_cache", False)
        if hasattr(module, "base_model") and attends_by_mask(module) and is_cached:
            weakref.finalize(loader, _CacheCheck(module, is_strict).handle.remove)


class _CacheCheck:
    """A forward hook that leaves once it has seen packed rows."""

    def __init__(self, module: torch.nn.Module, is_strict: bool) -> None:
        self._is_strict = is_strict
        self.handle = module.register_forward_hook(self, with_kwargs=True)

    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        inputs = dict(zip(inspect.signature(module.forward).parameters, args, strict=False))
        positions, mask = ((inputs | kwargs).get(k) for k in ("position_ids", "attention_mask"))
        if positions is None or (positions.diff() == 1).all():
            return
        self.handle.remove()
        values = output.values() if isinstance(output, Mapping) else output
        is_cached = isinstance(output, Mapping | tuple) and any(
            hasattr(each, "get_seq_length") for each in values
        )
        if mask is None and is_cached:
            object_to(
                "The model's cache is on, so packed samples attend to each other. Trainer does not "
                "turn it off in a wrapped model, or one from model_init. Where you make the "
                "Hugging Face model, set model.config.use_cache = False, and leave use_cache out "
                "of TrainingArguments.",
                # An evaluation should not end a run whose training is right.
                self._is_strict and torch.is_grad_enabled(),
            )
