"""A pass over a dataset's rows, with the state that torchdata's `StatefulDataLoader` saves."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from operator import length_hint
from typing import Any

from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.history import Position

Read = Callable[[Share], Generator[list[Any], None, None]]
"""Gives the rows of each batch in a share."""
ShareAt = Callable[[Position], Share]
"""Gives the rank's share from a position on."""


@dataclass
class _Progress:
    """How far one reader is in its share, in rows."""

    share: Share
    begun: int = 0
    """The rows up to the end of the batch in hand."""
    left: Iterator[Any] = field(default_factory=lambda: iter(()))

    def batches(self, read: Read) -> Generator[Iterator[Any], None, None]:
        """An iterator over each batch's rows. After an error, the same batch is tried again."""
        while True:
            share = self.share
            steps, skipped = divmod(self.begun, share.deal.batch_size)
            rest = share.of_worker(share.first + steps * share.stride, share.stride)
            try:
                with closing(read(rest)) as batches:
                    for rows in batches:
                        self.begun += len(rows) - skipped
                        self.left, skipped = iter(rows[skipped:] if skipped else rows), 0
                        yield self.left
                return
            except (Exception, KeyboardInterrupt) as error:
                # Raised here, it would end the chain, and the pass would look complete.
                yield _raising(error)


def _raising(error: BaseException) -> Iterator[Any]:
    yield from ()
    raise error


class RowIterator(chain[Any]):
    """The rows of one reader's share. As a `chain` of batches, it runs no Python for each row."""

    _progress: _Progress
    _batches: Generator[Iterator[Any], None, None]
    _pipeline: Pipeline
    _share_at: ShareAt
    _start: dict[str, Any] | None = None
    """The saved form of the share's start. torchdata asks for a state after every batch."""

    @classmethod
    def of(cls, read: Read, share: Share, pipeline: Pipeline, share_at: ShareAt) -> "RowIterator":
        progress = _Progress(share)
        batches = progress.batches(read)
        rows: Any = cls.from_iterable(batches)
        rows._progress, rows._batches = progress, batches
        rows._pipeline, rows._share_at = pipeline, share_at
        return rows  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        rows = progress.begun - length_hint(progress.left)
        self._start = self._start or self._pipeline.save(progress.share.start)
        return {"position": dict(self._start), "cluster": self._cluster(), "rows": rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the first row is taken."""
        try:
            start = self._pipeline.load(state["position"])
        except UsageError as error:
            raise UsageError(f"{error}\nOnly a StreamingDataLoader can take changes.") from None
        if state["cluster"] != self._cluster():
            raise UsageError(
                f"The state was saved with {state['cluster']}, but here there are "
                f"{self._cluster()}.\nUse the same. Only a StreamingDataLoader resumes on others."
            )
        progress, self._start = self._progress, None
        first, stride = progress.share.first, progress.share.stride
        progress.share = self._share_at(start).of_worker(first, stride)
        progress.begun = state["rows"]

    def close(self) -> None:
        self._batches.close()
        list(self._progress.left)

    def _cluster(self) -> str:
        share = self._progress.share
        return (
            f"{share.deal.ranks} ranks, {share.stride} readers a rank, {share.lanes.count} lanes, "
            f"batches of {share.deal.batch_size} and tail={share.deal.tail!r}"
        )
