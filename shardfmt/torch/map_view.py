"""`StreamingDataset.as_map()`: all ranks' rows by number, for loaders that share out indices."""

import operator
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Ints
from shardfmt.format.types import INDEX
from shardfmt.integrations.autodetect import guards
from shardfmt.integrations.autodetect.evaluation import keep_filler_out
from shardfmt.integrations.autodetect.filler import harmless
from shardfmt.integrations.autodetect.first_batches import watch_loader
from shardfmt.integrations.autodetect.sharing import Sharing, calling_loader, sharing_of
from shardfmt.integrations.autodetect.wrapped_view import HiddenUse
from shardfmt.plan.numbering import Numbering
from shardfmt.plan.state import Position
from shardfmt.torch.lookup import Lookup

if TYPE_CHECKING:
    from shardfmt.torch.dataset import StreamingDataset


class MapView(Dataset[Any]):
    """The rows of all ranks in one epoch. Batch k is meant for rank k mod ranks.

    Under Accelerate and Trainer, the batch size, the ranks and the epoch are their loader's.
    """

    def __init__(self, dataset: "StreamingDataset") -> None:
        guards.refuse_batch_attention(dataset._pipeline.blend.layout)
        self._dataset, self._pipeline = dataset, dataset._pipeline
        self._epoch = dataset._epoch.follower()
        self._hidden = HiddenUse(
            dataset._pipeline.identity.shuffle
            or dataset._pipeline.is_mix
            or dataset._transform.seed is not None
        )
        self._inherited: Sharing | None = None
        """In a spawned worker, which cannot see its loader."""
        self._lookups: dict[tuple[int, bool], Lookup] = {}

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the rows' order. Call it between passes."""
        if not _is_evaluation(self._sharing()):  # That may come in the middle of a training pass.
            self._epoch.set(options.whole("epoch", epoch, 0))

    @property
    def total_dataset_length(self) -> int:
        """Accelerate's `gather_for_metrics` cuts the last batch to this many rows in all."""
        sharing = self._sharing()
        numbering = self._numbering(sharing)
        is_filler_last = sharing is None or sharing.sampler == "sequential"
        return numbering.real_rows if is_filler_last else len(numbering)

    def __len__(self) -> int:
        return len(self._numbering(self._sharing()))

    def __getitem__(self, index: int) -> Any:
        """Alone, a row of `Pad` is as wide as the widest, so that it stacks with any other."""
        sharing = self._sharing()
        numbering = self._numbering(sharing)
        positions, filler = numbering.rows(_numbers([index], len(numbering)))
        if sharing is None:
            self._hidden.warn(self._epoch, bool(filler.any()))
        epoch = numbering.share.epoch
        batch = self._lookup(sharing).scattered.batch(epoch, positions, filler, widest=True)
        return self._dataset._finished(batch, (epoch, positions.tolist()))[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        sharing = self._sharing()
        numbering = self._numbering(sharing)
        numbers = _numbers(indices, len(numbering))
        if not len(numbers):
            return []
        positions, filler = numbering.rows(numbers)
        blank = filler
        if sharing is None:
            self._hidden.warn(self._epoch, bool(filler.any()))
        elif filler.any():
            kept, blank = harmless(filler, sharing, self._pipeline, self._dataset._cluster.tail)
            positions, filler, blank = positions[kept], filler[kept], blank[kept]
        batch = self._lookup(sharing).batch(numbering, numbers, positions, blank)
        if isinstance(batch, dict) and INDEX in batch and filler.any():
            batch[INDEX][filler] = -1
        return self._dataset._finished(batch, (numbering.share.epoch, positions.tolist()))

    def __getstate__(self) -> dict[str, Any]:
        if (sharing := self._sharing()) is None:  # A spawned worker will not see the trainer.
            numbering = self._numbering(None)
            self._hidden.warn(self._epoch, len(numbering) > numbering.real_rows)
        return {**vars(self), "_lookups": {}, "_inherited": sharing}

    def _sharing(self) -> Sharing | None:
        """It also follows the epoch: samplers ask for the length at the start of each pass."""
        loader, is_in_pass = calling_loader(self)
        sharing = self._inherited if loader is None else sharing_of(loader)
        if get_worker_info() is not None:
            return sharing
        if loader is not None:
            watch_loader(loader, self._pipeline.blend.layout, is_strict=True)
        if is_in_pass and sharing and _is_evaluation(sharing):
            keep_filler_out(loader, sharing)
        elif is_in_pass:
            # On several processes, a loader's `set_epoch` stops at a sampler that has one.
            self._epoch.set(loader.iteration)
        return sharing

    def _numbering(self, sharing: Sharing | None) -> Numbering:
        cluster, ranks = self._dataset._cluster, self._dataset._ranks.resolve()[1]
        if sharing and sharing.sampler != "other":
            tail = "drop" if sharing.drop_last else cluster.tail
            cluster = replace(cluster, batch_size=sharing.batch_size, tail=tail)
            ranks = sharing.ranks
        position = Position(0 if _is_evaluation(sharing) else self._epoch.latest)
        is_training = sharing is not None and sharing.purpose == "training"
        numbering = Numbering(cluster.share(self._pipeline.blend, position, 0, ranks), is_training)
        if sharing and sharing.sampler == "other":
            _check_fixed_sampler(numbering, sharing)
        return numbering

    def _lookup(self, sharing: Sharing | None) -> Lookup:
        # A forked worker leaves its parent's alone: their threads did not come with it.
        key = os.getpid(), _is_evaluation(sharing)
        if key not in self._lookups:
            self._lookups[key] = Lookup(self._pipeline)
        return self._lookups[key]


def _is_evaluation(sharing: Sharing | None) -> bool:
    return sharing is not None and sharing.purpose == "evaluation"


def _numbers(indices: Iterable[int], length: int) -> Ints:
    try:
        return np.array([range(length)[operator.index(each)] for each in indices], np.int64)
    except IndexError:
        raise IndexError(f"The view has only {length:,} rows.") from None


def _check_fixed_sampler(numbering: Numbering, sharing: Sharing) -> None:
    """Such a sampler counted the rows before the view could know its loader."""
    deal = numbering.share.deal
    if _is_evaluation(sharing):
        if len(numbering) > numbering.real_rows:
            raise UsageError(
                "Filler can be cut off an evaluation only if the view is read in order. "
                'Pass train_sampling_strategy="sequential", and Pad(group_by_length=True).'
            )
    elif sharing.ranks > 1 and len(numbering) % (sharing.ranks * sharing.batch_size):
        raise UsageError(
            f"The loader takes batches of {sharing.batch_size} on {sharing.ranks} processes, but "
            f"the dataset was made for {deal.batch_size} on {deal.ranks}, so some samples would "
            f"come twice. Use StreamingDataset(..., batch_size={sharing.batch_size})."
        )
