"""Calling a user's model on made-up tokens, and leaving no trace of it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardfmt.errors import UsageError
from shardfmt.torch.random_state import random_state_kept

Batch = dict[str, Any]


class Probe:
    """A model, and what is needed to call it: its arguments, its vocabulary and its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        # DDP's forward is a collective, and a compiled model would compile again for each shape.
        while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(
            model, "_orig_mod"
        ):
            model = getattr(model, "_orig_mod", None) or model.get_submodule("module")
        self.model = model
        self.config: Any = getattr(model, "config", None)
        self.parameters = inspect.signature(model.forward).parameters
        self.embedding = _token_embedding(model)
        weight = next((self.embedding or model).parameters(), torch.empty(0))
        self.device, self.dtype = weight.device, weight.dtype
        self.epsilon = torch.finfo(torch.float32).eps
        """Of the coarsest float that the model has computed with."""

    @property
    def padding_index(self) -> int | None:
        return self.embedding.padding_idx if self.embedding else None

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP, DeepSpeed or an offloading hook holds some of the weights elsewhere."""
        marks = ("device_mesh", "ds_id", "_fsdp_flattened", "_is_flat_param")
        return any(
            weight.is_meta or any(hasattr(weight, mark) for mark in marks)
            for weight in self.model.parameters()
        )

    @property
    def without_cache(self) -> Batch:
        """The argument that turns off the model's cache, if it has one."""
        return {"use_cache": False} if hasattr(self.config, "use_cache") else {}

    def takes(self, name: str) -> bool:
        parameters = self.parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def needs_only_tokens(self) -> bool:
        others = list(self.parameters.values())[1:]
        return all(
            p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in others
        )

    def tokens(self, *shape: int) -> torch.Tensor:
        """Ids from the middle of the vocabulary, since special ones lie at its ends."""
        size = self.embedding.num_embeddings if self.embedding else 16
        ids = torch.arange(size // 4, size - size // 4, device="cpu")
        ids = ids[ids != self.padding_index] if self.padding_index is not None else ids
        generator = torch.Generator().manual_seed(0)
        return ids[torch.randint(len(ids), shape, generator=generator, device="cpu")]

    def outputs(self, batch: Batch) -> torch.Tensor:
        """The model's first output, given those of the batch's keys that it takes."""
        moved = {
            k: v.to(self.device) if isinstance(v, torch.Tensor) else v for k, v in batch.items()
        }
        first = next(iter(self.parameters.values()))
        has_own_name = first.kind is first.POSITIONAL_OR_KEYWORD and first.name not in moved
        by_place = has_own_name and "input_ids" not in self.parameters
        leading = [moved.pop("input_ids")] if by_place else []
        found = self.model(*leading, **{k: v for k, v in moved.items() if self.takes(k)})
        while isinstance(found, Mapping | tuple | list) and found:
            found = next(iter(found.values() if isinstance(found, Mapping) else found))
        if not isinstance(found, torch.Tensor):
            raise UsageError(f"The model returns a {type(found).__name__}, with no tensor first.")
        return found.float().cpu()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        devices = [] if self.device.type == "cpu" else [self.device]
        kind = self.device.type if devices else "cuda"
        with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices, device_type=kind):
            undo.enter_context(random_state_kept())
            for module in self.model.modules():
                undo.callback(setattr, module, "training", module.training)
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_hook(self._note_precision))
                module.training = False
            yield

    def _note_precision(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        """The weights do not tell: autocast may be wrapped around `forward`."""
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return
        # A GPU may multiply in TF32, which has float16's digits.
        dtype = torch.float16 if output.is_cuda and output.dtype.itemsize > 2 else output.dtype
        self.epsilon = max(self.epsilon, torch.finfo(dtype).eps)


def _token_embedding(model: torch.nn.Module) -> torch.nn.Embedding | None:
    named: Callable[[], Any] = getattr(model, "get_input_embeddings", lambda: None)
    try:
        candidates = [named(), *model.modules()]
    except NotImplementedError:
        candidates = list(model.modules())
    return next((each for each in candidates if isinstance(each, torch.nn.Embedding)), None)
