"""Where a batch's rows come from: to seed a `transform`, and to name or replace a failed row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardfmt.batch.blocks import BlockFetcher
from shardfmt.batch.pipeline import Pipeline
from shardfmt.batch.rows import ByHeld, Rows, spans
from shardfmt.format.arrays import Flags, Ints
from shardfmt.options import first_few
from shardfmt.plan.cluster import Share
from shardfmt.plan.history import Position
from shardfmt.plan.layouts import Pad
from shardfmt.torch.collate import to_rows

Row = dict[str, Any]

_ROWS_AT_ONCE = 256


class Place(NamedTuple):
    """A batch's epoch, and its rows' positions there. Under a `Budget`, the whole batch has one."""

    epoch: int
    positions: Ints
    origins: Ints
    """The rows' positions before any balance. They do not depend on ranks or workers."""

    @classmethod
    def of(cls, pipeline: Pipeline, share: Share, positions: Ints) -> "Place":
        return cls(share.epoch, positions, pipeline.blend.epoch(share.start).origins(positions))


def places(pipeline: Pipeline, share: Share) -> Iterator[Place]:
    """The place of each batch in a share."""
    for steps in share.steps(_ROWS_AT_ONCE):
        epoch, positions, origins = Place.of(pipeline, share, share.rows(steps)[0])
        for span in spans(share.deal.sizes(steps).tolist()):
            yield Place(epoch, positions[span], origins[span])


def rows_in(batch: Any) -> list[Row]:
    """The rows of a batch from the pipeline."""
    return batch if isinstance(batch, list) else to_rows(batch)


@dataclass(frozen=True)
class Origin:
    """What one batch was made from. Its methods may read, so they are for rows that have failed."""

    pipeline: Pipeline
    place: Place
    filler: Flags
    fetched: Rows | Position
    """The batch's rows, or if they are not at hand, the start of their share."""
    widest: bool = False
    """Whether the rows must stack with those of any other batch."""

    def name(self, number: int, row: Row) -> str:
        """The samples in a row, for a message, with the path of their file if they have one."""
        rows = self._rows().take(slice(number, number + 1))
        indices = ByHeld(rows.held, rows.in_order()).indices().tolist()
        files = (each.get("path") for each in row.values() if isinstance(each, Mapping))
        name = f"sample{'s' * (len(indices) > 1)} {first_few(indices, 20)}"
        name += f" of {self.pipeline.names[rows.sources()[0]]}"
        if path := next((each for each in files if isinstance(each, str)), None):
            name += f" ({path!r:.300})"
        return f"filler that was made from {name}" if self.filler[number] else name

    def filler_from(self, number: int) -> Row:
        """The filler that the layout makes from one of these rows."""
        # A padded row is as wide as its batch, so it is built at the end of that.
        beside = range(len(self.filler)) if isinstance(self.pipeline.layout, Pad) else ()
        rows = self._rows().take(np.array([*beside, number]))
        filler = np.append(self.filler[: len(beside)], True)
        return rows_in(next(self.pipeline.assemble(rows, [len(rows)], filler, True)))[-1]

    def following(self) -> Iterator[tuple[Row, Row]]:
        """The epoch's rows after these, round and round: each as it is, and made into filler."""
        fetcher, position = self.pipeline.random_access(), self.place.positions[-1:]
        while True:
            position = (position + 1) % self.pipeline.blend.rows
            real, filler = (
                self._row_at(fetcher, position, np.array([is_filler]))
                for is_filler in (False, True)
            )
            yield rows_in(real)[0], rows_in(filler)[0]

    def _row_at(self, fetcher: BlockFetcher, position: Ints, filler: Flags) -> Any:
        if self.pipeline.budget is None:
            return fetcher.batch(self.place.epoch, position, filler, self.widest)
        rows = fetcher.take(self.place.epoch, position)  # A whole batch, whose first row will do.
        first = replace(rows, count=np.ones_like(rows.count))
        return next(self.pipeline.assemble(first, [1], filler, True))

    def _rows(self) -> Rows:
        if isinstance(self.fetched, Position):
            return self.pipeline.random_access().take(self.fetched, self.place.positions)
        return self.fetched
