"""Refusing the uses of a stream in which a trainer would lose data without a word."""

from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.plan.deal import Deal
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.torch.attention import with_attention

WAYS_IN = (
    "  Trainer:    Trainer(model, args, train_dataset=dataset.as_map()), with\n"
    '              TrainingArguments(train_sampling_strategy="sequential")\n'
    "  SFTTrainer: SFTTrainer(model, args, train_dataset=dataset.as_trl())\n"
    "  Accelerate: accelerator.prepare(DataLoader(dataset.as_map(), batch_size=batch_size))"
)


def refuse_sharing_again(ranks: int) -> None:
    """Accelerate takes an iterable for the whole data, and keeps one part in `ranks` of it."""
    if ranks == 1:
        return
    for caller, _ in callers.methods_in(callers.ACCELERATE):
        # The first is its IterableDatasetShard, and the second its DataLoaderDispatcher.
        holders = caller, vars(caller).get("state")
        processes = max(getattr(holder, "num_processes", 1) for holder in holders)
        if processes > 1 and isinstance(getattr(caller, "dataset", None), IterableDataset):
            raise UsageError(
                f"This StreamingDataset gives each of {ranks} ranks its own share. Accelerate, "
                "which Trainer uses too, would share that out again and lose data. Instead:\n"
                + WAYS_IN
            )


def refuse_short_count(deal: Deal) -> None:
    """Trainers stop after `len(loader)` batches, but each worker may end on a short one."""
    for loader, method in callers.methods_in("torch.utils.data.dataloader"):
        size, workers = getattr(loader, "batch_size", None), getattr(loader, "num_workers", 0)
        if method != "__len__" or size in (None, deal.batch_size) or workers < 2:
            continue
        steps = np.arange(deal.steps)
        rows = np.bincount(steps % workers, deal.sizes(steps))
        is_short = np.ceil(rows / size).sum() > np.ceil(rows.sum() / size) and not loader.drop_last
        if is_short and callers.is_within((callers.TRAINER, *callers.LIGHTNING)):
            raise UsageError(
                f"The trainer's batch size is {size}, but the dataset's is {deal.batch_size}. With "
                f"{workers} workers, it would end each epoch before the last samples. "
                f"Use StreamingDataset(..., batch_size={size})."
            )


def refuse_batch_attention(layout: Layout) -> None:
    if isinstance(layout, Pack) and layout.attention in ("cu_seqlens", "flash"):
        raise UsageError(
            f"attention={layout.attention!r} describes a whole batch, but here the rows go one by "
            "one to another collator. Use a StreamingDataLoader, or another kind of attention, or "
            "none: Hugging Face models find the bounds from position_ids."
        )


def with_asked_attention(batch: Any, layout: Layout) -> Any:
    """`with_attention`, which must have had something to work on if the layout asks for it."""
    marked = with_attention(batch, layout)
    if marked is batch and isinstance(layout, Pack) and layout.attention:
        raise UsageError(
            f"attention={layout.attention!r} is worked out from position_ids, after transform and "
            "collate_fn. Have them return a dict that still holds that tensor."
        )
    return marked
