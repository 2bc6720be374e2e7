"""`Pipeline`: from datasets to batches. It knows neither torch nor which rank is asking."""

import functools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from shardfmt import options
from shardfmt.batch import account
from shardfmt.batch.assembler import Assembler, ragged_columns
from shardfmt.batch.blocks import BlockFetcher
from shardfmt.batch.pack import PackAssembler
from shardfmt.batch.pad import PadAssembler
from shardfmt.batch.plain import PlainAssembler
from shardfmt.batch.stored_plan import StoredPlan
from shardfmt.batch.windows import WindowFetcher
from shardfmt.format.combine import common_tokenizer
from shardfmt.plan import summary
from shardfmt.plan.blend import Blend
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Layout, Pack, Pad
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Metadata, Order, Plan
from shardfmt.plan.rules import rules_of
from shardfmt.plan.state import Identity
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity

# Rows are taken in groups: large enough to hide Python's costs, small enough for the CPU's cache.
_GROUP_BYTES = 2**22


class Pipeline:
    """A dataset or a mix, with a layout and an order.

    Every batch is made in the same three steps:

    1. The plan, `blend`, says which pieces of which samples make the row at each position.
    2. A fetcher gets those samples: `stream` by whole windows, `random_access` by single blocks.
    3. The layout's assembler turns the rows into a list of samples, or into a dict of arrays.

    It holds no position, so any number of passes can use it at once.
    """

    def __init__(
        self,
        readers: list[Reader],
        mix: Mix | None,
        layout: Layout,
        order: Order,
        columns: Iterable[str] | None = None,
    ) -> None:
        self.is_mix, self.layout, self.readers = mix is not None, layout, readers
        self.names = [reader.store.location for reader in readers]
        common_tokenizer(dict(zip(self.names, (r.manifest for r in readers), strict=True)))
        rules = rules_of(layout)
        self._assembler = _assembler_for(
            readers, layout, options.names("columns", columns), self.is_mix
        )
        self.keys = self._assembler.keys
        self.filler_is_ignored = self._assembler.filler_is_ignored
        self.stores_positions = self._assembler.stores_positions

        self._accounts: list[account.LabelAccount] | None = None
        """The thorough ones, once a summary has needed them."""

        self._stored_plans, plans = [], []
        for reader, column in zip(readers, self._assembler.token_columns, strict=True):
            stored = StoredPlan(reader, rules.describe(column), order)
            lengths = functools.partial(reader.all_lengths, column or "")
            plans.append(Plan(_metadata(reader, column), rules, order, lengths, stored.reuse))
            self._stored_plans.append(stored)
        self.blend = Blend(plans, mix._quotas(plans, self.names) if mix else [plans[0].rows])

        data = [reader.manifest.fingerprint for reader in readers]
        if mix:
            data = [f"{n} rows of {each}" for n, each in zip(self.blend.quotas, data, strict=True)]
        layouts = dict.fromkeys(stored.layout for stored in self._stored_plans)
        self.identity = Identity(", ".join(data), ", ".join(layouts), **vars(order))

    def stream(self, share: Share, activity: Activity, narrow: bool) -> Generator[Any, None, None]:
        """A share's batches in order. With `narrow`, integers may be narrower than int64.

        `activity` counts the reads, and is cancelled at the end.
        """
        blend, assembler = self.blend, self._assembler
        raw_size = blend.total([int(plan.metadata.raw_sizes.sum()) for plan in blend.plans])
        group = min(assembler.most_rows, _GROUP_BYTES * blend.rows // max(1, raw_size))

        def batches(windows: WindowFetcher, steps: Any) -> Iterator[Any]:
            turns, filler = share.deal.turns(share.rank, steps)
            rows = windows.take(share.lanes.positions(turns))
            windows.release(int(steps[-1]))
            return assembler.batches(rows, share.deal.sizes(steps).tolist(), filler, narrow)

        with closing(WindowFetcher(self.readers, blend, assembler, share, activity)) as windows:
            for steps in share.steps(group):
                yield from batches(windows, steps)

    def random_access(self) -> BlockFetcher:
        """Gives batches of any rows. It keeps recent blocks, so make one for each process."""
        return BlockFetcher(self.readers, self.blend, self._assembler)

    def ragged_columns(self) -> frozenset[str]:
        return ragged_columns(self.readers)

    def summary(self, share: Share) -> dict[str, Any]:
        """An epoch's counts and costs, as `plan` gives them."""
        counts = summary.summarise(self.blend, share)
        self._accounts = self._accounts or self._count(account.FOR_A_PLAN)
        counts |= account.summarise(self._accounts, self.blend, self.names)
        if self.is_mix:
            counts["sources"] = summary.of_sources(self.blend, self.names)
        return counts

    def warnings(self, share: Share) -> list[str]:
        """What a user should know before an epoch starts. `share` is at its start."""
        accounts = self._accounts or self._count(account.FOR_A_WARNING)
        found = [
            message
            for each, name in zip(accounts, self.names, strict=True)
            for message in account.warnings_of(each, self.blend.rules, name)
        ]
        return [*filter(None, [summary.warning(self.blend, share)]), *found]

    def store_plans(self) -> list[str]:
        """Put each count of rows that took the samples' lengths beside its dataset."""
        pairs = zip(self._stored_plans, self.blend.plans, strict=True)
        return [stored.store(plan.counts) for stored, plan in pairs if plan.counts]

    def _count(self, effort: account.Effort) -> list[account.LabelAccount]:
        """An account for each source. It is empty for those that give no rows."""
        return [
            self._assembler.account(source, effort) if quota else account.LabelAccount()
            for source, quota in enumerate(self.blend.quotas)
        ]


def _assembler_for(
    readers: list[Reader], layout: Layout, columns: tuple[str, ...] | None, is_mix: bool
) -> Assembler:
    if isinstance(layout, Pack):
        return PackAssembler(readers, layout, columns, is_mix)
    if isinstance(layout, Pad):
        return PadAssembler(readers, layout, columns, is_mix)
    return PlainAssembler(readers, columns, is_mix)


def _metadata(reader: Reader, column: str | None) -> Metadata:
    return Metadata(
        fingerprint=reader.manifest.fingerprint,
        sizes=reader.runs.size,
        raw_sizes=reader.runs.raw_size,
        samples=np.diff(reader.runs.first_sample),
        tokens=reader.run_tokens(column or ""),
        longest=reader.longest(column or ""),
    )
