"""Refusing the uses of a stream in which a trainer would lose data without a word."""

import numpy as np
from torch.utils.data import IterableDataset

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.plan.deal import Deal

WAYS_IN = (
    "  Trainer, TRL: class Trainer(shardfmt.TrainerMixin, transformers.Trainer): ...\n"
    "                or, with the trainer as it is, train_dataset=dataset.as_map() or .as_trl()\n"
    "  Accelerate:   loader = shardfmt.AccelerateLoader(accelerator, dataset)"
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


def refuse_batching_again() -> None:
    """Under a budget the dataset yields batches, which a torch loader would take for rows."""
    if getattr(callers.fetcher(), "auto_collation", False):
        raise UsageError(
            "Under a Budget the dataset yields whole batches, but this loader would batch them "
            "again. Use a StreamingDataLoader, or a DataLoader with batch_size=None and a "
            "collate_fn. Trainer needs shardfmt.TrainerMixin, and Accelerate an AccelerateLoader."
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
