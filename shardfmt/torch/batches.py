"""Making a loader's batches from the pipeline's: transform, collate, and mark the attention."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from shardfmt.batch.pipeline import Pipeline
from shardfmt.batch.rows import Rows, spans
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Flags, Ints, offsets_of, ranges
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.storage.activity import Activity
from shardfmt.torch.attention import with_attention
from shardfmt.torch.collate import NarrowBatch, collate, collate_samples, to_tensors
from shardfmt.torch.origin import Origin, Place, places, rows_in
from shardfmt.torch.transform import Transform, log_failures

Collator = Callable[[list[Any]], Any]
Built = tuple[Any, dict[str, int] | None]
"""A batch, and what has been counted since the one before."""
Made = tuple[Any, list[str]]
"""A batch, and a message for each row that `transform` failed on."""

TRANSFORM_ERRORS = "transform_errors"


class Parcel(NamedTuple):
    """The rows of some batches, as the rank has read them."""

    rows: Rows
    sizes: list[int]
    filler: Flags
    places: list[Place]
    """Of each batch, if a user's function is to run on it."""

    def part(self, batches: Ints) -> "Parcel":
        """Some of the batches, with a copy of just their own data, to send."""
        sizes = np.array(self.sizes)
        rows = ranges(offsets_of(sizes)[batches], sizes[batches])
        its_places = [self.places[number] for number in batches] if self.places else []
        compact = self.rows.take(rows).compact()
        return Parcel(compact, sizes[batches].tolist(), self.filler[rows], its_places)


@dataclass(frozen=True)
class BatchBuilder:
    """Builds a loader's batches from the pipeline's rows. It holds no epoch and no position.

    1. The rank reads `parcels`, so each block is read once, however many workers there are.
    2. The rank or a worker makes a parcel's batches. Large values are read only now.

    With `by_rows`, a batch is a list of rows, for someone else's collator.
    """

    pipeline: Pipeline
    transform: Transform
    collate_fn: Collator | None
    by_rows: bool = False

    @property
    def runs_user_code(self) -> bool:
        return self.collate_fn is not None or self.transform.function is not None

    def batches(self, share: Share) -> Generator[Built, None, None]:
        """A share's batches, with both steps in this process."""
        activity = Activity()
        with closing(self.parcels(share, activity)) as parcels:
            for parcel in parcels:
                made = self.made(parcel, activity)
                del parcel  # So that a window goes with its last batch.
                for batch, failures in made:
                    yield delivered(batch, failures, activity)
                del made

    def parcels(self, share: Share, activity: Activity) -> Generator[Parcel, None, None]:
        """`activity` counts the reads, and is cancelled at the end."""
        coming = places(self.pipeline, share) if self.runs_user_code else iter(())
        with closing(self.pipeline.groups(share, activity)) as groups:
            for rows, sizes, filler in groups:
                yield Parcel(rows, sizes, filler, list(islice(coming, len(sizes))))
                del rows

    def made(self, parcel: Parcel, activity: Activity, for_sending: bool = False) -> Iterator[Made]:
        """A parcel's batches. `for_sending` leaves tokens narrow until they are unpickled."""
        # Rows are widened as they are cut out of their batch.
        narrow = for_sending or self.runs_user_code or self.by_rows
        stored = batches = activity.run(self.pipeline.assemble, *parcel[:3], narrow)
        if self.pipeline.has_large_values:  # Taking a batch then reads, which `activity` counts.
            stored = (activity.run(next, batches) for _ in parcel.sizes)
        if self.runs_user_code:
            # Not `map`, which would end quietly if a user's function raised StopIteration.
            pairs = zip(stored, self._origins(parcel), strict=True)
            return (self._by_users(batch, origin) for batch, origin in pairs)
        finished: Iterator[Any]
        if self.by_rows:
            finished = map(rows_in, stored)
        elif self.pipeline.layout is None:
            finished = map(collate_samples, stored, repeat(self.pipeline.ragged_columns()))
        else:
            finished = map(NarrowBatch if for_sending else to_tensors, stored)
        return zip(finished, repeat([]))

    def _origins(self, parcel: Parcel) -> Iterator[Origin]:
        for place, span in zip(parcel.places, spans(parcel.sizes), strict=True):
            yield Origin(self.pipeline, place, parcel.filler[span], parcel.rows.take(span))

    def _by_users(self, batch: Any, origin: Origin) -> Made:
        rows, failures = self.transform.transformed(batch, origin)
        if self.collate_fn is not None:
            return self.transform.collated(self.collate_fn, rows, origin.place), failures
        return rows if self.by_rows else collate(rows), failures


def delivered(batch: Any, failures: list[str], activity: Activity) -> Built:
    """A batch with the counts of its reads and failures. Call it in the consumer's process.

    It logs the failed rows. A worker cannot: it may lack the user's handlers, and it works ahead.
    """
    if failures:
        log_failures(failures)
        activity.count(**{TRANSFORM_ERRORS: len(failures)})
    return batch, activity.take_counts()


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
    """Refuse bounds that span a batch. Call it where rows are handed out one by one."""
    if isinstance(layout, Pack) and layout.attention in ("cu_seqlens", "flash"):
        raise UsageError(
            f"attention={layout.attention!r} describes a whole batch, but here the rows go one by "
            "one to another collator. Use a StreamingDataLoader, or another kind of attention, or "
            "none: under Trainer, a Hugging Face model gets its bounds without."
        )
