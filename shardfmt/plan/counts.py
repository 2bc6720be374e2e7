"""What only the samples' lengths can tell about a pass: its rows, and what a layout leaves out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.plan.rules import Rules
from shardfmt.plan.windows import Blocks

Selected = Callable[[Ints], Flags]
"""Says which of the samples at some stored positions a selection has."""

_BLOCKS_AT_ONCE = 128


@dataclass
class Losses:
    """What a layout leaves out of every epoch, or cuts. Stored plans hold these names."""

    dropped_samples: int = 0
    truncated_samples: int = 0
    dropped_tokens: int = 0
    empty_samples: int | None = None
    """Samples with no tokens to pack. None if that is not known."""
    split_samples: int | None = None
    """Samples that are cut in pieces. None if that is not known, or differs between epochs."""

    @classmethod
    def none(cls, rules: Rules) -> "Losses":
        return cls(split_samples=None if rules.cuts_anywhere else 0)

    def after(self, earlier: "Losses") -> "Losses":
        """These, with what was dropped or truncated before."""
        return replace(
            self,
            dropped_samples=self.dropped_samples + earlier.dropped_samples,
            truncated_samples=self.truncated_samples + earlier.truncated_samples,
            dropped_tokens=self.dropped_tokens + earlier.dropped_tokens,
        )


@dataclass(frozen=True)
class Counts:
    """A stored plan's content."""

    rows: list[int]
    """Of each window where samples share rows, and else of each block."""
    losses: Losses
    first_overlong: int | None = None
    selected: tuple[int, int] | None = None
    """The samples and the tokens of a selection."""
    costs: list[float] | None = None
    """Under balance, the typical costs of rows, by which the sources of a mix are compared."""


class Tally:
    """Hands out the selected samples' lengths, block by block, and sums up all that it has seen."""

    def __init__(self, lengths: Array, selected: Selected | None, rules: Rules) -> None:
        self._lengths, self._selected, self._rules = lengths, selected, rules
        self._samples = self._tokens = self._empty = 0
        self._overlong = self._overlong_tokens = self._longest = 0
        self._first_overlong: int | None = None

    def lengths(self, blocks: Blocks) -> tuple[Ints, Ints]:
        """The positions and the lengths of the blocks' selected samples."""
        indices = blocks.indices()
        if self._selected:
            indices = indices[self._selected(indices)]
        lengths = self._lengths[indices].astype(np.int64)
        self._samples += len(lengths)
        self._tokens += int(lengths.sum())
        self._empty += len(lengths) - int(np.count_nonzero(lengths))
        limit = self._rules.limit
        if limit is not None and len(over := np.flatnonzero(lengths > limit)):
            self._overlong += len(over)
            self._overlong_tokens += int(lengths[over].sum())
            self._longest = max(self._longest, int(lengths[over].max()))
            if self._first_overlong is None or indices[over[0]] < self._first_overlong:
                self._first_overlong = int(indices[over[0]])
        return indices, lengths

    def rows_by_block(self, blocks: Blocks) -> list[int]:
        """For layouts in which each piece is a row."""
        rows = []
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = blocks.take(slice(start, start + _BLOCKS_AT_ONCE))
            indices, lengths = self.lengths(some)
            pieces = self._rules.cut(lengths)
            ends = indices[pieces.sample[pieces.kept]].searchsorted(
                some.first_samples + some.samples
            )
            rows += np.diff(ends, prepend=0).tolist()
        return rows

    def counts(self, rows: list[int]) -> Counts:
        """The result, once every block has been seen. It raises under overlong="error"."""
        losses = self._losses() if self._overlong else Losses.none(self._rules)
        if self._rules.shares_rows:
            losses.empty_samples = self._empty
        selected = (self._samples, self._tokens) if self._selected else None
        return Counts(rows, losses, self._first_overlong, selected)

    def _losses(self) -> Losses:
        limit, policy = self._rules.limit or 0, self._rules.overlong
        losses, count, first = Losses.none(self._rules), self._overlong, self._first_overlong
        if policy == "error":
            raise UsageError(
                f"Sample {first} has {self._lengths[first]:,} tokens, but a row holds {limit:,}. "
                f"In all, {count:,} are too long, with up to {self._longest:,}.\n"
                f'{self._rules.how_to_lengthen}, or pass overlong="split", "truncate" or "drop".'
            )
        if policy == "drop":
            return replace(losses, dropped_samples=count, dropped_tokens=self._overlong_tokens)
        if policy == "truncate":
            cut_off = self._overlong_tokens - count * limit
            return replace(losses, truncated_samples=count, dropped_tokens=cut_off)
        return replace(losses, split_samples=count)
