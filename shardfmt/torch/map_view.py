"""All ranks' rows by number, for loaders that share out indices: the core of `as_map()`."""

import operator
import os
import warnings
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from shardfmt import options
from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.types import INDEX
from shardfmt.plan.history import Position
from shardfmt.plan.numbering import Numbering
from shardfmt.storage.activity import Activity
from shardfmt.torch.batches import refuse_batch_attention
from shardfmt.torch.dataset import RankDataset
from shardfmt.torch.origin import Origin, Place
from shardfmt.torch.transform import log_failures

_COSTLY = 2**30
# A pass keeps its stream while another, such as an evaluation, runs inside it.
_OPEN_STREAMS = 2


class RowView(Dataset[Any]):
    """A map-style dataset of all ranks' rows in one epoch.

    Batch k is meant for rank k mod ranks. On several ranks, the length is a whole number of global
    batches, with the filler last. Rows that are asked for in order are streamed. Any other order is
    right too, but costs a block for each sample.

    A subclass that knows more of the calling loader overrides `_numbering` and `_treat_filler`.
    """

    def __init__(self, dataset: RankDataset) -> None:
        refuse_batch_attention(dataset._pipeline.layout)
        if dataset._pipeline.budget is not None:
            raise _cannot_keep("the batches of a Budget")
        if dataset._pipeline.steps is not None:
            raise _cannot_keep("the order or the place of a run by steps")
        self._dataset, self._pipeline = dataset, dataset._pipeline
        self._cursor = dataset._cursor.follower()
        self._readers: dict[int, _BatchReader] = {}

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the rows' order, of the passes that start from now on."""
        self._cursor.set_epoch(options.whole("epoch", epoch, 0))

    def __len__(self) -> int:
        return len(self._numbering())

    def __getitem__(self, index: int) -> Any:
        """One row. Under `Pad` it is as wide as the widest, so that it stacks with any other."""
        numbering = self._numbering()
        positions, filler = numbering.rows(_numbers([index], len(numbering)))
        _, blank = self._treat_filler(filler)
        start, place = numbering.share.start, Place.of(self._pipeline, numbering.share, positions)
        batch = self._reader().random_access.batch(start, positions, blank, widest=True)
        origin = Origin(self._pipeline, place, blank, start, widest=True)
        return self._finished(batch, origin, filler)[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        numbering = self._numbering()
        numbers = _numbers(indices, len(numbering))
        if not len(numbers):
            return []
        positions, filler = numbering.rows(numbers)
        kept, blank = self._treat_filler(filler)
        batch = self._reader().batch(numbering, numbers, positions[kept], blank[kept])
        place = Place.of(self._pipeline, numbering.share, positions[kept])
        origin = Origin(self._pipeline, place, blank[kept], numbering.share.start)
        return self._finished(batch, origin, filler[kept])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def _numbering(self) -> Numbering:
        """Which row each number means."""
        return Numbering(self._dataset._share(Position(self._cursor.latest_epoch)))

    def _treat_filler(self, filler: Flags) -> tuple[Flags, Flags]:
        """Which of a batch's rows to keep, and which to build as filler and not as plain copies."""
        return np.ones_like(filler), filler

    def _finished(self, batch: Any, origin: Origin, filler: Flags) -> list[Any]:
        if isinstance(batch, dict) and INDEX in batch and filler.any():
            batch[INDEX][filler] = -1
        rows, failures = self._dataset._transform.transformed(batch, origin)
        log_failures(failures)
        return self._dataset._with_attention(rows)

    def _reader(self) -> "_BatchReader":
        # A forked worker leaves its parent's alone: the threads did not come with it.
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = _BatchReader(self._pipeline)
        return self._readers[os.getpid()]


def _cannot_keep(what: str) -> UsageError:
    return UsageError(
        f"A view hands out single rows to any sampler, so it cannot keep {what}. Give the dataset "
        "itself to a StreamingDataLoader, TrainerMixin or AccelerateLoader."
    )


def _numbers(indices: Iterable[int], length: int) -> Ints:
    try:
        return np.array([range(length)[operator.index(each)] for each in indices], np.int64)
    except IndexError:
        raise IndexError(f"The view has only {length:,} rows.") from None


class _BatchReader:
    """One process's batches by their rows' numbers: streamed while they come in order."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self.random_access = pipeline, pipeline.random_access()
        self._streams: dict[object, Generator[Any, None, None]] = {}
        """By the request that each will answer next. The one used last comes last."""
        self._expected: object = None
        """The request that would follow the last one in order."""
        self._has_warned = False

    def batch(self, numbering: Numbering, numbers: Ints, positions: Ints, filler: Flags) -> Any:
        """The batch of these numbers, from a stream if they come in order.

        A stream starts only with a worker's first batch, or its second in a row.

        Single rows from a random sampler look like batches too, and each would cost a window.
        """
        share, worker = numbering.share, get_worker_info()
        workers, batch = worker.num_workers if worker else 1, numbering.batch(numbers)
        if batch is None:
            self._expected = None
            return self._out_of_order(share.start, positions, filler)
        stride = workers * share.deal.ranks
        series = share.epoch, share.deal, numbering.spread
        request, expected = (series, batch), self._expected
        self._expected = series, batch + stride
        stream = self._streams.pop(request, None)  # So that it is not kept after an error.
        if stream is None:
            if request != expected and batch >= stride:
                return self._out_of_order(share.start, positions, filler)
            stream = self._pipeline.stream(numbering.stream(batch, workers), Activity(), True)
        built = next(stream)
        if batch + stride >= numbering.streamed_batches:
            stream.close()
            return built
        self._streams[self._expected] = stream
        if len(self._streams) > _OPEN_STREAMS:
            self._streams.pop(next(iter(self._streams))).close()
        return built

    def _out_of_order(self, start: Position, positions: Ints, filler: Flags) -> Any:
        if not self._has_warned and self.random_access.decoded > _COSTLY:
            self._has_warned = True
            warnings.warn(
                "This view is being read out of order, at the cost of a block for each sample. "
                "Shuffle with the dataset's shuffle=True, and read the view in order, in whole "
                'batches: in TrainingArguments, set train_sampling_strategy="sequential" (from '
                "transformers 5), or use shardfmt.TrainerMixin.",
                stacklevel=2,
            )
        return self.random_access.batch(start, positions, filler)
