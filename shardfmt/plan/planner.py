"""The list of all rows of one pass over a dataset, window by window."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.plan import rows, windows
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.plan.packing import BestFit
from shardfmt.plan.randomness import random_for
from shardfmt.plan.rows import Arrangement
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
    """What a layout leaves out of every epoch."""

    dropped_samples: int = 0
    truncated_samples: int = 0
    dropped_tokens: int = 0
    empty_samples: int | None = None
    """Samples with no tokens to pack. None if that is not known."""


@dataclass(frozen=True)
class Counts:
    """What only the samples' lengths can tell."""

    rows: list[int]
    """Of each window under `Pack`, and of each run under `Pad`."""
    losses: Losses


Reuse = Callable[[Callable[[], Counts]], Counts]
"""Given a way to count, returns its result, which it may have kept from before."""


@dataclass(frozen=True)
class Pass:
    """The windows in a pass's order. The one in `slot` holds the rows from `starts[slot]`."""

    windows: Windows
    order: Ints
    starts: Ints
    labels: tuple[int | str, ...] | None

    def runs(self, slot: int) -> Ints:
        return self.windows.runs(self.order[slot])


class Plan:
    """Counts the rows once; their number is the same for every seed and epoch.

    `read_lengths` gives every sample's length. It is called only if totals do not suffice.
    """

    def __init__(
        self,
        metadata: Metadata,
        layout: Layout,
        order: Order,
        read_lengths: Callable[[], Array],
        reuse: Reuse = lambda count: count(),
    ) -> None:
        self.metadata, self.layout, self.order = metadata, layout, order
        self.counts: Counts | None = None
        self._first_samples = offsets_of(metadata.samples)
        self._fits: dict[int, BestFit] = {}
        # A packed window must not change with the seed, or the number of rows would.
        is_packed = isinstance(layout, Pack)
        self._packed = self._group("pack", metadata.fingerprint) if is_packed else None
        if (totals := self._rows_from_totals()) is None:
            self.counts = reuse(lambda: self._count(read_lengths()))
            totals = np.array(self.counts.rows, np.int64)
        self._rows, self.losses = totals, self.counts.losses if self.counts else Losses()
        self.rows = int(self._rows.sum())
        self.kept_samples = int(metadata.samples.sum()) - self.losses.dropped_samples
        self.kept_tokens = int(metadata.tokens.sum()) - self.losses.dropped_tokens

    def one_pass(self, epoch: int) -> Pass:
        seed = self.order.seed
        if self._packed is None:
            grouped = self._group("windows", seed, epoch)
            counts = grouped.totals(self._rows)
        else:
            grouped, counts = self._packed, self._rows
        if not self.order.shuffle:
            return Pass(grouped, np.arange(len(grouped)), offsets_of(counts), None)
        order = random_for("order", seed, epoch).permutation(len(grouped))
        return Pass(grouped, order, offsets_of(counts[order]), ("rows", seed, epoch))

    def arrange(self, within: Pass, slot: int, lengths: Ints) -> Arrangement:
        """The rows of a window, given its samples' lengths in stored order."""
        random = None if within.labels is None else random_for(*within.labels, slot)
        return rows.arrange(self.layout, lengths, random, self._fits.get(int(within.order[slot])))

    def _group(self, *labels: int | str) -> Windows:
        size, layout = self.order.window_size, self.layout
        if self.order.shuffle:
            return windows.group(self.metadata.raw_sizes, size, random_for(*labels))
        if layout is None or not (isinstance(layout, Pack) or layout.group_by_length):
            size = min(size, _SEQUENTIAL_WINDOW)
        return windows.group(self.metadata.raw_sizes, size, None)

    def _rows_from_totals(self) -> Ints | None:
        layout, limit = self.layout, rows.limit_of(self.layout)
        if limit is not None and self.metadata.longest > limit:
            return None
        if not isinstance(layout, Pack) or self._packed is None:
            return self.metadata.samples
        if layout.strategy == "concat" and not layout.max_samples:
            return -(-self._packed.totals(self.metadata.tokens) // layout.seq_len)
        return None

    def _count(self, lengths: Array) -> Counts:
        layout, losses, counts = self.layout, self._losses(lengths), []
        if not isinstance(layout, Pack) or self._packed is None:
            for run in np.arange(len(self.metadata.samples))[:, None]:
                counts.append(len(rows.cut(layout, self._lengths(lengths, run)).kept))
            return Counts(counts, losses)
        losses.empty_samples = len(lengths) - int(np.count_nonzero(lengths))
        for window in range(len(self._packed)):
            runs = self._packed.runs(window)
            count, fit = rows.count_packed(layout, self._lengths(lengths, runs))
            counts.append(count)
            if fit and window < _KEPT_FITS:
                self._fits[window] = fit
        return Counts(counts, losses)

    def _lengths(self, lengths: Array, runs: Ints) -> Ints:
        firsts = self._first_samples
        return np.concatenate(
            [lengths[firsts[run] : firsts[run + 1]] for run in runs], dtype=np.int64
        )

    def _losses(self, lengths: Array) -> Losses:
        """Count what the overlong policy leaves out, or refuse it, on every rank alike."""
        layout, limit = self.layout, rows.limit_of(self.layout)
        if layout is None or limit is None or self.metadata.longest <= limit:
            return Losses()
        over = np.flatnonzero(lengths > limit)
        tokens = int(lengths[over].sum(dtype=np.int64))
        if layout.overlong == "error":
            raise UsageError(
                f"Sample {over[0]} has {lengths[over[0]]:,} tokens, but a row holds {limit:,}. "
                f"In all, {len(over):,} are too long, with up to {self.metadata.longest:,}.\n"
                'Make the rows longer, or pass overlong="split", "truncate" or "drop".'
            )
        if layout.overlong == "drop":
            return Losses(dropped_samples=len(over), dropped_tokens=tokens)
        if layout.overlong == "truncate":
            return Losses(truncated_samples=len(over), dropped_tokens=tokens - len(over) * limit)
        return Losses()
