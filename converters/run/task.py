"""A task: a piece of a conversion's work that any process can do, and may do twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardfmt.converters.options import Options
from shardfmt.converters.tokens.tokenize import Tokenizing
from shardfmt.storage.store import Store
from shardfmt.write.target import Target


@dataclass(frozen=True)
class Setup:
    """What all tasks of a conversion share. A worker is sent it once."""

    options: Options
    tokenizing: Tokenizing | None
    targets: dict[str, Target]
    """Where each split's shards go."""
    folder: Store
    """Where the tasks' results go."""

    @property
    def token_columns(self) -> tuple[str, ...]:
        """The columns of tokens that the conversion makes."""
        return self.tokenizing.columns if self.tokenizing else ()


Advance = Callable[[float], None]
"""Is told what share of a task is done."""
Finish = Callable[[], Sequence[bytes]]
"""Waits for a task's uploads, and gives the sections of its result."""


@dataclass(frozen=True)
class Task:
    """One piece of work, such as converting a unit."""

    name: str
    """It also names the task's lease and its result."""
    run: Callable[[Setup, Advance], Finish]
    size: float = 0
    """How much it counts in the progress."""
