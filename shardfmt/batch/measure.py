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
        is_joined: Whether the rows depend on a column that is joined to the leading dataset.
    """

    def __init__(self, reader: Reader, column: str | None) -> None:
        self._reader, self._column = reader, column or ""
        self.name, self.longest = column, reader.longest(self._column)
        self.selection, self.losses = reader.selection, Losses()
        self.is_joined = False

    def tokens_in(self, spans: Spans) -> Ints:
        """The sum of the lengths in each of some runs or blocks, selected or not."""
        return spans.tokens(self._column)

    def lengths(self) -> Array:
        """The length of every stored sample."""
        return self._reader.all_lengths(self._column)

    def leads(self, owner: Reader) -> bool:
        """Whether the owner of a column is the dataset whose fingerprint decides the order."""
        return owner.manifest.fingerprint == self._reader.manifest.fingerprint

    def widths(self, budget: float) -> dict[str, Ints]:
        """With several token columns: for each, the places that every stored sample needs."""
        return {}
