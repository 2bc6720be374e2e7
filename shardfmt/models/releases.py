"""Which releases of other libraries keep packed samples apart."""

import re
import sys

import torch

_MASKED_KERNELS = ("eager", "sdpa", "flex_attention")
# From these releases on, transformers builds a packed row's mask from its `position_ids`.
_MASKS_FROM_POSITIONS = {"transformers": (4, 53), "torch": (2, 6)}


def release_of(library: str) -> tuple[int, ...] | None:
    """A library's major and minor version, or None if the program has not imported it."""
    version = getattr(sys.modules.get(library), "__version__", None)
    return None if version is None else tuple(map(int, re.findall(r"\d+", version)[:2]))


def spelled(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def attends_by_mask(model: torch.nn.Module) -> bool:
    """Whether a Hugging Face model's kernel takes a mask. The others take each sample's bounds."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None) in _MASKED_KERNELS


def outdated_library(model: torch.nn.Module) -> str | None:
    """A sentence on the library that is too old to mask this model by positions, if one is."""
    if not attends_by_mask(model) or not type(model).__module__.startswith("transformers."):
        return None
    for library, needed in _MASKS_FROM_POSITIONS.items():
        if (found := release_of(library)) and found < needed:
            return (
                f"With {library} {spelled(found)}, models do not read the bounds of packed samples "
                f"from position_ids. That takes {library} {spelled(needed)} or later."
            )
    return None
