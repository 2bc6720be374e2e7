"""Making a loader's batches from the pipeline's: transform, collate, and mark the attention."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.storage.activity import Activity
from shardfmt.torch.attention import with_attention
from shardfmt.torch.collate import NarrowBatch, collate, to_tensors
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
        pipeline, transform, activity = self.pipeline, self.transform, Activity()
        narrow = for_sending and not self.runs_user_code
        with closing(pipeline.stream(share, activity, narrow)) as batches:
            if pipeline.layout is not None and not self.runs_user_code:
                finish = NarrowBatch if narrow else to_tensors
                for batch in batches:
                    yield finish(batch), activity.take_counts()
                return
            ragged = frozenset() if self.runs_user_code else pipeline.ragged_columns()
            for batch, place in zip(batches, transform.places(share), strict=False):
                if self.collate_fn is not None:
                    built = transform.collated(self.collate_fn, batch, place)
                else:
                    built = collate(transform.rows(batch, place), ragged)
                yield built, activity.take_counts()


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
            "none: Hugging Face models find the bounds from position_ids."
        )
