"""A loss that filler cannot turn into NaN."""

import torch

from shardfmt.read.token_columns import IGNORE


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
        label_count: Divide by this instead of by the batch's own number of labels.
    """
    if shift:  # Moving the labels spares a copy of the logits.
        labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORE)
    total = torch.nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    count = (labels != IGNORE).sum() if label_count is None else torch.as_tensor(label_count)
    return total / torch.where(count > 0, count, 1)
