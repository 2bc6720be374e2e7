"""Noticing what a collator does to a layout's rows, from the first batches that it makes.

Its type would not tell, and a trial call would show in a collator that counts or logs.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardfmt.batch.columns import BUILT
from shardfmt.errors import UsageError
from shardfmt.format.label_columns import IGNORE
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.torch.attention import BOUNDS, MEANT_TO_MIX

_BATCHES = 16
_LEAK = "so models attend across samples"
_INSTEAD = (
    "Use transformers.default_data_collator (Trainer's data_collator=), or wrap a "
    "language-modelling collator in shardfmt.LMCollator."
)

Flat = dict[str, torch.Tensor]
"""For each key, its values for all tokens of a batch, end to end."""


def object_to(fault: str, is_strict: bool) -> None:
    if is_strict:
        raise UsageError(fault)
    warnings.warn(fault, stacklevel=2)


class CheckedCollator:
    """A collator's stand-in, which compares its first batches with the rows that went in.

    It passes on the collator's attributes too.

    Args:
        is_strict: Whether it is an error that Trainer strips the bounds of packed samples.
        checks_bounds: False where the loader sees to masks and dropped bounds after collating.
    """

    def __init__(
        self,
        collator: Callable[[list[Any]], Any],
        layout: Layout,
        is_strict: bool = False,
        checks_bounds: bool = True,
    ) -> None:
        is_packed = isinstance(layout, Pack)
        vars(self).update(__wrapped__=collator, _is_strict=is_strict, _left=_BATCHES)
        vars(self).update(_is_packed=is_packed, _checks_bounds=checks_bounds and is_packed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Or it would be pickled and copied as the collator is.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, rows: list[Any]) -> Any:
        if not self._left:
            return self.__wrapped__(rows)
        vars(self)["_left"] -= 1
        widths, before = _flat_rows(rows)  # First, since a collator may change its rows.
        batch = self.__wrapped__(rows)
        if before and isinstance(batch, Mapping):
            after = _flat_batch(batch, widths)
            lost = _lost_bounds(before, after, batch) if self._checks_bounds else None
            lost = lost or (_renumbered(before, after) if self._is_packed else None)
            if fault := lost or _added_labels(before, after, widths):
                self._report(fault, is_dropped=bool(lost) and "position_ids" not in batch)
                vars(self)["_left"] = 0
        return batch

    def _report(self, fault: str, is_dropped: bool) -> None:
        kept = getattr(self.__wrapped__, "signature_columns", ["position_ids"])
        if is_dropped and "position_ids" not in kept:
            object_to(
                "Trainer strips position_ids, which the model's forward does not name, so packed "
                "samples attend to each other. Pass TrainingArguments(remove_unused_columns=False)."
                f"\nIf the model cannot take them, use Pad. {MEANT_TO_MIX}",
                self._is_strict,
            )
        else:
            collator = getattr(self.__wrapped__, "data_collator", self.__wrapped__)
            name = getattr(collator, "__name__", type(collator).__name__)
            warnings.warn(f"The collator {name} {fault}. {_INSTEAD}", stacklevel=2)


def checked_collator(collator: Any, layout: Layout) -> Any:
    """A streaming loader's `collate_fn`, which is compared with its rows if they are a layout's."""
    if collator is None or layout is None:
        return collator
    return CheckedCollator(collator, layout, checks_bounds=False)


def _flat_rows(rows: list[Any]) -> tuple[list[int], Flat]:
    """Nothing if a transform has made something else of them."""
    tokens = [row.get("input_ids") if isinstance(row, Mapping) else None for row in rows]
    widths = [len(each) for each in tokens if isinstance(each, torch.Tensor) and each.ndim == 1]
    if len(widths) < len(rows) or not widths or not all(widths):
        return [], {}
    flat = {}
    for key in BUILT:
        values = [row.get(key) for row in rows]
        shapes = [each.shape for each in values if isinstance(each, torch.Tensor)]
        if shapes == [(width,) for width in widths]:
            flat[key] = torch.cat(values).cpu()
    return widths, flat


def _flat_batch(batch: Mapping[str, Any], widths: list[int]) -> Flat:
    """Those of its keys that still line up with the rows, be they joined or padded further."""
    flat = {}
    for key in BUILT:
        held = batch.get(key)
        if not isinstance(held, torch.Tensor) or held.ndim != 2:
            continue
        if held.numel() == sum(widths):
            flat[key] = held.flatten().cpu()
        elif len(held) == len(widths) and held.shape[1] >= max(widths):
            flat[key] = torch.cat([row[:n] for row, n in zip(held, widths, strict=True)]).cpu()
    return flat


def _lost_bounds(before: Flat, after: Flat, batch: Mapping[str, Any]) -> str | None:
    if "position_ids" not in before or "input_ids" not in after:
        return None
    mask = after.get("attention_mask")
    if mask is not None and mask.max() <= 1:  # Some number the samples in it.
        return None if "attention_mask" in before else f"adds a 2D attention_mask, {_LEAK}"
    if not any(key in batch for key in ("position_ids", *BOUNDS)):
        return f"drops position_ids, {_LEAK}"
    return None


def _renumbered(before: Flat, after: Flat) -> str | None:
    if "position_ids" not in before or "position_ids" not in after:
        return None
    old, new = before["position_ids"].diff(), after["position_ids"].diff()
    return f"renumbers position_ids, {_LEAK}" if ((old != 1) & (new == 1)).any() else None


def _added_labels(before: Flat, after: Flat, widths: list[int]) -> str | None:
    if "labels" not in after:
        return None
    # Where a label is the token itself, the collator has built it from the tokens.
    rebuilt = after["labels"] == before["input_ids"]
    rebuilt[torch.tensor([0, *widths[:-1]]).cumsum(0)] = False  # No loss reads a row's first.
    if "attention_mask" in before:
        mask = before["attention_mask"]
        is_new = after["labels"] != before.get("labels", IGNORE)
        padding = before["input_ids"][rebuilt & is_new & (mask == 0)]
        if len(padding) and torch.equal(mask == 0, after.get("attention_mask", mask) == 0):
            return (
                f"puts labels on the padding, which is token {int(padding[0])}. Where it tells "
                "padding by its id, the layout's pad_id must be the tokeniser's"
            )
    # By count, since labels may be shifted, or drawn at random for a masked model.
    if "labels" in before and rebuilt.sum() > (before["labels"] != IGNORE).sum():
        return "builds the labels anew, and so trains on tokens that were masked, such as prompts"
    return None
