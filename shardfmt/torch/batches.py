"""Making a loader's batches from the pipeline's: transform, collate, and mark the attention."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.storage.activity import Activity
from shardfmt.torch.attention import with_attention
from shardfmt.torch.collate import NarrowBatch, collate, collate_samples, to_tensors
from shardfmt.torch.transform import Transform

Collator = Callable[[list[Any]], Any]
Built = tuple[Any, dict[str, int] | None]
"""A batch, and what reading has cost since the one before."""


@dataclass(frozen=True)
class BatchBuilder:
    """All that a process needs to build batches. It holds no epoch and no position."""

    pipeline: Pipeline
    transform: Transform
    collate_fn: Collator | None

    @property
    def runs_user_code(self) -> bool:
        return self.collate_fn is not None or self.transform.function is not None

    def batches(self, share: Share, for_sending: bool = False) -> Generator[Built, None, None]:
        """A share's batches. `for_sending` leaves tokens narrow until they are unpickled."""
        # Rows for a user's function are widened as they are cut out of their batch.
        activity, narrow = Activity(), for_sending or self.runs_user_code
        with closing(self.pipeline.stream(share, activity, narrow)) as stored:
            for batch in self._finished(stored, share, for_sending):
                yield batch, activity.take_counts()

    def _finished(self, stored: Iterator[Any], share: Share, for_sending: bool) -> Iterator[Any]:
        if not self.runs_user_code and self.pipeline.layout is not None:
            return map(NarrowBatch if for_sending else to_tensors, stored)
        if not self.runs_user_code:
            return map(collate_samples, stored, repeat(self.pipeline.ragged_columns()))
        # Not `map`, which would end quietly if a user's function raised StopIteration.
        placed = zip(stored, self.transform.places(share), strict=False)
        if self.collate_fn is None:
            return (collate(self.transform.rows(batch, place)) for batch, place in placed)
        return (self.transform.collated(self.collate_fn, batch, place) for batch, place in placed)


def with_asked_attention(batch: Any, layout: Layout) -> Any:
    """`with_attention`, which must have had something to work on if the layout asks for it."""
    marked = with_attention(batch, layout)
    if marked is batch and isinstance(layout, Pack) and layout.attention:
        raise UsageError(
            f"attention={layout.attention!r} is worked out from position_ids, after transform and "
            "collate_fn. Have them return a dict that still holds that tensor."
        )
    return marked


def refuse_batch_attention(layout: Layout) -> None:
    """Where rows are handed out one by one, bounds that span a batch cannot be given."""
    if isinstance(layout, Pack) and layout.attention in ("cu_seqlens", "flash"):
        raise UsageError(
            f"attention={layout.attention!r} describes a whole batch, but here the rows go one by "
            "one to another collator. Use a StreamingDataLoader, or another kind of attention, or "
            "none: under Trainer, a Hugging Face model gets its bounds without."
        )
