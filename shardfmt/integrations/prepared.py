"""A streaming loader in the place of one that Accelerate has prepared, as Trainer's are too."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Ints
from shardfmt.integrations.changes import Changes
from shardfmt.models.collator_check import checked_collator
from shardfmt.plan.cluster import Share
from shardfmt.plan.history import Position
from shardfmt.plan.layouts import Layout
from shardfmt.torch.attention import MEANT_TO_MIX, has_bounds
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.loader import BatchLoader
from shardfmt.torch.ranks import Ranks


class PreparedLoader:
    """The base of the loaders for Accelerate and Trainer, which yield batches on the device.

    It tells Accelerate which batch is an epoch's last. It is no `DataLoader`, so Accelerate does
    not share its batches out a second time.
    """

    # Accelerate reads these two from the loader that is running.
    end_of_dataloader = False
    remainder = 0
    _open_passes = 0

    def __init__(
        self, accelerator: Any, dataset: RankDataset, collate_fn: Any = None, **loader_options: Any
    ) -> None:
        self._accelerator, self._dataset = accelerator, dataset
        self._layout = dataset._pipeline.layout
        collate_fn = checked_collator(collate_fn, self._layout)
        self._loader = BatchLoader(dataset, collate_fn=collate_fn, **loader_options)
        self._cursor, self.batch_size = self._loader._cursor, self._loader.batch_size
        self._step: tuple[Share, Ints] | None = None
        """The share of the pass that yielded last, and all ranks' real turns in its latest step."""

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        accelerator, share = self._accelerator, None
        interrupted = self._pass_state() if self._open_passes else None
        self.end_of_dataloader = False
        self._open_passes += 1
        accelerator.gradient_state._add_dataloader(self)
        try:
            with closing(self._loader.__iter__()) as batches:
                for batch in batches:
                    share, step = batches.latest
                    self._note_step(share, step)
                    batch = self._finished(batch)
                    yield send_to_device(batch, accelerator.device, accelerator.non_blocking)
        finally:
            self._open_passes -= 1
            if not self._open_passes:  # This removes it for all its passes.
                accelerator.gradient_state._remove_dataloader(self)
            # A look at a few batches gives the loader back as the outer pass had it.
            if interrupted and self._open_passes and self._step and self._step[0] is share:
                vars(self).update(interrupted)

    def gather(self, tensors: Any) -> Any:
        """All ranks' values for the real rows of the latest batch, in the epoch's order.

        This is a collective. `tensors` is a tensor, or a tuple, list or dict of them, with one
        entry for each row of this rank's batch. Their other dimensions must agree among the ranks.
        """
        from accelerate.utils import recursively_apply

        if self._step is None:
            raise UsageError("gather joins the results of a batch. Call it inside the loop.")
        if self._dataset._pipeline.budget is not None:
            return recursively_apply(self._gather_uneven, tensors)
        share, turns = self._step
        size, ranks = share.deal.batch_size, share.deal.ranks
        replicas = max(1, self._accelerator.num_processes // ranks)
        places = turns % ranks * replicas * size + (turns - turns[0]) // ranks

        def real_rows(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim == 0 or not self._real_rows <= len(tensor) <= size:
                raise UsageError(
                    f"To leave out filler, each result needs an entry for each row of its batch "
                    f"of {size}, but one has the shape {tuple(tensor.shape)}. Leave that one out: "
                    "under Trainer, with ignore_keys or preprocess_logits_for_metrics."
                )
            whole = torch.cat([tensor, tensor.new_zeros(size - len(tensor), *tensor.shape[1:])])
            gathered: torch.Tensor = self._accelerator.gather(whole)
            return gathered[places]

        return recursively_apply(real_rows, tensors)

    def _gather_uneven(self, tensor: torch.Tensor) -> torch.Tensor:
        """`gather` under a budget, where no rank knows how many rows the others have."""
        assert self._step is not None
        accelerator, (share, turns) = self._accelerator, self._step
        if tensor.ndim == 0:
            raise UsageError("gather needs an entry for each row of the batch, not one number.")
        rows = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        whole = torch.cat([tensor, tensor.new_zeros(max(rows) - len(tensor), *tensor.shape[1:])])
        parts = accelerator.gather(whole).split(max(rows))
        replicas = max(1, accelerator.num_processes // share.deal.ranks)
        # Each real turn is one rank's whole batch.
        processes = (turns % share.deal.ranks * replicas).tolist()
        return torch.cat([parts[process][: rows[process]] for process in processes])

    def _twin(self) -> "PreparedLoader":
        """A loader of the same batches, whose passes do not move this one."""
        twin = copy.copy(self)
        twin._loader = copy.copy(self._loader)
        twin._cursor = twin._loader._cursor = self._dataset._cursor.follower()
        return twin

    def _finished(self, batch: Any) -> Any:
        """The batch as the trainer is to get it."""
        return batch

    def _pass_state(self) -> dict[str, Any]:
        """The attributes that describe the pass that yielded last."""
        return {"_step": self._step, "end_of_dataloader": self.end_of_dataloader}

    def _note_step(self, share: Share, step: int) -> None:
        self._step = share, np.arange(*share.deal.taken(np.array([step, step + 1])))
        self.end_of_dataloader = step + 1 == share.deal.steps

    @property
    def _rows(self) -> int:
        """The rows of the latest batch, with filler."""
        assert self._step is not None
        deal = self._step[0].deal
        before_last = (deal.steps - 1) * deal.batch_size
        return deal.rows_per_rank - before_last if self.end_of_dataloader else deal.batch_size

    @property
    def _real_rows(self) -> int:
        """How many of the latest batch's rows are no filler. They come first."""
        assert self._step is not None
        share, turns = self._step
        return int((turns % share.deal.ranks == share.rank).sum())

    @property
    def _position(self) -> Position:
        """The place after the latest batch."""
        return self._settled(self._cursor.position)

    def _settled(self, position: Position) -> Position:
        """The same place, but at the next epoch's start if no batch of its own epoch is left."""
        is_begun = position.progress or len(position.history.legs) > 1
        if self._has_epochs and is_begun and not self._batches_after(position):
            return position.at_epoch(position.epoch + 1)
        return position

    @property
    def _has_epochs(self) -> bool:
        return self._dataset._pipeline.steps is None

    def _batches_after(self, position: Position) -> int:
        """The batches from there to the end of its epoch."""
        return self._dataset._share(position).deal.steps

    def _saved(self, position: Position) -> dict[str, Any]:
        return self._dataset._saved(position)

    def _load(self, state: Mapping[str, Any], changes: Changes) -> None:
        self._loader.load_state_dict(state, **changes)
        self._cursor.load(self._position)


def for_accelerator(
    dataset: RankDataset, accelerator: Any, replication: int = 1, **cluster: Any
) -> RankDataset:
    """A copy of the dataset that is shared out as the accelerator's processes are.

    Ranks that the user has named stay. `cluster` replaces the batch size or the tail.
    """
    refuse_split_rows(accelerator, dataset._pipeline.layout)
    if (parallel := getattr(accelerator, "parallelism_config", None)) is not None:
        if getattr(parallel, "sp_size", 1) > 1:
            raise UsageError(
                "DeepSpeed's sequence parallelism needs a loader that Accelerate has prepared. "
                "Pass it dataset.as_map()."
            )
        replication = max(replication, parallel.tp_size) * parallel.cp_size
    fitted = copy.copy(dataset)
    dataset._has_warned = True  # The first copy warns of the plan, and not each evaluation's.
    fitted._cluster = replace(dataset._cluster, **cluster)
    if dataset._ranks == Ranks(None, None, 1):
        fitted._ranks = Ranks(accelerator.process_index, accelerator.num_processes, replication)
    return fitted


def refuse_split_rows(accelerator: Any, layout: Layout) -> None:
    """Refuse packed rows under context parallelism, which drops every layer's attention mask."""
    parallel = getattr(accelerator, "parallelism_config", None)
    if getattr(parallel, "cp_size", 1) > 1 and has_bounds(layout):
        raise UsageError(
            "Accelerate's context parallelism drops the attention mask, so packed samples would "
            f"attend to each other. Use Pad. {MEANT_TO_MIX}"
        )
