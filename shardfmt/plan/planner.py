"""The list of all rows of one pass over a dataset, window by window."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shardfmt import options
from shardfmt.format.arrays import Array, Ints, offsets_of, ranges
from shardfmt.plan import windows
from shardfmt.plan.arrangement import Arrangement, among
from shardfmt.plan.counts import Counts, Losses, Selected, Tally
from shardfmt.plan.packing import BestFit
from shardfmt.plan.passes import DealtPool, PassOrder
from shardfmt.plan.randomness import Random, random_for
from shardfmt.plan.rules import Rules
from shardfmt.plan.windows import Blocks, Pools

# Where windows do not affect the rows, small ones start sooner and take less memory.
_SEQUENTIAL_WINDOW = 8 * 2**20
_KEPT_FITS = 8
_POOLS_AT_ONCE = 128

Labels = tuple[int | str, ...]


@dataclass(frozen=True)
class Metadata:
    """What a plan needs to know about a dataset."""

    fingerprint: str
    runs: Blocks
    longest: int
    blocks_of: Callable[[Ints], Blocks] | None = None
    """Gives the blocks of some runs. Formats 1 and 2 have none, and are shuffled by runs."""
    block_counts: Ints | None = None
    """The blocks in each run."""
    selected: Selected | None = None
    losses: Losses = field(default_factory=Losses)
    """What was dropped or truncated before the plan sees a length."""

    def part(self, start: int, stop: int, fingerprint: str) -> "Metadata":
        """A range of the runs as a dataset of its own. Samples keep their positions."""
        counts = None if self.block_counts is None else self.block_counts[start:stop]
        runs = self.runs.take(slice(start, stop))
        return replace(self, fingerprint=fingerprint, runs=runs, block_counts=counts)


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


Reuse = Callable[[Callable[[], Counts]], Counts]
"""Given a way to count, returns its result, which it may have kept from before."""


class Plan:
    """The rows of a pass over one dataset, and the window that each row comes from.

    The number of rows is the same for every seed and epoch, so it is counted only once. The price
    is that a layout whose rows depend on their window, such as `Pack`, keeps the same windows in
    every epoch.

    1. The dataset's runs are grouped into pools, and each pool's blocks are dealt into windows.
    2. The rows are counted from the index's totals. If those do not suffice, `read_lengths` gives
       every stored sample's length, and `reuse` may keep the result.
    3. `one_pass` orders the pools for an epoch. A window's rows are arranged only when it is read.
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
        runs, by_blocks = metadata.runs, order.shuffle and metadata.blocks_of is not None
        self._blocks_of = metadata.blocks_of if by_blocks else None
        self._block_counts = np.ones(len(runs), np.int64)
        if by_blocks and metadata.block_counts is not None:
            self._block_counts = metadata.block_counts.astype(np.int64)
        self._width = windows.WINDOWS_A_POOL if by_blocks else 1
        self._fits: dict[int, BestFit] = {}
        # A packed window must not change with the seed, or the number of rows would.
        self._pack_labels: Labels = ("pack", metadata.fingerprint)
        self._packed = self._group(self._pack_labels) if rules.fixed_windows else None

        self.counts = reuse(lambda: self._count(read_lengths())) if self._needs_lengths() else None
        self._counted = None if self.counts is None else np.array(self.counts.rows, np.int64)
        own = self.counts.losses if self.counts else Losses.none(rules)
        stored = int(runs.samples.sum()), int(runs.tokens.sum())
        samples, tokens = (self.counts and self.counts.selected) or stored
        self.losses = own.after(metadata.losses)
        self.samples = samples + metadata.losses.dropped_samples
        self.tokens = tokens + metadata.losses.dropped_tokens
        self.raw_size = int(runs.raw_sizes.sum()) * samples // max(1, stored[0])
        self.kept_samples = self.samples - self.losses.dropped_samples
        self.kept_tokens = self.tokens - self.losses.dropped_tokens
        self._rows = (
            self._rows_by_run() if self._packed is None else self._rows_by_pool(self._packed)
        )
        self.rows = int(self._rows.sum())

    def one_pass(self, epoch: int) -> PassOrder:
        seed, labels = self.order.seed, self._pack_labels
        if self._packed is None:
            pools = self._group(labels := ("windows", seed, epoch))
            rows = pools.totals(self._rows)
        else:
            pools, rows = self._packed, self._rows
        order, shuffles = np.arange(len(pools)), None
        if self.order.shuffle:
            order = random_for("order", seed, epoch).permutation(len(pools))
            shuffles = ("rows", seed, epoch)
        deal = partial(self._dealt, pools, labels, rows)
        starts = offsets_of(rows[order])
        return PassOrder(pools, order, starts, self._width, shuffles, deal, self._arrange)

    def windows_in(self, pools: Pools) -> Ints:
        """Into how many windows each pool is dealt."""
        raw_sizes = pools.totals(self.metadata.runs.raw_sizes)
        return self._window_counts(raw_sizes, pools.totals(self._block_counts))

    def _arrange(
        self, window: int, blocks: Blocks, rows: int, random: Random | None, lengths: Ints
    ) -> Arrangement:
        rules, fit, indices = self.rules, self._fits.get(window), blocks.indices()
        if self.metadata.selected is None:
            arranged = rules.of(indices).arrange(lengths, random, fit)
            return arranged.with_rows(rows) if self._has_spare_rows else arranged
        chosen = np.flatnonzero(self.metadata.selected(indices))
        arrange = partial(rules.of(indices[chosen]).arrange, random=random, fit=fit)
        return among(lengths, chosen, arrange)

    def _group(self, labels: Labels) -> Pools:
        size, raw_sizes = self.order.window_size, self.metadata.runs.raw_sizes
        if self.order.shuffle:
            return windows.group(raw_sizes, size * self._width, random_for(*labels))
        if not self.rules.reorders:
            size = min(size, _SEQUENTIAL_WINDOW)
        return windows.group(raw_sizes, size, None)

    def _window_counts(self, raw_sizes: Ints, blocks: Ints) -> Ints:
        """Into how many windows pools of these sizes are dealt."""
        wanted = -(-raw_sizes // self.order.window_size)
        counts: Ints = np.minimum(wanted, blocks).clip(1, self._width)
        return counts

    def _blocks(self, runs: Ints) -> Blocks:
        own = self.metadata.runs.take(runs)
        return self._blocks_of(own.runs) if self._blocks_of else own

    def _blocks_by_pool(self, pools: Pools) -> Iterator[Blocks]:
        """Each pool's blocks in turn. The tables of many are read together, in few requests."""
        for first in range(0, len(pools), _POOLS_AT_ONCE):
            edges = pools.bounds[first : first + _POOLS_AT_ONCE + 1]
            runs = np.sort(pools.members[edges[0] : edges[-1]])
            blocks, counts = self._blocks(runs), self._block_counts[runs]
            starts = offsets_of(counts)
            for pool in range(first, first + len(edges) - 1):
                own = runs.searchsorted(pools.runs(pool))
                yield blocks.take(ranges(starts[own], counts[own]))

    def _windows(self, blocks: Blocks, labels: Labels, pool: int) -> Ints:
        """The window of each of a pool's blocks."""
        count = int(self._window_counts(blocks.raw_sizes.sum(), np.array(len(blocks))))
        if count == 1:
            return np.zeros(len(blocks), np.int64)
        return windows.deal(blocks, count, random_for(*labels, "deal", pool))

    def _dealt(self, pools: Pools, labels: Labels, pool_rows: Ints, pool: int) -> DealtPool:
        blocks = self._blocks(pools.runs(pool))
        window = self._windows(blocks, labels, pool)

        def totals(by_block: Ints) -> Ints:
            return np.bincount(window, by_block, self._width).astype(np.int64)

        if self._counted is None:
            tokens = totals(blocks.tokens)
            rows = self._from_totals(totals(blocks.samples), tokens)
            rows = with_spare_rows(rows, tokens, int(pool_rows[pool]))
        elif self._packed is None:
            runs = pools.runs(pool)
            firsts = offsets_of(self._block_counts)[runs]
            rows = totals(self._counted[ranges(firsts, self._block_counts[runs])])
        else:
            rows = self._counted[pool * self._width : (pool + 1) * self._width]
        return DealtPool(blocks, window, rows)

    @property
    def _has_spare_rows(self) -> bool:
        return self.counts is None and self._packed is not None and self._width > 1

    def _needs_lengths(self) -> bool:
        limit, none = self.rules.limit, np.zeros(0, np.int64)
        return (
            self.metadata.selected is not None
            or (limit is not None and self.metadata.longest > limit)
            or self.rules.rows_from_totals(none, none) is None
        )

    def _from_totals(self, samples: Ints, tokens: Ints) -> Ints:
        rows = self.rules.rows_from_totals(samples, tokens)
        assert rows is not None
        return rows

    def _rows_by_run(self) -> Ints:
        if self._counted is None:
            return self._from_totals(self.metadata.runs.samples, self.metadata.runs.tokens)
        return np.diff(offsets_of(self._counted)[offsets_of(self._block_counts)])

    def _rows_by_pool(self, pools: Pools) -> Ints:
        """The rows of each pool.

        Each window ends in a short row, and totals do not tell how a pool's tokens fall into its
        windows. So where no lengths were read, a pool gets as many rows as the worst case needs.
        """
        if self._counted is not None:
            rows: Ints = self._counted.reshape(-1, self._width).sum(axis=1)
            return rows
        runs = self.metadata.runs
        tokens = pools.totals(runs.tokens)
        slack = (self.windows_in(pools) - 1) * ((self.rules.width or 1) - 1)
        return np.minimum(self._from_totals(pools.totals(runs.samples), tokens + slack), tokens)

    def _count(self, lengths: Array) -> Counts:
        tally, rows = Tally(lengths, self.metadata.selected, self.rules), list[int]()
        if self._packed is None:
            return tally.counts(
                tally.rows_by_block(self._blocks(np.arange(len(self._block_counts))))
            )
        costs = None
        for pool, blocks in enumerate(self._blocks_by_pool(self._packed)):
            window = self._windows(blocks, self._pack_labels, pool)
            for number in range(self._width):
                indices, ours = tally.lengths(blocks.take(window == number))
                count, fit = self.rules.of(indices).count(ours) if len(ours) else (0, None)
                if fit and len(self._fits) < _KEPT_FITS:
                    self._fits[len(rows)] = fit
                if count and costs is None and self.rules.is_balanced:
                    costs = self.rules.of(indices).typical_costs(ours)
                rows.append(count)
        return replace(tally.counts(rows), costs=costs)


def with_spare_rows(rows: Ints, tokens: Ints, total: int) -> Ints:
    """Share out the rows that a pool has beyond its windows' needs. Each row takes a token."""
    rows = rows.copy()
    while (spare := total - int(rows.sum())) > 0 and (tokens > rows).any():
        rows[np.flatnonzero(tokens > rows)[:spare]] += 1
    return rows
