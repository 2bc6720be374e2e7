"""`Measure`: the one length that a plan knows of each sample."""

from shardfmt.format.arrays import Array, Ints
from shardfmt.plan.counts import Losses
from shardfmt.read.reader import Reader
from shardfmt.read.spans import Spans


class Measure:
    """The lengths of one source's samples: those of its column of tokens, or 0 without one.

    They are the lengths that the layout's assembler passes to `Window.arrange`. A layout of several
    token columns has a subclass, which applies each column's limit before the plan sees a length.

    Attributes:
        name: What is measured, for `Rules.describe`.
        longest: The greatest length.
        selection: The samples to plan; None for all.
        losses: What was dropped or truncated beforehand, to be added to the plan's own losses.
    """

    def __init__(self, reader: Reader, column: str | None) -> None:
        self._reader, self._column = reader, column or ""
        self.name, self.longest = column, reader.longest(self._column)
        self.selection, self.losses = reader.selection, Losses()

    def tokens_in(self, spans: Spans) -> Ints:
        """The sum of the lengths in each of some runs or blocks, selected or not."""
        return spans.tokens(self._column)

    def lengths(self) -> Array:
        """The length of every stored sample."""
        return self._reader.all_lengths(self._column)

    def widths(self) -> dict[str, Ints]:
        """With several token columns: for each, the places that every stored sample needs."""
        return {}
