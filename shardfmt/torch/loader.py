"""Whole batches, epochs, and a state to resume from: the core of `StreamingDataLoader`."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, default_collate

from shardfmt import options
from shardfmt.batch.cursor import Cursor, Pass
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.history import Position
from shardfmt.plan.layouts import Pack
from shardfmt.read.dataset import Dataset
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import COUNTERS
from shardfmt.torch.batches import (
    TRANSFORM_ERRORS,
    BatchBuilder,
    Built,
    Collator,
    with_asked_attention,
)
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.workers import WorkerPool

_PASSED_ON = (
    *("generator", "multiprocessing_context", "persistent_workers", "pin_memory"),
    *("prefetch_factor", "timeout", "worker_init_fn"),
)
# Code that rebuilds a DataLoader from its attributes passes these too.
_NEUTRAL = {
    "batch_sampler": None,
    "drop_last": False,
    "in_order": True,
    "pin_memory_device": "",
    "sampler": None,
}


# Users get this class as `StreamingDataLoader`, a subclass in `integrations` with its docstring.
class BatchLoader(DataLoader[Any]):
    """A loader that yields a `StreamingDataset`'s batches, epoch after epoch, and can resume.

    It builds whole batches at once, which is much faster than torch's collation of rows. In return
    it takes no sampler: the dataset decides the batches and their order.

    Each iteration over the loader is a pass, with a position of its own. A whole pass moves the
    loader to the next epoch, and one that is broken off moves nothing. A run by steps has no
    epochs. The loader then has one position, and every pass goes on from it.

    Args:
        num_workers: Worker processes. They do not change the batches, and tokens rarely need any.
        collate_fn: Makes a batch from a list of rows. By default, numbers and arrays of one shape
            become tensors, and other values stay lists.
        **torch_options: `pin_memory`, `persistent_workers`, `prefetch_factor`, `timeout`,
            `multiprocessing_context`, `worker_init_fn` and `generator`, as in torch.
    """

    def __init__(
        self,
        dataset: RankDataset,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **torch_options: Any,
    ) -> None:
        if not isinstance(dataset, RankDataset):
            raise UsageError(
                f"StreamingDataLoader needs a StreamingDataset, not a {type(dataset).__name__}."
            )
        batch_size = None if dataset._pipeline.budget else dataset._cluster.batch_size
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
        self._dataset, self._cursor = dataset, dataset._cursor.follower()
        # Loops that were written for a DistributedSampler call this. A bound method would form a
        # cycle, which would keep persistent workers alive after their loader.
        self.sampler.set_epoch = partial(_set_epoch, dataset, self._cursor)  # type: ignore[attr-defined]
        self._stats: dict[str, float] = dict.fromkeys((*COUNTERS, TRANSFORM_ERRORS), 0)
        self._stats["wait_seconds"] = 0.0
        self._persistent_pool: WorkerPool | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of later passes, here and on the dataset.

        The dataset's other loaders follow, unless they are in the middle of an epoch. Naming the
        epoch of a loaded state keeps its place.
        """
        _set_epoch(self._dataset, self._cursor, epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON. At each step it is equal on all ranks.

        It describes the pass that yielded last, with two exceptions:

        - A peek inside a pass does not count, once its iterator is dropped. A peek is an inner pass
          that took one batch, or got no further than the outer pass.
        - After `load_state_dict`, or after `set_epoch` between passes, it is the place where the
          next pass will begin.
        """
        return self._dataset._saved(self._cursor.position)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        allow_changes: bool = False,
        earlier: Iterable[Dataset] = (),
    ) -> None:
        """Resume from a state: the next pass is the rest of its epoch, or of its run by steps.

        Args:
            allow_changes: Accept other weights, sources, selections and layouts. Each source goes
                on with the tokens that it has not yet delivered. The changes are logged.
            earlier: The views that an unfinished pass over a source has used, if they differ from
                today's. A state holds only their digests.
        """
        pipeline, readers = self._dataset._pipeline, _readers_of(earlier)
        self._cursor.load(pipeline.load(state, allow_changes=allow_changes, earlier=readers))

    def skip(self, steps: int) -> None:
        """Pass over the next steps without reading them, also inside a loop. They count as done.

        Every rank must skip the same steps.
        """
        dataset, steps = self._dataset, options.whole("steps", steps, 0)
        blend, ranks = dataset._pipeline.blend, dataset._ranks.resolve()[1]
        if steps:
            self._cursor.skip(dataset._cluster.after(blend, self._cursor.position, steps, ranks))

    def samples_at(
        self, step: int, *, rank: int | None = None, earlier: Iterable[Dataset] = ()
    ) -> list[dict[str, Any]]:
        """The samples in a past or future step, with a dict for each piece of a row.

        Its keys are `step`, `rank`, `row`, `source`, `dataset`, `index`, `id`, and under a layout
        the piece's `start` and `length` in its sample. Filler is left out.

        Args:
            step: It counts from 0, on through all epochs and resumes.
            rank: By default all ranks.
            earlier: The views and datasets that the run used at that step, and has since dropped.
        """
        share = self._dataset._share(self._cursor.position)
        return self._dataset._pipeline.trace(share, _readers_of(earlier)).samples_at(step, rank)

    def stats(self) -> dict[str, float]:
        """Totals over this loader's life, from all its workers.

        They are `bytes_fetched` from the dataset's store, `requests` to it, `cache_hits`,
        `retries`, `transform_errors`, the rows that `on_error` has made filler, and
        `wait_seconds`, the time that the consumer has waited for batches.
        """
        return dict(self._stats)

    def __len__(self) -> int:
        """The batches in a whole epoch, or in the whole run by steps, on every rank."""
        return self._dataset._pipeline.steps or self._dataset._share(Position()).deal.steps

    def __iter__(self) -> "BatchIterator":  # type: ignore[override]
        self._dataset._warn(self._dataset._share(self._cursor.start))
        return BatchIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent_pool": None}

    def _collator(self) -> Collator | None:
        """The user's `collate_fn`, if there is one."""
        return None if self.collate_fn is _torch_collate else self.collate_fn

    def _stream(
        self, builder: BatchBuilder, share: Share, is_new_pass: bool
    ) -> Generator[Built, None, None]:
        """A share's batches, from this process or from workers.

        A new pass takes the persistent workers, since the one that had them has usually been left.
        If that one goes on after all, it waits for nobody: it starts workers of its own.
        """
        if not self.num_workers and not self.pin_memory:
            return builder.batches(share)
        settings = {name: getattr(self, name) for name in ("num_workers", *_PASSED_ON)}
        pool = self._persistent_pool
        if self.persistent_workers and pool is None:
            pool = self._persistent_pool = WorkerPool(builder, settings)
        elif pool is None or (pool.is_busy and not is_new_pass):
            pool = WorkerPool(builder, settings | {"persistent_workers": False})
        return pool.batches(share)


class BatchIterator(Iterator[Any]):
    """One pass over a loader.

    The pass counts its own batches, and a stream can start at any step. So when its stream is lost,
    to an error or to a newer pass that took the workers, the next call opens another in place. A
    generator would look complete after an error.
    """

    _pass: Pass | None = None

    def __init__(self, loader: BatchLoader) -> None:
        self._loader, self._cursor, self._stats = loader, loader._cursor, loader._stats
        dataset = loader._dataset
        self._builder = BatchBuilder(dataset._pipeline, dataset._transform, loader._collator())
        layout = dataset._pipeline.layout
        # Bounds are added in this process, so that masks need not be sent.
        needs_bounds = isinstance(layout, Pack) and (
            layout.attention is not None or self._builder.runs_user_code
        )
        self._bounded_layout = layout if needs_bounds else None
        self._stream: Generator[Built, None, None] | None = None
        self.restart()

    def restart(self) -> None:
        """Begin again, from where the loader's next pass would."""
        self.close()
        self._pass = self._cursor.begin(self._loader._dataset._share(self._cursor.start))
        if self._pass is not None:
            self._stream = self._loader._stream(self._builder, self._pass.share, is_new_pass=True)

    @property
    def has_yielded(self) -> bool:
        return self._pass is None or self._pass.done > 0

    @property
    def latest(self) -> tuple[Share, int]:
        """The share that the latest batch belongs to, and which of its steps that was."""
        assert self._pass is not None
        return self._pass.share, self._pass.done - 1

    def __next__(self) -> Any:
        if self._pass is not None and self._cursor.has_moved(self._pass):
            if self._cursor.epoch == self._pass.start.epoch:
                self.restart()
            else:
                self.close()
        if (current := self._pass) is None:
            raise StopIteration
        asked = perf_counter()
        try:
            built = None if self._stream is None else next(self._stream, None)
            if built is None and current.is_under_way:
                rest = current.share.of_worker(current.done, 1)
                self._stream = self._loader._stream(self._builder, rest, is_new_pass=False)
                built = next(self._stream)
            if built is not None:
                batch, counts = built
                if self._bounded_layout is not None:
                    batch = with_asked_attention(batch, self._bounded_layout)
        except BaseException:
            self._close_stream()
            raise
        if built is None:
            self._pass = self._stream = None
            self._cursor.finish(current)
            raise StopIteration
        self._stats["wait_seconds"] += perf_counter() - asked
        if counts:
            for name, amount in counts.items():
                self._stats[name] += amount
        self._cursor.advance(current)
        return batch

    def close(self) -> None:
        """Leave the pass, and let go of its threads and workers."""
        if self._pass is not None:
            self._cursor.abandon(self._pass)
            self._pass = None
            self._close_stream()

    __del__ = close

    def _close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


def _readers_of(earlier: Iterable[Dataset]) -> list[Reader]:
    views = [earlier] if isinstance(earlier, Dataset | str) else list(earlier or ())
    if others := [each for each in views if not isinstance(each, Dataset)]:
        raise UsageError(
            f"earlier takes a list of open datasets and views, not {others[0]!r:.60}. "
            "Make each as the run did, with shardfmt.open, select and exclude."
        )
    return [each._reader for each in views]


def _set_epoch(dataset: RankDataset, cursor: Cursor, epoch: int) -> None:
    with dataset._cursor.set_by(cursor):
        dataset.set_epoch(epoch)


def _torch_collate(rows: list[Any]) -> Any:
    """Stands for no `collate_fn`. Only a torch loader that is rebuilt from this one calls it."""
    return default_collate(rows)
