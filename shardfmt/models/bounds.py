"""Handing a Hugging Face model's kernels the bounds of packed samples, or refusing the model.

A trainer may strip, split or wrap a batch on its way to the model. So the bounds are added at the
last moment, by hooks on the model's *backbone*: the stack of layers, such as `LlamaModel`.

| The backbone has | It gets |
|---|---|
| Eager, SDPA or flex attention | No cache, so that transformers masks by `position_ids`. |
| Flash attention, or a kernel of the user's | `cu_seq_lens_q` and the three that go with it. |
| Recurrent or convolutional layers | Those and `seq_idx`, with all rows joined into one. |
"""

import inspect
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardfmt.errors import UsageError
from shardfmt.models.leaks import CannotTell, LeakTrial
from shardfmt.models.probe import Batch, Probe
from shardfmt.models.releases import attends_by_mask, outdated_library
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.torch.attention import MEANT_TO_MIX, flash_bounds, has_bounds, sample_starts

_OWN_BOUNDS = ("segment_ids", "cu_seqlens")
"""A backbone that names one of these may keep the samples apart without `position_ids`."""
_USE_MASK = 'Use Pack(..., attention="causal_mask"), or "bidirectional_mask" for an encoder.'
_USE_PAD = "Give each sample a row with Pad(group_by_length=True)."


def keep_samples_apart(
    model: torch.nn.Module, layout: Layout, *, turns_cache_off: bool = True
) -> ExitStack:
    """Hook each Hugging Face backbone inside `model`, until the result is closed.

    The hooks leave alone any call whose rows are not packed, as in generation.
    """
    hooks = ExitStack()
    if isinstance(layout, Pack) and has_bounds(layout):
        for backbone in _backbones(model):
            bounds = _Bounds(backbone, layout.seq_len, turns_cache_off)
            if bounds.has_work:
                before = backbone.register_forward_pre_hook(bounds.before, with_kwargs=True)
                hooks.enter_context(before)
            if bounds.is_recurrent:
                hooks.enter_context(backbone.register_forward_hook(bounds.after))
    return hooks


def needs_given_bounds(model: torch.nn.Module, rows: int) -> bool:
    """Whether a kernel inside `model` cannot find the bounds of so many rows from positions."""
    return any(
        _is_recurrent(backbone) or (rows > 1 and not attends_by_mask(backbone))
        for backbone in _backbones(model)
    )


