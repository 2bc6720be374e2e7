"""What `as_map()` returns: a view that fits itself to the loader and the trainer that read it."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Flags
from shardfmt.integrations.autodetect import callers
from shardfmt.integrations.autodetect.evaluation import keep_filler_out
from shardfmt.integrations.autodetect.filler import treat_filler
from shardfmt.integrations.autodetect.releases import warn_if_untested
from shardfmt.integrations.autodetect.sharing import (
    SampleOrder,
    Sharing,
    calling_loader,
    sharing_of,
)
from shardfmt.integrations.autodetect.trainer import check_collator, guard_trainer
from shardfmt.integrations.autodetect.wrapped_view import WrappedUse
from shardfmt.plan.history import Position
from shardfmt.plan.numbering import Numbering
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.map_view import RowView


class MapView(RowView):
    """A map-style dataset of all ranks' rows in one epoch, for loaders that share out indices.

    Batch k is meant for rank k mod ranks. Under Accelerate and Trainer, the view finds their loader
    on the call stack, and takes its batch size, ranks and epoch. Pass the view as it is: inside
    another dataset it learns none of them.
    """

    def __init__(self, dataset: RankDataset) -> None:
        super().__init__(dataset)
        _warn_of_untested_libraries()
        self._wrapped_use = WrappedUse(dataset)
        self._inherited: Sharing | None = None
        """In a spawned worker, which cannot see its loader."""
        self._epochs = WeakKeyDictionary[object, int]()
        """The epoch of each pass that is under way, by its fetcher."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the rows' order, of the passes that start from now on."""
        if not _is_evaluation(self._sharing()):  # That may come in the middle of a training pass.
            super().set_epoch(epoch)

    @property
    def total_dataset_length(self) -> int:
        """Accelerate's `gather_for_metrics` cuts the last batch to this many rows in all."""
        sharing, numbering = self._sharing(), self._numbering()
        is_filler_last = sharing is None or sharing.sampler == "sequential"
        return numbering.real_rows if is_filler_last else len(numbering)

    def __len__(self) -> int:
        _warn_of_untested_libraries()  # The program may have imported them since it made the view.
        return super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        if (sharing := self._sharing()) is None:  # A spawned worker will not see the trainer.
            numbering = self._numbering()
            self._wrapped_use.check(self._cursor, len(numbering) > numbering.real_rows)
        return super().__getstate__() | {"_inherited": sharing, "_epochs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _epochs=WeakKeyDictionary())

    def _numbering(self) -> Numbering:
        return self._numbering_for(self._sharing())

    def _numbering_for(self, sharing: Sharing | None) -> Numbering:
        cluster, ranks = self._dataset._cluster, self._dataset._ranks.resolve()[1]
        if sharing and sharing.sampler != "other":
            tail = "drop" if sharing.drop_last else cluster.tail
            cluster = replace(cluster, batch_size=sharing.batch_size, tail=tail)
            ranks = sharing.ranks
        position = Position(0 if _is_evaluation(sharing) else self._epoch())
        is_training = sharing is not None and sharing.purpose == "training"
        numbering = Numbering(cluster.share(self._pipeline.blend, position, 0, ranks), is_training)
        if sharing and sharing.sampler == "other":
            _check_fixed_sampler(numbering, sharing)
        return numbering

    def _order(self, sharing: Sharing | None) -> SampleOrder:
        others: dict[str, Any] = {}
        if sharing is None or sharing.sampler != "sequential":
            args = callers.trainer().args
            uses_data_seed = (
                args.data_seed is not None and args.accelerator_config.use_seedable_sampler
            )
            others = {
                "sampler": getattr(args, "train_sampling_strategy", sharing and sharing.sampler),
                "sampler's seed": args.data_seed if uses_data_seed else args.seed,
                "sampler's batch size": sharing and sharing.batch_size,
            }
        return SampleOrder(self._numbering_for(sharing).share, others)

    def _treat_filler(self, filler: Flags) -> tuple[Flags, Flags]:
        if (sharing := self._sharing()) is None:
            self._wrapped_use.check(self._cursor, bool(filler.any()))
        elif filler.any():
            return treat_filler(filler, sharing, self._pipeline, self._dataset._cluster.tail)
        return super()._treat_filler(filler)

    def _epoch(self) -> int:
        """The epoch of the calling pass, which keeps the one in which it fetched its first rows."""
        if (fetcher := callers.fetcher()) is None:
            return self._cursor.latest_epoch
        if fetcher not in self._epochs:
            loader, is_in_pass = calling_loader(self)
            is_first = not self._cursor.has_served_worker
            epoch = self._cursor.epoch_for_pass(get_worker_info() is not None)
            # A prepared loader forks its workers before the view has heard of its epoch.
            self._epochs[fetcher] = loader.iteration if is_in_pass and is_first else epoch
        return self._epochs[fetcher]

    def _sharing(self) -> Sharing | None:
        """It also follows the epoch: samplers ask for the length at the start of each pass."""
        loader, is_in_pass = calling_loader(self)
        sharing = self._inherited if loader is None else sharing_of(loader)
        if get_worker_info() is not None:
            return sharing
        if loader is not None:
            check_collator(loader, self._pipeline.layout, is_strict=True)
            guard_trainer(loader, self._dataset, partial(self._order, sharing), is_strict=True)
        if is_in_pass and sharing and _is_evaluation(sharing):
            keep_filler_out(loader, sharing)
        elif is_in_pass:
            # On several processes, a loader's `set_epoch` stops at a sampler that has one.
            self._cursor.set_epoch(loader.iteration)
        return sharing


def _warn_of_untested_libraries() -> None:
    """Whether or not their loader has been found: in another release, it may not be."""
    if "accelerate" in sys.modules and get_worker_info() is None:
        warn_if_untested("transformers", "accelerate")


def _is_evaluation(sharing: Sharing | None) -> bool:
    return sharing is not None and sharing.purpose == "evaluation"


def _check_fixed_sampler(numbering: Numbering, sharing: Sharing) -> None:
    """Such a sampler counted the rows before the view could know its loader."""
    deal = numbering.share.deal
    if _is_evaluation(sharing):
        if len(numbering) > numbering.real_rows:
            raise UsageError(
                "Filler can be cut off an evaluation only if the view is read in order. "
                "Turn off Trainer's grouping by length, and use Pad(group_by_length=True)."
            )
    elif sharing.ranks > 1 and len(numbering) % (sharing.ranks * sharing.batch_size):
        raise UsageError(
            f"The loader takes batches of {sharing.batch_size} on {sharing.ranks} processes, but "
            f"the dataset was made for {deal.batch_size} on {deal.ranks}, so some samples would "
            f"come twice. Use StreamingDataset(..., batch_size={sharing.batch_size})."
        )
