"""What the pipeline needs from a layout."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from shardfmt.batch.account import Effort, LabelAccount
from shardfmt.batch.measure import Measure
from shardfmt.batch.rows import Rows, Window
from shardfmt.format.arrays import Flags
from shardfmt.plan.layouts import Layout
from shardfmt.read.reader import Reader

SOURCE = "__source__"


class Assembler(ABC):
    """Turns windows into rows, and rows into batches, for one layout.

    One assembler serves all the sources of a mix, so that every batch has the same keys and types.
    """

    keys: tuple[str, ...]
    """The keys of a batch, but for those with underscores round them."""
    token_columns: Sequence[str | None]
    """Each source's column of tokens; the first, if the layout takes several."""
    planned_layout: Layout = None
    """The layout whose rules make rows of the lengths that `measure` gives."""
    most_rows: int
    """How many rows to hand to `batches` at once, at most."""
    filler_is_ignored = False
    """Whether a loss leaves out filler, by labels of -100."""
    keeps_samples_whole = False
    """Whether no row may hold just a part of a sample, as its other columns belong to all of it."""
    stores_positions = False
    """Whether the batches' `position_ids` come from the data, and so need not count up from 0."""

    @abstractmethod
    def hold(self, window: Window) -> Rows:
        """Read a window's samples into memory, and return all its rows. It runs on any thread."""

    @abstractmethod
    def batches(self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool) -> Iterator[Any]:
        """Cut rows into batches of these sizes. `filler` marks the rows that are only copies.

        With `narrow`, the caller prefers the smallest integer types to int64.
        """

    def columns_read(self, source: int) -> tuple[str, ...] | None:
        """The columns of one source that `hold` reads; None if that may be any."""
        return None

    def measure(self, source: int, reader: Reader) -> Measure:
        """The lengths to plan with. `reader` is the source's, or one for just `columns_read`."""
        return Measure(reader, self.token_columns[source])

    def widest(self) -> "Assembler":
        """An assembler whose rows stack with those of any other of its batches."""
        return self

    def account(self, source: int, effort: Effort) -> LabelAccount:
        """What will be trained on of one source."""
        return LabelAccount()


def own_columns(
    reader: Reader, chosen: tuple[str, ...] | None, readers: Sequence[Reader]
) -> tuple[str, ...]:
    """The chosen columns but those that only other sources have. One that none has is refused."""
    if chosen is None:
        return reader.chosen_columns(None)
    elsewhere = {name for other in readers for name in other.schema.names}
    return reader.chosen_columns(
        [name for name in chosen if name in reader.schema.names or name not in elsewhere]
    )


def ragged_columns(readers: Sequence[Reader]) -> frozenset[str]:
    """The columns of number lists that are not equally long in all samples of all sources."""
    longest = defaultdict(set)
    for reader in readers:
        for name in reader.manifest.lists:
            longest[name].add(reader.longest(name))
    uneven = [name for name, lengths in longest.items() if len(lengths) > 1]
    return frozenset(uneven).union(*(reader.ragged_columns() for reader in readers))