def _backbones(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The Hugging Face models that take tokens, and hold no other such model."""
    readers = [
        module
        for module in model.modules()
        if hasattr(module, "base_model_prefix")
        and "input_ids" in inspect.signature(module.forward).parameters
    ]
    return [each for each in readers if sum(inner in readers for inner in each.modules()) == 1]


class _Bounds:
    """The hooks of one backbone. It is tried once, and refused at its first packed batch."""

    def __init__(self, backbone: Any, width: int, turns_cache_off: bool) -> None:
        probe = Probe(backbone)
        self._names, self._width = list(probe.parameters), width
        self._own_bounds = [key for key in _OWN_BOUNDS if key in self._names]
        self._takes_bounds = probe.takes("cu_seq_lens_q")
        self._turns_cache_off = turns_cache_off and probe.takes("use_cache")
        self.is_recurrent = _is_recurrent(backbone)
        self._needs_bounds = self.is_recurrent or not attends_by_mask(backbone)
        self._shapes: dict[int, torch.Size] = {}
        """Of the batch whose rows were joined. `DataParallel` calls several replicas at once."""
        self._fault = self._find_fault(probe)
        self.has_work = self._needs_bounds or self._turns_cache_off or self._fault is not None

    def before(self, backbone: Any, args: tuple[Any, ...], kwargs: Batch) -> Any:
        call = dict(zip(self._names, args, strict=False)) | kwargs
        asked = call.get("use_cache")
        is_cached = getattr(backbone.config, "use_cache", False) if asked is None else asked
        has_flat_mask = getattr(call.get("attention_mask"), "ndim", 0) == 2
        may_leak = has_flat_mask or (is_cached and self._turns_cache_off)
        # Before any look at the values, which would wait for the GPU and break a compiled graph.
        if not (self._needs_bounds or self._fault or may_leak) or not self._is_packed(call):
            return None
        if has_flat_mask:  # It would hide the bounds, and padding is a segment of its own anyway.
            call["attention_mask"] = None
        has_own = (call.get(key) is not None for key in {"attention_mask", *self._own_bounds})
        if self._fault and (self.is_recurrent or not any(has_own)):
            raise UsageError(self._fault)
        if self.is_recurrent:
            if call.get("position_ids") is None:
                raise UsageError(
                    f"{type(backbone).__name__} is not given position_ids, from which its "
                    f"recurrent layers would get their bounds. {_USE_PAD} {MEANT_TO_MIX}"
                )
            self._shapes[id(backbone)] = call["position_ids"].shape
        return (), self._with_bounds(call) | ({"use_cache": False} if self._turns_cache_off else {})

    def after(self, backbone: Any, args: tuple[Any, ...], output: Any) -> Any:
        """Cut the one row that a recurrent model got into the batch's rows again."""
        shape = self._shapes.pop(id(backbone), None)
        return output if shape is None else _reshaped(output, (1, shape.numel()), shape)

    def _is_packed(self, call: Batch) -> bool:
        if any(hasattr(value, "get_seq_length") for value in call.values()):  # It is generating.
            return False
        positions, mask = call.get("position_ids"), call.get("attention_mask")
        is_padded = isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask.all()
        if positions is None:  # A backbone that has no use for positions may never be given them.
            tokens = call.get("input_ids")
            is_full_width = tokens is not None and tokens.shape[-1] == self._width
            is_ours = is_full_width or (torch.is_grad_enabled() and not is_padded)
            return "position_ids" not in self._names and is_ours
        if positions.ndim != 2:
            return False
        if is_padded:
            return _restarts_in_view(positions, mask)
        # Stored positions may run on from one sample into the next, which only given bounds show.
        return call.get("cu_seq_lens_q") is not None or bool(sample_starts(positions)[:, 1:].any())

    def _with_bounds(self, call: Batch) -> Batch:
        positions, mask = call.get("position_ids"), call.get("attention_mask")
        if not (self._needs_bounds and self._takes_bounds) or positions is None:
            return call
        if getattr(mask, "ndim", 2) != 2:
            if self.is_recurrent:
                raise UsageError(
                    "A 4D mask does not keep packed samples apart in this model's recurrent "
                    "layers. Leave out Pack's attention, and they get their bounds."
                )
            return call
        call = call | {"attention_mask": None}
        if call.get("cu_seq_lens_q") is None:
            call |= flash_bounds(sample_starts(positions))
        if self.is_recurrent:  # Their kernels take bounds only for a batch of one row.
            call = _reshaped(call, positions.shape, (1, positions.numel()))
            call["seq_idx"] = torch.repeat_interleave(call["cu_seq_lens_q"].diff()).int()[None]
        return call

    def _find_fault(self, probe: Probe) -> str | None:
        """Why the backbone lets packed samples see each other, and what to do instead."""
        name = type(probe.model).__name__
        leak = f"{name} lets packed samples attend to each other."
        if outdated := outdated_library(probe.model):
            return f"{leak} {outdated}\nUpgrade it, or pass a mask. {_USE_MASK}"
        trial = LeakTrial(probe)
        try:
            leaks = trial.leaks(self._with_bounds(trial.packed))
        except CannotTell as error:
            if self.is_recurrent and trial.runs(trial.unpacked):  # So its kernels refuse bounds.
                return f"{name} cannot keep packed samples apart here: {error}\n{_USE_PAD}"
            leaks = "position_ids" not in self._names
            if self.is_recurrent and not leaks:
                warnings.warn(
                    f"{name} gets the bounds of packed samples, but not all recurrent layers obey "
                    f"them, and it could not be tried: {error} Train a small model of its kind "
                    "on one device first, which is refused if it leaks.",
                    stacklevel=2,
                )
        if not leaks:
            return None
        is_mendable = not self.is_recurrent and trial.is_mended_by_mask()
        return f"{leak}\n{_USE_MASK if is_mendable else _USE_PAD} {MEANT_TO_MIX}"


def _restarts_in_view(positions: torch.Tensor, mask: Any) -> bool:
    """Whether a row's positions start again among the tokens that a 2D mask shows."""
    if positions.shape != mask.shape:
        return False
    shown = mask != 0
    first = positions.gather(1, shown.int().argmax(1, keepdim=True))
    return bool(((shown & (positions <= first)).sum(1) > 1).any())


def _is_recurrent(backbone: Any) -> bool:
    """Whether tokens meet elsewhere than in attention, as in Mamba, Qwen3-Next and LFM2."""
    kinds = getattr(backbone.config, "layer_types", None) or ()
    has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in backbone.modules())
    return has_convolution or "linear_attention" in kinds


def _reshaped(values: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """With other rows and tokens in each tensor that has the `old` ones."""

    def reshape(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(*new, *tensor.shape[2:]) if tensor.shape[:2] == old else tensor

    return tree_map_only(torch.Tensor, reshape, values)
