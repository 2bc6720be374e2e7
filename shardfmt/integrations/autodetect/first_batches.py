"""Watching a trainer's first batches for what would spoil a layout's rows without a word."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from shardfmt.integrations.autodetect import callers
from shardfmt.models.collator_check import CheckedCollator, object_to
from shardfmt.plan.layouts import Layout, Pack

_MASKED_KERNELS = ("eager", "sdpa", "flex_attention")


def watch_loader(loader: Any, layout: Layout, is_strict: bool) -> None:
    """Once for each loader that Accelerate has prepared, before its workers start."""
    inner = loader.base_dataloader
    if layout is not None and not isinstance(inner.collate_fn, CheckedCollator):
        inner.collate_fn = CheckedCollator(inner.collate_fn, layout, is_strict)
        watch_cache(loader, layout, is_strict)


def watch_cache(loader: Any, layout: Layout, is_strict: bool) -> None:
    """Trainer turns off the cache of the model that it was made with, but of none inside or later.

    Only a call shows whether the cache is used: a wrapper or `compute_loss` may turn it off too.
    """
    trainer = callers.trainer() if isinstance(layout, Pack) else None
    for module in trainer.model.modules() if trainer else ():
        config = getattr(module, "config", None)
        # Flash attention reads the bounds from the positions, with or without a cache.
        is_masked = getattr(config, "_attn_implementation", None) in _MASKED_KERNELS
        if hasattr(module, "base_model") and is_masked and getattr(config, "use_cache", False):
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
