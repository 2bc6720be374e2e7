"""Building batches in DataLoader workers.

The main process tells the workers which step to build, so they keep no epoch or position that
could go stale, whether they persist or not.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import count
from typing import Any

from torch.utils.data import Dataset, Sampler, get_worker_info

from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.read.stream import stream_batches
from shardfmt.storage.activity import Activity
from shardfmt.stream.collate import TokenBatch, collate, to_tensors
from shardfmt.stream.dataset import StreamingDataset

Step = tuple[int, Share | None]
"""A step's number and, with each worker's first step of a pass, the rank's share."""

Built = tuple[Any, dict[str, int] | None]
"""A batch, and what reading has cost since the one before."""


class Steps(Sampler[Step]):
    """The steps of the pass that `start` began."""

    def __init__(self, workers: int, persist: bool) -> None:
        self._workers, self._persist = max(1, workers), persist
        self._number = 0
        self._share: Share

    def start(
        self, share: Share, batches: Callable[[], Iterator[Any]]
    ) -> Generator[Any, None, None]:
        self._share = share
        self._number += 1
        return self._guarded(self._number, batches())

    def __iter__(self) -> Iterator[Step]:
        share = self._share
        return ((step, share if step < self._workers else None) for step in range(share.deal.steps))

    def _guarded(self, number: int, batches: Iterator[Any]) -> Generator[Any, None, None]:
        while number == self._number:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception:
                # The error's traceback keeps the workers alive, and later forks would inherit them.
                if not self._persist:
                    getattr(batches, "_shutdown_workers", lambda: None)()
                raise
            yield batch
        raise UsageError(
            "A new pass has taken over this loader's persistent workers. "
            "For passes side by side, give each its own loader."
        )


class Batcher(Dataset[Any]):
    def __init__(
        self, dataset: StreamingDataset, collate_fn: Callable[[list[Any]], Any] | None
    ) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn
        self._stream: Iterator[tuple[int, Any]] = iter(())

    def batches(self, share: Share) -> Generator[Built, None, None]:
        dataset, collate_fn, activity = self.dataset, self._collate_fn, Activity()
        as_stored = dataset._transform is None
        ragged = dataset._feed.ragged_columns() if as_stored else frozenset()
        in_worker = get_worker_info() is not None
        finish = TokenBatch if in_worker else to_tensors
        with closing(stream_batches(dataset._feed, share, activity, in_worker)) as batches:
            for batch in batches:
                if collate_fn:
                    built = collate_fn(dataset._rows(batch))
                elif as_stored and isinstance(batch, dict):
                    built = finish(batch)
                else:
                    built = collate(dataset._rows(batch), ragged)
                yield built, activity.take_counts()

    def __getitem__(self, order: Step) -> Any:
        """torch hands steps to its workers in turn, so each goes on with a stream of its own."""
        step, share = order
        if share is not None:
            worker = get_worker_info()
            stride = worker.num_workers if worker else 1
            self._stream = zip(count(step, stride), self.batches(share.of_worker(step, stride)))
        built, batch = next(self._stream, (None, None))
        if built != step:
            raise RuntimeError(f"A worker was asked for step {step}, but its next one is {built}.")
        return batch
