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
    starts = batch.pop(STARTS) if STARTS in batch else _starts(positions)
    batch.update(_bounds(starts, layout))
    return batch


def _is_all_ones(mask: Any, positions: torch.Tensor) -> bool:
    is_flat = isinstance(mask, torch.Tensor) and mask.shape == positions.shape
    return is_flat and bool((mask == 1).all())


def _starts(positions: torch.Tensor) -> torch.Tensor:
    """Where the count breaks off. It need not restart at 0: RoBERTa's positions start at 2."""
    return positions.diff(prepend=positions[..., :1]) != 1


def _bounds(starts: torch.Tensor, layout: Pack) -> dict[str, Any]:
    if layout.attention in ("cu_seqlens", "flash"):
        edges = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
        longest = int(edges.diff().max())  # Kernels want it on the host.
        if layout.attention == "cu_seqlens":
            return {"cu_seqlens": edges, "max_seqlen": longest}
        return {
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": longest,
            "max_length_k": longest,
        }
    segments = starts.cumsum(-1) - 1
    if layout.attention == "segment_ids":
        return {"segment_ids": segments}
    allowed = segments[..., None, :, None] == segments[..., None, None, :]
    if layout.attention == "causal_mask":
        allowed.tril_()
    dtype = getattr(torch, layout.mask_dtype)
    mask = allowed.new_full(allowed.shape, torch.finfo(dtype).min, dtype=dtype)
    return {"attention_mask": mask.masked_fill_(allowed, 0)}
