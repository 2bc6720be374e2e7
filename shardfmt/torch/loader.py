"""`StreamingDataLoader`: whole batches, epochs, and a state to resume from."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.utils.data import DataLoader, default_collate

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers, guards
from shardfmt.integrations.autodetect.first_batches import watch_cache
from shardfmt.models.collator_check import CheckedCollator
from shardfmt.plan import state as states
from shardfmt.plan.cluster import Share
from shardfmt.plan.state import Position
from shardfmt.storage.activity import COUNTERS
from shardfmt.torch.dataset import StreamingDataset
from shardfmt.torch.epoch import SamplerEpoch
from shardfmt.torch.workers import Batcher, Steps

_PASSED_ON = (
    *("generator", "multiprocessing_context", "persistent_workers", "pin_memory"),
    *("prefetch_factor", "timeout", "worker_init_fn"),
)
# Lightning rebuilds a loader to predict, and passes these.
_NEUTRAL = {
    "batch_sampler": None,
    "drop_last": False,
    "in_order": True,
    "pin_memory_device": "",
    "sampler": None,
}


@dataclass
class _Pass:
    """Counted where the batches are consumed, so that prefetched ones do not count."""

    share: Share
    done: int = 0

    @property
    def is_through(self) -> bool:
        return 0 < self.done == self.share.deal.steps


class StreamingDataLoader(DataLoader[Any]):
    """Yields a `StreamingDataset`'s batches, and moves to the next epoch after each whole pass.

    Args:
        num_workers: Worker processes. They do not change the batches, and tokens rarely need any.
        collate_fn: Makes a batch from a list of rows. By default, numbers and arrays of one shape
            become tensors, and other values stay lists.
        **torch_options: `pin_memory`, `persistent_workers`, `prefetch_factor`, `timeout`,
            `multiprocessing_context`, `worker_init_fn` and `generator`, as in torch.
    """

    def __init__(
        self,
        dataset: StreamingDataset,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **torch_options: Any,
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise UsageError(
                f"StreamingDataLoader needs a StreamingDataset, not a {type(dataset).__name__}."
            )
        batch_size = dataset._cluster.batch_size
        for name, value in {**_NEUTRAL, "batch_size": batch_size}.items():
            if name in torch_options and torch_options[name] == value:
                del torch_options[name]
        if unknown := [name for name in torch_options if name not in _PASSED_ON]:
            raise UsageError(
                f"StreamingDataLoader does not take {options.quoted(unknown)}. The dataset "
                "decides the batches and their order: give it batch_size, shuffle and tail."
            )
        collate_fn = collate_fn or _torch_collate
        super().__init__(
            dataset, batch_size, num_workers=num_workers, collate_fn=collate_fn, **torch_options
        )
        self._sampler_epoch = SamplerEpoch(dataset.set_epoch)
        self.sampler.set_epoch = self._sampler_epoch  # type: ignore[attr-defined]
        self._start = Position(dataset._epoch.value)
        self._changes_seen = dataset._epoch.changes
        self._pass: _Pass | None = None
        self._stats: dict[str, float] = {**dict.fromkeys(COUNTERS, 0), "wait_seconds": 0.0}
        self._workers: tuple[DataLoader[Any], Steps] | None = None

    @property  # type: ignore[override]
    def dataset(self) -> StreamingDataset:
        """The dataset that this loader reads."""
        dataset: StreamingDataset = vars(self)["dataset"]
        # To resume, Trainer builds another loader round the dataset, and tells neither the epoch.
        if (epoch := callers.resumed_epoch()) is not None:
            dataset.set_epoch(epoch)
        return dataset

    @dataset.setter
    def dataset(self, dataset: StreamingDataset) -> None:
        vars(self)["dataset"] = dataset  # Lightning looks there.

    def set_epoch(self, epoch: int) -> None:
        """The same as the dataset's `set_epoch`."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON. All ranks give the same at a step."""
        self._follow_dataset()
        position = self._pass.share.position_after(self._pass.done) if self._pass else self._start
        return states.save(self.dataset._pipeline.identity, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the epoch that `state` was saved in."""
        pipeline = self.dataset._pipeline
        self._start, self._pass = states.load(pipeline.identity, pipeline.blend.rows, state), None
        self._changes_seen = self.dataset._epoch.changes

    def stats(self) -> dict[str, float]:
        """Totals over this loader's life, from all its workers.

        They are `bytes_fetched` from the dataset's store, `requests` to it, `cache_hits`,
        `retries`, and `wait_seconds`, the time that the consumer has waited for batches.
        """
        return dict(self._stats)

    def __len__(self) -> int:
        """The batches in a whole epoch, on every rank."""
        watch_cache(self, self.dataset._pipeline.blend.layout, is_strict=False)
        return self.dataset._share(Position()).deal.steps

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._follow_lightning()
        self._follow_dataset()
        # A loop over exactly len() batches never asks for more, so the pass could not end itself.
        if self._pass and self._pass.is_through:
            self._start = Position(self._pass.share.epoch + 1)
        self._pass = _Pass(self.dataset._share(self._start))
        guards.refuse_sharing_again(self._pass.share.deal.ranks)
        self.dataset._warn(self._pass.share)
        return self._counted(self._pass, self._batches(self._pass.share))

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            "A StreamingDataLoader is no dataset, and can only be iterated. "
            f"Give a trainer a view of its dataset:\n{guards.WAYS_IN}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}

    def _follow_dataset(self) -> None:
        """Obey a call of `set_epoch`. Naming the epoch of a loaded state keeps its place."""
        epoch = self.dataset._epoch
        if epoch.changes == self._changes_seen:
            return
        self._changes_seen = epoch.changes
        if epoch.value != self._start.epoch or (self._pass and self._pass.is_through):
            self._start, self._pass = Position(epoch.value), None

    def _follow_lightning(self) -> bool:
        """Move on if it has: it may have cut an epoch short, or resumed from the end of one."""
        epoch = self._sampler_epoch.take_lightnings()
        if epoch <= self._start.epoch:
            return False
        self._start, self._pass = Position(epoch), None
        return True

    def _counted(self, current: _Pass, batches: Generator[Any, None, None]) -> Iterator[Any]:
        # On resuming, Lightning starts the pass before it names the epoch.
        if self._follow_lightning():
            del batches
            yield from self
            return
        layout = self.dataset._pipeline.blend.layout
        with closing(batches):
            asked = time.perf_counter()
            for batch, counts in batches:
                self._stats["wait_seconds"] += time.perf_counter() - asked
                for name, amount in counts.items() if counts else ():
                    self._stats[name] += amount
                current.done += 1
                yield guards.with_asked_attention(batch, layout)  # Here, masks cross no pipe.
                asked = time.perf_counter()
        if self._pass is current:
            self._start, self._pass = Position(current.share.epoch + 1), None

    def _batches(self, share: Share) -> Generator[Any, None, None]:
        collate_fn = None if self.collate_fn is _torch_collate else self.collate_fn
        if collate_fn is not None and (layout := self.dataset._pipeline.blend.layout):
            collate_fn = CheckedCollator(collate_fn, layout, checks_bounds=False)
        batcher = Batcher(self.dataset, collate_fn)
        if not self.num_workers and not self.pin_memory:
            return batcher.batches(share)
        if self._workers is None or not self.persistent_workers:
            steps = Steps(self.num_workers, self.persistent_workers)
            settings = {name: getattr(self, name) for name in ("num_workers", *_PASSED_ON)}
            loader = DataLoader(batcher, None, sampler=steps, collate_fn=_unchanged, **settings)
            self._workers = loader, steps
        loader, steps = self._workers
        return steps.start(share, batcher.bundle(), loader.__iter__)


def _torch_collate(rows: list[Any]) -> Any:
    """Stands for no `collate_fn`. Only a torch loader that is rebuilt from this one calls it."""
    return default_collate(rows)


def _unchanged(batch: Any) -> Any:
    return batch
