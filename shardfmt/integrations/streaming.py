"""`StreamingDataset` and `StreamingDataLoader`: the core classes, with guards for trainers."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers, streams
from shardfmt.integrations.autodetect.lightning import SamplerEpoch, join_lightning
from shardfmt.integrations.autodetect.sharing import SampleOrder, calling_loader
from shardfmt.integrations.autodetect.trainer import check_collator, guard_trainer
from shardfmt.integrations.autodetect.view import MapView
from shardfmt.models.collator_check import checked_collator
from shardfmt.plan.history import Position
from shardfmt.torch.batches import Collator
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.loader import BatchIterator, BatchLoader


class StreamingDataset(RankDataset):
    __doc__ = RankDataset.__doc__

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the shuffle, of the passes that start from now on."""
        if callers.is_within(callers.ACCELERATE):  # With dispatch, only rank 0 would iterate.
            streams.refuse_sharing_again(self._ranks.resolve()[1])
        super().set_epoch(epoch)

    def as_map(self) -> MapView:
        """A map-style view of all ranks' rows, for a plain Trainer or `accelerator.prepare`.

        Any sampler gets every sample once. Read in order, each rank streams only its own share. A
        loader gets each batch padded to its own longest row, while `view[i]` is padded to the
        longest of all, so that any rows stack.
        """
        return MapView(self)

    def as_trl(self) -> Any:
        """`as_map()` as a `datasets.Dataset`, which TRL's trainers insist on."""
        if importlib.util.find_spec("datasets") is None:
            raise UsageError("as_trl() needs the package datasets. Run: pip install trl")
        from shardfmt.integrations.trl import trl_dataset

        return trl_dataset(self)

    def __len__(self) -> int:
        """This rank's rows in every epoch, with filler, or in the whole run by steps."""
        streams.refuse_short_count(self._share(Position()).deal)
        # Trainer asks before each run, and in the main process.
        if callers.is_within(callers.TRAINER) and (loader := calling_loader(self)[0]) is not None:
            check_collator(loader, self._pipeline.layout, is_strict=False)
            guard_trainer(loader, self, partial(self._order_in, loader))
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        streams.refuse_sharing_again(self._ranks.resolve()[1])
        if self._pipeline.budget is not None:
            streams.refuse_batching_again()
        return super().__iter__()

    def _order_in(self, loader: Any) -> SampleOrder:
        """The order of rows in a torch loader. Another batch size cuts each worker's rows anew."""
        others = {"processes": callers.trainer().args.world_size}
        if loader.batch_size != self._cluster.batch_size:
            others |= {"trainer's batch size": loader.batch_size, "workers": loader.num_workers}
        return SampleOrder(self._share(Position()), others)


class StreamingDataLoader(BatchLoader):
    __doc__ = BatchLoader.__doc__

    def __init__(
        self,
        dataset: StreamingDataset,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(dataset, num_workers=num_workers, collate_fn=collate_fn, **torch_options)
        sampler: Any = self.sampler
        sampler.set_epoch = self._sampler_epoch = SamplerEpoch(sampler.set_epoch, self._cursor)

    @property  # type: ignore[override]
    def dataset(self) -> StreamingDataset:
        """The dataset that this loader reads."""
        dataset: StreamingDataset = vars(self)["dataset"]
        if callers.running("skip_first_batches") is None:
            return dataset
        # Accelerate is building another loader round the dataset, and tells it no epoch.
        borrowed, epoch = copy.copy(dataset), callers.trainers_epoch()
        borrowed._cursor = dataset._cursor.follower()
        borrowed._cursor.set_epoch(self._cursor.epoch if epoch is None else epoch)
        return borrowed

    @dataset.setter
    def dataset(self, dataset: StreamingDataset) -> None:
        vars(self)["dataset"] = dataset  # Lightning looks there.

    def __len__(self) -> int:
        """The batches in a whole epoch, or in the whole run by steps, on every rank."""
        # Both trainers ask before each run.
        dataset = self._dataset
        guard_trainer(self, dataset, lambda: SampleOrder(dataset._share(Position()), {}))
        join_lightning(self)
        return super().__len__()

    def __iter__(self) -> BatchIterator:  # type: ignore[override]
        streams.refuse_sharing_again(self._dataset._ranks.resolve()[1])
        batches = super().__iter__()
        self._sampler_epoch.note_pass(batches)
        return batches

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            "A StreamingDataLoader is no dataset, and can only be iterated. "
            f"Give a trainer its dataset:\n{streams.WAYS_IN}"
        )

    def _collator(self) -> Collator | None:
        collator: Collator | None = checked_collator(
            super()._collator(), self._dataset._pipeline.layout
        )
        return collator
