"""Building batches in DataLoader workers.

The main process tells the workers which step to build, so they keep no epoch or position that
could go stale, whether they persist or not.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, Sampler, get_worker_info

from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Pack
from shardfmt.storage.activity import Activity
from shardfmt.torch.collate import TokenBatch, collate, to_tensors
from shardfmt.torch.dataset import StreamingDataset
from shardfmt.torch.shared_memory import Trays

# A message from a worker costs as much as building several batches of tokens.
_BUNDLE_TOKENS, _LARGEST_BUNDLE = 2**17, 16


class Step(NamedTuple):
    """An order for a worker."""

    number: int
    bundle: int
    """How many of the worker's steps to build from there."""
    tray: int
    share: Share | None
    """The rank's, with each worker's first order of a pass."""


Built = tuple[Any, dict[str, int] | None]
"""A batch, and what reading has cost since the one before."""


class Steps(Sampler[Step]):
    """The steps of the pass that `start` began."""

    def __init__(self, workers: int, persist: bool) -> None:
        self._workers, self._persist = max(1, workers), persist
        self._lent, self._free = deque[int](), list[int]()
        self._number = 0
        self._share: Share
        self._bundle: int

    def start(
        self, share: Share, bundle: int, bundles: Callable[[], Iterator[Any]]
    ) -> Generator[Any, None, None]:
        """The batches, in order, of `bundles` that each hold up to `bundle` of one worker's."""
        self._share, self._bundle = share, bundle
        self._number += 1
        self._lent, self._free = deque(), []  # torch first waits out an earlier pass's orders.
        return self._guarded(self._number, share.deal.steps, bundles())

    def __iter__(self) -> Iterator[Step]:
        share, bundle, workers = self._share, self._bundle, self._workers
        return (
            Step(step, bundle, self._lend_tray(), share if step < workers else None)
            for first in range(0, share.deal.steps, workers * bundle)
            for step in range(first, min(first + workers, share.deal.steps))
        )

    def _lend_tray(self) -> int:
        self._lent.append(self._free.pop() if self._free else len(self._lent))
        return self._lent[-1]

    def _received(self, bundle: list[Built]) -> list[Built]:
        """Bundles come in the order of their orders."""
        self._free.append(self._lent.popleft())
        return bundle

    def _guarded(
        self, number: int, steps: int, bundles: Iterator[Any]
    ) -> Generator[Any, None, None]:
        waiting = [deque[Built]() for _ in range(self._workers)]
        for step in range(steps + 1):  # The last asks for one too many, which ends torch's pass.
            if number != self._number:
                raise UsageError(
                    "A new pass has taken over this loader's persistent workers. "
                    "For passes side by side, give each its own loader."
                )
            ours = waiting[step % self._workers]
            try:
                ours.extend(() if ours else self._received(next(bundles)))
            except StopIteration:
                return
            except Exception:
                # The error's traceback keeps the workers alive, and later forks would inherit them.
                if not self._persist:
                    getattr(bundles, "_shutdown_workers", lambda: None)()
                raise
            yield ours.popleft()


class Batcher(Dataset[Any]):
    def __init__(
        self, dataset: StreamingDataset, collate_fn: Callable[[list[Any]], Any] | None
    ) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn
        self._is_stored = not (collate_fn or dataset._transform.function)
        """Whether the batches hold the stored values, which no user's function has changed."""
        self._trays = Trays()
        self._stream: Iterator[tuple[int, Any]] = iter(())

    def batches(self, share: Share) -> Generator[Built, None, None]:
        dataset, collate_fn, activity = self.dataset, self._collate_fn, Activity()
        transform = dataset._transform
        as_stored = self._is_stored
        ragged = dataset._pipeline.ragged_columns() if as_stored else frozenset()
        in_worker = get_worker_info() is not None
        finish = TokenBatch if in_worker else to_tensors
        with closing(dataset._batches(share, activity, in_worker)) as batches:
            for batch, place in batches:
                if collate_fn:
                    built = transform.collated(collate_fn, batch, place)
                elif as_stored and isinstance(batch, dict):
                    built = finish(batch)
                else:
                    built = collate(transform.rows(batch, place), ragged)
                yield built, activity.take_counts()

    def bundle(self) -> int:
        """How many batches a worker sends at once. Users' functions may make them of any size."""
        dataset, layout = self.dataset, self.dataset._pipeline.blend.layout
        if not (isinstance(layout, Pack) and self._is_stored):
            return 1
        fitting = _BUNDLE_TOKENS // (layout.seq_len * dataset._cluster.batch_size)
        return max(1, min(_LARGEST_BUNDLE, fitting))

    def __getitem__(self, order: Step) -> Any:
        """torch hands orders to its workers in turn, so each goes on with a stream of its own."""
        (step, bundle, tray, share), worker = order, get_worker_info()
        if share is not None:
            stride = worker.num_workers if worker else 1
            self._stream = zip(count(step, stride), self.batches(share.of_worker(step, stride)))
        built = dict(islice(self._stream, bundle))
        if (first := next(iter(built), None)) != step:
            raise RuntimeError(f"A worker was asked for step {step}, but its next one is {first}.")
        batches = list(built.values())
        return self._trays.put(tray, batches) if worker and self._is_stored else batches
