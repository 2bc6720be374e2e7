"""`Planned`: a source under one recipe, as steering needs it. The batch layer supplies the data."""

from collections.abc import Callable
from typing import Protocol

from shardfmt.format.arrays import Array, Ints
from shardfmt.plan.history import Data
from shardfmt.plan.planner import Plan
from shardfmt.plan.windows import Blocks


class Planned(Protocol):
    """A dataset with its plan under one recipe, and ways to get its samples' lengths."""

    plan: Plan
    data: Data
    location: str
    key: str
    """The rules and the selection. Where it is equal, so are the rows of a window."""
    measured: str | None
    """What the lengths count. Parts of samples mean the same only where it is equal."""
    takes_parts: bool
    """Whether a row may hold the rest of a sample that has been delivered in part."""

    def lengths(self) -> Array:
        """The lengths of all stored samples."""

    def lengths_of(self, blocks: Blocks) -> Ints:
        """The lengths of one window's samples."""

    def tokens_in(self, blocks: Blocks) -> Ints:
        """The sum of the lengths in each of another recipe's blocks."""

    def plan_from(self, run: int) -> Plan:
        """A plan of just the runs from this one on."""

    def kept(self, name: str, count: Callable[[], list[int]]) -> list[int]:
        """What `count` gives, which may have been kept under this name from before."""
