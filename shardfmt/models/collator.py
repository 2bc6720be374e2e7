"""Hugging Face's language-modelling collator, made to respect a layout's rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from shardfmt.errors import UsageError
from shardfmt.format.label_columns import IGNORE, TARGETS
from shardfmt.format.types import INDEX
from shardfmt.torch.collate import collate


class LMCollator:
    """A `DataCollatorForLanguageModeling` that is safe for the rows of `Pack` and `Pad`.

    Alone, that collator adds an `attention_mask` to packed rows, with which models attend across
    samples. It also tells padding by token id, and so loses an end token that doubles as the pad
    token. Wrapped, it never labels or replaces padding, filler, a sample's first token, or a token
    whose label was -100. With `mlm=False`, it keeps the layout's labels.
    """

    def __init__(self, collator: Callable[[list[Any]], Mapping[str, Any]]) -> None:
        if not callable(collator) or not hasattr(collator, "mlm"):
            raise UsageError(
                "LMCollator wraps a DataCollatorForLanguageModeling, not a "
                f"{type(collator).__name__}."
            )
        self._collator: Any = collator

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not all(isinstance(row.get("input_ids"), torch.Tensor) for row in rows):
            raise UsageError("LMCollator needs a layout's rows. Pass layout=Pack(...) or Pad().")
        batch = self._stacked(rows)
        tokens = batch["input_ids"]
        special, labels = batch.pop("special_tokens_mask", None), _labels(batch)
        if not self._collator.mlm:
            return batch | {"labels": labels}
        masked = self._collator(list(tokens))
        if masked["input_ids"].shape != tokens.shape:
            raise UsageError(
                "The collator changed the rows' width. Leave out its pad_to_multiple_of, and set "
                "the width with Pack(seq_len) or Pad(multiple_of=)."
            )
        spared = labels == IGNORE if special is None else (labels == IGNORE) | special.bool()
        return batch | {
            "input_ids": torch.where(spared, tokens, torch.as_tensor(masked["input_ids"])),
            "labels": torch.as_tensor(masked["labels"]).masked_fill(spared, IGNORE),
        }

    def _stacked(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A sampler may bring together rows from batches of different widths."""
        batch: dict[str, Any] = collate(rows)
        fills = dict.fromkeys(TARGETS, IGNORE)
        fills["input_ids"] = self._collator.tokenizer.pad_token_id or 0
        for key, held in batch.items():
            if isinstance(held, list) and isinstance(held[0], torch.Tensor):
                batch[key] = pad_sequence(held, batch_first=True, padding_value=fills.get(key, 0))
        return batch


def _labels(batch: dict[str, Any]) -> torch.Tensor:
    """A causal model's labels, whichever keys the layout built and a trainer left."""
    tokens: torch.Tensor = batch["input_ids"]
    per_token = {k: v for k, v in batch.items() if getattr(v, "shape", None) == tokens.shape}
    if "labels" in per_token:
        labels: torch.Tensor = per_token["labels"].clone()
    elif "attention_mask" in per_token:
        labels = tokens.masked_fill(per_token["attention_mask"] == 0, IGNORE)
    elif INDEX in per_token and "position_ids" in per_token:
        labels = tokens.masked_fill((batch[INDEX] < 0) | (batch["position_ids"] == 0), IGNORE)
    else:
        raise UsageError(
            "These rows do not say where their padding is. Keep labels among Pack's keys, or "
            "attention_mask among Pad's."
        )
    labels[:, 0] = IGNORE  # It is the one token of a filler row.
    return labels
