"""Losses and masks that filler cannot move, or turn into NaN."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardfmt.errors import UsageError
from shardfmt.format.label_columns import IGNORE
from shardfmt.format.types import INDEX
from shardfmt.torch.groups import collective_device, process_group


def real_mask(batch: Mapping[str, Any]) -> torch.Tensor:
    """A mask that is true for a batch's real data, and false for filler.

    It has one value for each row. Under `Pack` it has one for each token, and is false on padding
    too. It reads `__index__`, so a layout needs `with_index=True`.
    """
    if not isinstance(batch, Mapping) or INDEX not in batch:
        raise UsageError(
            f"Filler is told by {INDEX}, which this batch lacks. Keep that key in your transform "
            "and collate_fn. Under Pack or Pad, also pass with_index=True."
        )
    return torch.as_tensor(batch[INDEX]) >= 0


def global_count(
    labels: torch.Tensor | Iterable[torch.Tensor], *, shift: bool = True, group: Any = None
) -> torch.Tensor:
    """The number of labels in one optimiser step on all ranks, divided by the number of ranks.

    Divide each batch's summed loss by it. Once DDP has averaged the ranks' gradients, every label
    of the step then weighs the same. With a process group, this is a collective.

    The mean of the ranks' summed losses is the step's loss.

    Args:
        labels: A batch's labels, or a list of them when gradients accumulate. Those that are not
            -100 count; of a boolean mask, those that are true.
        shift: As in `lm_loss`: leave out the first of each row's integer labels, which no token
            predicts. One label a row is never shifted.
        group: The process group or one-dimensional mesh of the ranks that average their gradients;
            by default all.
    """
    batches = [labels] if isinstance(labels, torch.Tensor) else list(labels)
    if not batches or not all(isinstance(each, torch.Tensor) for each in batches):
        raise UsageError(
            'global_count takes a tensor of labels or a list of them, such as [batch["labels"] '
            "for batch in step]."
        )
    count = torch.stack([_counted(each, shift).sum() for each in batches]).sum()
    if not (dist.is_available() and dist.is_initialized()):
        return count.float()
    group = process_group(group)
    # Labels stay on the CPU until their batch's turn comes, and NCCL cannot reduce there.
    total = count.to(collective_device(group, count.device))
    dist.all_reduce(total, group=group)
    return total.to(count.device) / dist.get_world_size(group)


def lm_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    *,
    shift: bool = True,
    label_count: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """Mean cross-entropy over the labels that are not -100; zero, with gradients, if there is none.

    Args:
        logits: Of shape (rows, tokens, vocabulary).
        labels: Of shape (rows, tokens), unshifted, as `Pack` and `Pad` give them.
        shift: Predict each label from the token before it. Turn it off for masked models.
        label_count: Divide by this, such as `global_count`'s, instead of by the batch's own number.
    """
    if shift:  # Moving the labels spares a copy of the logits.
        labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORE)
    total = torch.nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    return _divided(total, (labels != IGNORE).sum() if label_count is None else label_count)


def masked_loss(
    losses: torch.Tensor, mask: torch.Tensor, *, label_count: torch.Tensor | float | None = None
) -> torch.Tensor:
    """The mean of `losses` where `mask` is true; zero, with gradients, if it is nowhere.

    Args:
        losses: Of any loss with `reduction="none"`. Dimensions beyond the mask's are averaged.
        mask: Such as `real_mask`'s.
        label_count: Divide by this, such as `global_count`'s, instead of by the mask's own count.
    """
    if losses.shape[: mask.ndim] != mask.shape:
        raise UsageError(
            f"The losses have the shape {tuple(losses.shape)}, which does not start with the "
            f'mask\'s, {tuple(mask.shape)}. Compute them with reduction="none".'
        )
    mask = mask.to(losses.device, torch.bool)
    each = losses.to(torch.promote_types(losses.dtype, torch.float32))
    each = each.reshape(*mask.shape, -1).mean(-1)
    total = torch.where(mask, each, 0).sum()
    return _divided(total, mask.sum() if label_count is None else label_count)


def _counted(labels: torch.Tensor, shift: bool) -> torch.Tensor:
    if labels.dtype == torch.bool:
        return labels
    if labels.is_floating_point():
        raise UsageError(
            "Float labels have no value that marks filler. Count shardfmt.real_mask(batch) instead."
        )
    return (labels[..., 1:] if shift and labels.ndim > 1 else labels) != IGNORE


def _divided(total: torch.Tensor, count: torch.Tensor | float) -> torch.Tensor:
    count = torch.as_tensor(count)
    return total / torch.where(count > 0, count, 1)
