"""A pass over a dataset's rows, with the state that torchdata's `StatefulDataLoader` saves."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import length_hint
from typing import Any

from shardfmt.errors import UsageError
from shardfmt.plan import state as states
from shardfmt.plan.cluster import Share
from shardfmt.plan.state import Identity, Position

Read = Callable[[Share], Generator[list[Any], None, None]]
"""Gives the rows of each batch in a share."""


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
    _identity: Identity

    @classmethod
    def of(cls, read: Read, share: Share, identity: Identity) -> "RowIterator":
        progress = _Progress(share)
        batches = progress.batches(read)
        rows: Any = cls.from_iterable(batches)
        rows._progress, rows._batches, rows._identity = progress, batches, identity
        return rows  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        rows = progress.begun - length_hint(progress.left)
        position = states.save(self._identity, Position(progress.share.epoch))
        return {"position": position, "cluster": self._cluster(), "rows": rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the first row is taken."""
        epoch = states.load(self._identity, 0, state["position"]).epoch
        if state["cluster"] != self._cluster():
            raise UsageError(
                f"The state was saved with {state['cluster']}, but here there are "
                f"{self._cluster()}.\nUse the same. Only a StreamingDataLoader resumes on others."
            )
        self._progress.share = replace(self._progress.share, epoch=epoch)
        self._progress.begun = state["rows"]

    def close(self) -> None:
        self._batches.close()
        list(self._progress.left)

    def _cluster(self) -> str:
        share = self._progress.share
        return (
            f"{share.deal.ranks} ranks, {share.stride} readers a rank, {share.lanes.count} lanes, "
            f"batches of {share.deal.batch_size} and tail={share.deal.tail!r}"
        )
