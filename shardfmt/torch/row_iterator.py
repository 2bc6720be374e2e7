"""A worker's pass over its rows, with the state that torchdata's `StatefulDataLoader` saves."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import length_hint
from typing import Any

from shardfmt.errors import UsageError
from shardfmt.integrations.autodetect import callers
from shardfmt.plan import state as states
from shardfmt.plan.cluster import Share
from shardfmt.plan.state import Identity, Position

Read = Callable[[Share], Generator[list[Any], None, None]]


@dataclass
class _Progress:
    share: Share
    begun: int = 0
    """The rows up to the end of the batch in hand."""
    left: Iterator[Any] = field(default_factory=lambda: iter(()))

    def batches(self, read: Read) -> Generator[Iterator[Any], None, None]:
        share = self.share
        steps, skipped = divmod(self.begun, share.deal.batch_size)
        with closing(
            read(share.of_worker(share.first + steps * share.stride, share.stride))
        ) as rest:
            for rows in rest:
                self.begun += len(rows) - skipped
                self.left, skipped = iter(rows[skipped:]), 0
                yield self.left


class RowPass(chain[Any]):
    """As a `chain` of batches, it runs no Python code for each row."""

    _progress: _Progress
    _batches: Generator[Iterator[Any], None, None]
    _identity: Identity

    @classmethod
    def of(cls, read: Read, share: Share, identity: Identity) -> "RowPass":
        progress = _Progress(share, _rows_of_stateless_checkpoint())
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


def _rows_of_stateless_checkpoint() -> int:
    """The rows done, if torchdata is loading a state that holds only a count of batches.

    Checkpoints from shardfmt's first release are such. Without workers, torchdata leaves it to an
    iterator that has a state to skip ahead, and yet gives it nothing to load.
    """
    for frame in callers.frames():
        if frame.f_code.co_name == "load_state_dict" and callers.is_in(frame, "torchdata."):
            state, loader = frame.f_locals.get("state_dict", {}), frame.f_locals.get("self")
            if (state.get("fetcher_state") or {}).get("dataset_iter_state", ...) is None:
                size = getattr(getattr(loader, "_index_sampler", None), "batch_size", 1)
                return int(state["_num_yielded"] * size)
    return 0
