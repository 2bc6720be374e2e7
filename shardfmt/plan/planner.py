"""The list of all rows of one pass over a dataset, window by window."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.plan import windows
from shardfmt.plan.arrangement import Arrangement
from shardfmt.plan.packing import BestFit
from shardfmt.plan.randomness import random_for
from shardfmt.plan.rules import Rules
from shardfmt.plan.windows import Windows

# Where windows do not affect the rows, small ones start sooner and take less memory.
_SEQUENTIAL_WINDOW = 8 * 2**20
_KEPT_FITS = 8


@dataclass(frozen=True)
class Metadata:
    """What a plan needs to know about a dataset. The arrays have an entry for each run."""

    fingerprint: str
    sizes: Ints
    raw_sizes: Ints
    samples: Ints
    tokens: Ints
    longest: int


@dataclass(frozen=True)
class Order:
    """The options, beside the layout, that decide the order of the rows."""

    shuffle: bool
    seed: int
    window_size: int

    @classmethod
    def of(cls, shuffle: bool, seed: int, window_size: int | str) -> "Order":
        """From a user's arguments. Without shuffling, the seed plays no part."""
        seed = options.whole("seed", seed, None)
        return cls(
            bool(shuffle), seed if shuffle else 0, options.byte_size("window_size", window_size)
        )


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


@dataclass(frozen=True)
class Counts:
    """What only the samples' lengths can tell."""

    rows: list[int]
    """Of each window under `Pack`, and of each run under `Pad`."""
    losses: Losses
    first_overlong: int | None = None


Reuse = Callable[[Callable[[], Counts]], Counts]
"""Given a way to count, returns its result, which it may have kept from before."""


@dataclass(frozen=True)
class PassOrder:
    """The windows in a pass's order. The one in `slot` holds the rows from `starts[slot]`."""

    windows: Windows
    order: Ints
    starts: Ints
    labels: tuple[int | str, ...] | None

    def runs(self, slot: int) -> Ints:
        return self.windows.runs(self.order[slot])


class Plan:
    """The rows of a pass over one dataset, and the window that each comes from.

    It counts the rows once; their number is the same for every seed and epoch.
    `read_lengths` gives every sample's length. It is called only if totals do not suffice.
    """

    def __init__(
        self,
        metadata: Metadata,
        rules: Rules,
        order: Order,
        read_lengths: Callable[[], Array],
        reuse: Reuse = lambda count: count(),
    ) -> None:
        self.metadata, self.rules, self.order = metadata, rules, order
        self.counts: Counts | None = None
        self._first_samples = offsets_of(metadata.samples)
        self._fits: dict[int, BestFit] = {}
        # A packed window must not change with the seed, or the number of rows would.
        self._packed = self._group("pack", metadata.fingerprint) if rules.shares_rows else None
        if (totals := self._rows_from_totals()) is None:
            self.counts = reuse(lambda: self._count(read_lengths()))
            totals = np.array(self.counts.rows, np.int64)
        self._rows, self.losses = totals, self.counts.losses if self.counts else self._no_losses()
        self.rows = int(self._rows.sum())
        self.kept_samples = int(metadata.samples.sum()) - self.losses.dropped_samples
        self.kept_tokens = int(metadata.tokens.sum()) - self.losses.dropped_tokens

    def one_pass(self, epoch: int) -> PassOrder:
        seed = self.order.seed
        if self._packed is None:
            grouped = self._group("windows", seed, epoch)
            counts = grouped.totals(self._rows)
        else:
            grouped, counts = self._packed, self._rows
        if not self.order.shuffle:
            return PassOrder(grouped, np.arange(len(grouped)), offsets_of(counts), None)
        order = random_for("order", seed, epoch).permutation(len(grouped))
        return PassOrder(grouped, order, offsets_of(counts[order]), ("rows", seed, epoch))

    def arrange(self, within: PassOrder, slot: int, lengths: Ints) -> Arrangement:
        """The rows of a window, given its samples' lengths in stored order."""
        random = None if within.labels is None else random_for(*within.labels, slot)
        return self.rules.arrange(lengths, random, self._fits.get(int(within.order[slot])))

    def _group(self, *labels: int | str) -> Windows:
        size = self.order.window_size
        if self.order.shuffle:
            return windows.group(self.metadata.raw_sizes, size, random_for(*labels))
        if not self.rules.reorders:
            size = min(size, _SEQUENTIAL_WINDOW)
        return windows.group(self.metadata.raw_sizes, size, None)

    def _counted_together(self) -> Windows:
        """The groups of runs whose rows are counted: packed windows, or else single runs."""
        runs = len(self.metadata.samples)
        return (
            Windows(np.arange(runs), np.arange(runs + 1)) if self._packed is None else self._packed
        )

    def _has_overlong(self) -> bool:
        return self.rules.limit is not None and self.metadata.longest > self.rules.limit

    def _rows_from_totals(self) -> Ints | None:
        if self._has_overlong():
            return None
        totals = self._counted_together().totals
        return self.rules.rows_from_totals(
            totals(self.metadata.samples), totals(self.metadata.tokens)
        )

    def _count(self, lengths: Array) -> Counts:
        groups, counts = self._counted_together(), []
        overlong = np.flatnonzero(lengths > self.rules.limit) if self._has_overlong() else None
        losses = self._no_losses() if overlong is None else self._losses(lengths, overlong)
        if self.rules.shares_rows:
            losses.empty_samples = len(lengths) - int(np.count_nonzero(lengths))
        for group in range(len(groups)):
            count, fit = self.rules.count(self._lengths(lengths, groups.runs(group)))
            counts.append(count)
            if fit and group < _KEPT_FITS:
                self._fits[group] = fit
        return Counts(counts, losses, None if overlong is None else int(overlong[0]))

    def _lengths(self, lengths: Array, runs: Ints) -> Ints:
        firsts = self._first_samples
        return np.concatenate(
            [lengths[firsts[run] : firsts[run + 1]] for run in runs], dtype=np.int64
        )

    def _no_losses(self) -> Losses:
        return Losses(split_samples=None if self.rules.cuts_anywhere else 0)

    def _losses(self, lengths: Array, over: Ints) -> Losses:
        """Count what the policy does to the overlong samples, or refuse them on all ranks."""
        limit, policy, losses = self.rules.limit or 0, self.rules.overlong, self._no_losses()
        tokens = int(lengths[over].sum(dtype=np.int64))
        if policy == "error":
            raise UsageError(
                f"Sample {over[0]} has {lengths[over[0]]:,} tokens, but a row holds {limit:,}. "
                f"In all, {len(over):,} are too long, with up to {self.metadata.longest:,}.\n"
                'Make the rows longer, or pass overlong="split", "truncate" or "drop".'
            )
        if policy == "drop":
            return replace(losses, dropped_samples=len(over), dropped_tokens=tokens)
        if policy == "truncate":
            cut_off = tokens - len(over) * limit
            return replace(losses, truncated_samples=len(over), dropped_tokens=cut_off)
        return replace(losses, split_samples=len(over))
