"""A test for leaks between packed samples that is safe to run on any model without being asked.

It looks for a gradient from one sample's outputs to another's tokens. Without a leak that gradient
is exactly zero, so rounding cannot get a sound model refused.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shardfmt.models.probe import Batch, Probe
from shardfmt.plan.layouts import Pack
from shardfmt.torch.attention import with_attention

_POSITIONS = [[0, 1, 0, 1, 2, 0, 1], [0, 1, 2, 3, 0, 1, 2]]
_SHAPE = len(_POSITIONS), len(_POSITIONS[0])
_WATCHED = 0, slice(2, 5)
"""A sample with a neighbour on either side."""


class CannotTell(Exception):
    """The model could not be run on made-up tokens."""


class LeakTrial:
    """Two short rows for a model, as its arguments: `packed` with positions, `unpacked` without."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.unpacked = {"input_ids": probe.tokens(*_SHAPE), **probe.without_cache}
        self.packed = self.unpacked | {"position_ids": torch.tensor(_POSITIONS, device="cpu")}

    def leaks(self, arguments: Batch) -> bool:
        gradient = self._gradient(arguments)
        gradient[_WATCHED] = 0
        return bool(gradient.any())

    def runs(self, arguments: Batch) -> bool:
        try:
            self._gradient(arguments)
        except CannotTell:
            return False
        return True

    def is_mended_by_mask(self) -> bool:
        layout = Pack(_SHAPE[1], attention="causal_mask", mask_dtype=self._probe.dtype)
        try:
            return not self.leaks(with_attention(self.packed, layout))
        except CannotTell:
            return False

    def _gradient(self, arguments: Batch) -> torch.Tensor:
        """Of the watched sample's outputs, for each token's embedding. No weight gets one."""
        probe, embedded = self._probe, []
        if probe.is_sharded:
            raise CannotTell("Its weights are spread over several devices.")
        if probe.embedding is None:
            raise CannotTell("It has no table of tokens.")

        def detach(module: torch.nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(probe.evaluating())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(probe.embedding.register_forward_hook(detach))
            if probe.device.type == "cuda" and probe.dtype == torch.float32:
                # Flash attention takes only 16 bits, which the trainer's autocast will give it.
                stack.enter_context(torch.autocast("cuda", torch.bfloat16))
            try:
                taken = {key: value for key, value in arguments.items() if probe.takes(key)}
                # Copies, since tensors that were made in inference mode can have no gradient.
                taken = tree_map_only(torch.Tensor, lambda t: t.to(probe.device, copy=True), taken)
                outputs = probe.model.forward(**taken)[0].reshape(*_SHAPE, -1)[_WATCHED].float()
                # A plain sum would be constant after a layer norm.
                total = (outputs * torch.rand_like(outputs)).sum()
                gradient = torch.autograd.grad(total, embedded[0])[0].reshape(*_SHAPE, -1)
            except Exception as error:  # Any model may be here, and fail in any way.
                raise CannotTell(f"{str(error).rstrip('.')}.") from error
        if not gradient.isfinite().all() or not gradient[_WATCHED].any():
            raise CannotTell("Its outputs have no usable gradient.")
        return gradient
