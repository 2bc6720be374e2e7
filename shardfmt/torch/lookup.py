"""One process's batches by their rows' numbers: streamed when they come in order."""

import warnings
from collections.abc import Generator
from typing import Any

from torch.utils.data import get_worker_info

from shardfmt.batch.pipeline import Pipeline
from shardfmt.batch.scattered import Scattered
from shardfmt.batch.windows import stream_batches
from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.numbering import Numbering
from shardfmt.storage.activity import Activity

_COSTLY = 2**30


class Lookup:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self.scattered = pipeline, Scattered(pipeline)
        self._stream: Generator[Any, None, None] | None = None
        self._expected: tuple[object, ...] = ()
        self._has_warned = False

    def batch(self, numbering: Numbering, numbers: Ints, positions: Ints, filler: Flags) -> Any:
        """A stream starts only with a worker's first batch, or its second in a row.

        Single rows from a random sampler look like batches too, and each would cost a window.
        """
        share, worker = numbering.share, get_worker_info()
        workers, batch = worker.num_workers if worker else 1, numbering.batch(numbers)
        stride = workers * share.deal.ranks
        follows = self._expected == (share.epoch, share.deal, batch)
        self._expected = () if batch is None else (share.epoch, share.deal, batch + stride)
        if not follows:
            self._close()
        if batch is None or not (follows or batch < stride):
            self._warn_if_costly()
            return self.scattered.batch(share.epoch, positions, filler)
        # After an error, the stream is finished, and must not be kept.
        stream, self._stream = self._stream, None
        stream = stream or stream_batches(
            self._pipeline, numbering.stream(batch, workers), Activity(), narrow=True
        )
        built, self._stream = next(stream), stream
        if batch + stride >= numbering.streamed_batches:
            self._close()
        return built

    def _close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _warn_if_costly(self) -> None:
        if not self._has_warned and self.scattered.decoded > _COSTLY:
            self._has_warned = True
            warnings.warn(
                "This view is being read out of order, at the cost of a block for each sample. "
                "Shuffle with the dataset's shuffle=True, and read the view in order, in whole "
                'batches: in TrainingArguments, set train_sampling_strategy="sequential".',
                stacklevel=2,
            )
