"""The bounds of packed samples, in the forms that attention kernels take.

A row's padding is a segment of its own, so every token attends to itself at least. A token with
nothing to attend to would give NaN gradients.
"""

import copy
import warnings
from collections.abc import MutableMapping
from typing import Any

import torch

from shardfmt.batch.labels import STARTS
from shardfmt.plan.layouts import Layout, Pack

BOUNDS = (
    *("attention_mask", "segment_ids", "seq_idx", "cu_seqlens", "max_seqlen"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
"""The keys, besides `position_ids`, by which a batch may tell a model its samples' bounds."""
MEANT_TO_MIX = 'If samples are meant to run together, use Pack(..., keys=["input_ids", "labels"]).'
"""The end of each error about a leak: the layout for which `has_bounds` is false."""


def has_bounds(layout: Layout) -> bool:
    """Whether a layout's rows hold several samples that are meant to stay apart."""
    return isinstance(layout, Pack) and (layout.keys is None or "position_ids" in layout.keys)


def with_attention(batch: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """A packed batch with the keys that `layout.attention` asks for. Others pass unchanged.

    Segment ids and masks can also be added to single rows, which then stack.
    """
    if not isinstance(layout, Pack) or not isinstance(batch, MutableMapping):
        return batch
    if layout.attention is None and "attention_mask" not in batch:
        return batch
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor):
        return batch
    leaks = _is_all_ones(batch.get("attention_mask"), positions)
    if layout.attention is None:
        if leaks:
            warnings.warn(
                "This packed batch has been given an attention_mask of ones, with which models "
                "attend across samples. Leave it out, or wrap a Hugging Face language-modelling "
                "collator in shardfmt.LMCollator.",
                stacklevel=2,
            )
        return batch
    batch = copy.copy(batch)
    if leaks:  # transformers would prefer it to the bounds.
        del batch["attention_mask"]
    # Stored positions may repeat or skip, so then the pipeline has marked the starts itself.
    starts = batch.pop(STARTS) if STARTS in batch else sample_starts(positions)
    batch.update(_bounds(starts, layout))
    return batch


def _is_all_ones(mask: Any, positions: torch.Tensor) -> bool:
    is_flat = isinstance(mask, torch.Tensor) and mask.shape == positions.shape
    return is_flat and bool((mask == 1).all())


def sample_starts(positions: torch.Tensor) -> torch.Tensor:
    """True at each sample's first token, where the count breaks off.

    The count need not restart at 0: RoBERTa's positions start at 2.
    """
    return positions.diff(prepend=positions[..., :1]) != 1


def flash_bounds(starts: torch.Tensor) -> dict[str, Any]:
    """The arguments of a variable-length kernel, under the names that transformers gives them."""
    edges = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
    longest = int(edges.diff().max())  # Kernels want it on the host.
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _bounds(starts: torch.Tensor, layout: Pack) -> dict[str, Any]:
    if layout.attention == "flash":
        return flash_bounds(starts)
    if layout.attention == "cu_seqlens":
        bounds = flash_bounds(starts)
        return {"cu_seqlens": bounds["cu_seq_lens_q"], "max_seqlen": bounds["max_length_q"]}
    segments = starts.cumsum(-1) - 1
    if layout.attention == "segment_ids":
        return {"segment_ids": segments}
    allowed = segments[..., None, :, None] == segments[..., None, None, :]
    if layout.attention == "causal_mask":
        allowed.tril_()
    dtype = getattr(torch, layout.mask_dtype)
    mask = allowed.new_full(allowed.shape, torch.finfo(dtype).min, dtype=dtype)
    return {"attention_mask": mask.masked_fill_(allowed, 0)}
