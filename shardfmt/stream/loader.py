"""`StreamingDataLoader`: whole batches, epochs, and a state to resume from."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.plan import state as states
from shardfmt.plan.cluster import Share
from shardfmt.plan.state import Position
from shardfmt.storage.activity import COUNTERS
from shardfmt.stream.dataset import StreamingDataset
from shardfmt.stream.workers import Batcher, Steps

_PASSED_ON = (
    *("generator", "multiprocessing_context", "persistent_workers", "pin_memory"),
    *("prefetch_factor", "timeout", "worker_init_fn"),
)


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

    dataset: StreamingDataset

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
        if torch_options.get("batch_size") == batch_size:
            del torch_options["batch_size"]
        if unknown := [name for name in torch_options if name not in _PASSED_ON]:
            raise UsageError(
                f"StreamingDataLoader does not take {options.quoted(unknown)}. The dataset "
                "decides the batches and their order: give it batch_size, shuffle and tail."
            )
        super().__init__(
            dataset, batch_size, num_workers=num_workers, collate_fn=collate_fn, **torch_options
        )
        self._own_collate = None if collate_fn else self.collate_fn
        self._start = Position(dataset._epoch.value)
        self._changes_seen = dataset._epoch.changes
        self._pass: _Pass | None = None
        self._stats: dict[str, float] = {**dict.fromkeys(COUNTERS, 0), "wait_seconds": 0.0}
        self._workers: tuple[DataLoader[Any], Steps] | None = None

    def set_epoch(self, epoch: int) -> None:
        """The same as the dataset's `set_epoch`."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON. All ranks give the same at a step."""
        self._follow_dataset()
        position = self._pass.share.position_after(self._pass.done) if self._pass else self._start
        return states.save(self.dataset._feed.identity, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the epoch that `state` was saved in."""
        feed = self.dataset._feed
        self._start, self._pass = states.load(feed.identity, feed.blend.rows, state), None
        self._changes_seen = self.dataset._epoch.changes

    def stats(self) -> dict[str, float]:
        """Totals over this loader's life, from all its workers.

        They are `bytes_fetched` from the dataset's store, `requests` to it, `cache_hits`,
        `retries`, and `wait_seconds`, the time that the consumer has waited for batches.
        """
        return dict(self._stats)

    def __len__(self) -> int:
        """The batches in a whole epoch, on every rank."""
        return self.dataset._share(Position()).deal.steps

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._follow_dataset()
        # A loop over exactly len() batches never asks for more, so the pass could not end itself.
        if self._pass and self._pass.is_through:
            self._start = Position(self._pass.share.epoch + 1)
        self._pass = _Pass(self.dataset._share(self._start))
        self.dataset._warn(self._pass.share)
        return self._counted(self._pass, self._batches(self._pass.share))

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

    def _counted(self, current: _Pass, batches: Generator[Any, None, None]) -> Iterator[Any]:
        with closing(batches):
            asked = time.perf_counter()
            for batch, counts in batches:
                self._stats["wait_seconds"] += time.perf_counter() - asked
                for name, amount in counts.items() if counts else ():
                    self._stats[name] += amount
                current.done += 1
                yield batch
                asked = time.perf_counter()
        if self._pass is current:
            self._start, self._pass = Position(current.share.epoch + 1), None

    def _batches(self, share: Share) -> Generator[Any, None, None]:
        collate_fn = None if self.collate_fn is self._own_collate else self.collate_fn
        batcher = Batcher(self.dataset, collate_fn)
        if not self.num_workers and not self.pin_memory:
            return batcher.batches(share)
        if self._workers is None or not self.persistent_workers:
            steps = Steps(self.num_workers, self.persistent_workers)
            settings = {name: getattr(self, name) for name in ("num_workers", *_PASSED_ON)}
            loader = DataLoader(batcher, None, sampler=steps, collate_fn=_unchanged, **settings)
            self._workers = loader, steps
        loader, steps = self._workers
        return steps.start(share, loader.__iter__)


def _unchanged(batch: Any) -> Any:
    return batch
