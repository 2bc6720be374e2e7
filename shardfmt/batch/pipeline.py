"""`Pipeline`: from datasets to batches. It knows neither torch nor which rank is asking."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import starmap
from typing import Any

from shardfmt import options
from shardfmt.batch import account
from shardfmt.batch.assembler import ragged_columns
from shardfmt.batch.blocks import BlockFetcher
from shardfmt.batch.budget import unfolded
from shardfmt.batch.forecast import forecast
from shardfmt.batch.library import Library
from shardfmt.batch.resuming import Resuming
from shardfmt.batch.route import Route
from shardfmt.batch.rows import Rows
from shardfmt.batch.sources import plan_sources
from shardfmt.batch.trace import Trace
from shardfmt.batch.windows import WindowFetcher
from shardfmt.errors import UsageError
from shardfmt.format import class_labels
from shardfmt.format.arrays import Flags
from shardfmt.format.combine import common_declared, common_tokenizer
from shardfmt.plan import state as states
from shardfmt.plan import summary
from shardfmt.plan.blend import Blend
from shardfmt.plan.budget import Budget
from shardfmt.plan.cautions import cautions
from shardfmt.plan.cluster import Share
from shardfmt.plan.epoch import Epoch
from shardfmt.plan.history import Position
from shardfmt.plan.layouts import Layout
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Order
from shardfmt.plan.recipe import Recipe
from shardfmt.plan.setups import Choices
from shardfmt.plan.state import Identity
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity


class Pipeline:
    """Makes the batches of a dataset or a mix, under one layout and order.

    It holds no position and knows no rank. So any number of passes can use it at once, and each
    must say with a `Share` which batches it wants. Every batch is made in three steps:

    1. The plan, `blend`, says which pieces of which samples make the row at each position.
    2. A fetcher gets those samples: `stream` by whole windows, `random_access` by single blocks.
    3. The layout's assembler turns the rows into a list of samples, or into a dict of arrays.
    """

    def __init__(
        self,
        readers: list[Reader],
        mix: Mix | None,
        layout: Layout,
        order: Order,
        columns: Iterable[str] | None = None,
        budget: Budget | None = None,
        *,
        steps: int | None = None,
    ) -> None:
        self.is_mix, self.readers = mix is not None, readers
        self.layout, self.budget = layout, budget
        self.steps = None if steps is None else options.whole("steps", steps)
        self.names = [reader.store.location for reader in readers]
        manifests = {reader.store.location: reader.manifest for reader in readers}
        common_tokenizer(manifests)
        common_declared(manifests)
        choices = Choices(layout, budget, options.names("columns", columns), order)
        self._assembler, self._sources = plan_sources(readers, choices, self.is_mix)
        self.keys = self._assembler.keys
        self.filler_is_ignored = self._assembler.filler_is_ignored
        self.stores_positions = self._assembler.stores_positions
        self._read = [source.reader for source in self._sources]
        self.has_large_values = any(reader.large_columns for reader in self._read)
        self._measures = [source.measure for source in self._sources]

        recipe = Recipe(choices.setup(), self._sources, mix, by_steps=steps is not None)
        self._library = Library(recipe.setup, self._sources)
        self.blend = Blend(recipe, self.steps, self._library.planned)
        layouts = dict.fromkeys(source.stored.layout for source in self._sources)
        self.identity = Identity(recipe.describe(), ", ".join(layouts), **vars(order))
        self._accounts: list[account.LabelAccount] | None = None
        """The thorough ones, once a summary has needed them."""

    def save(self, position: Position) -> dict[str, Any]:
        return states.save(self.identity, self.blend.with_history(position))

    def load(
        self,
        state: Mapping[str, Any],
        *,
        allow_changes: bool = False,
        earlier: Iterable[Reader] = (),
    ) -> Position:
        """The place in a state. `earlier` has other selections that unfinished passes used."""
        resuming = Resuming(self.blend, self.identity, self._sources, self._library, tuple(earlier))
        return resuming.position(state, allow_changes)

    def trace(self, share: Share, earlier: Iterable[Reader] = ()) -> Trace:
        """A `Trace` of the run up to the start of `share`, which may be any rank's."""
        position = replace(share.start, earlier=(*earlier, *share.run.earlier))
        return Trace(position, self._library, self.steps)

    def stream(self, share: Share, activity: Activity, narrow: bool) -> Generator[Any, None, None]:
        """A share's batches in order. With `narrow`, integers may be narrower than int64.

        `activity` counts the reads, and is cancelled at the end.
        """
        with closing(self.groups(share, activity)) as groups:
            for rows, sizes, filler in groups:
                batches = self.assemble(rows, sizes, filler, narrow)
                del rows  # So that a window goes with its last batch.
                # Large values are read as each batch is taken.
                while (batch := activity.run(next, batches, None)) is not None:
                    yield batch
                del batches

    def groups(
        self, share: Share, activity: Activity
    ) -> Generator[tuple[Rows, list[int], Flags], None, None]:
        """A share's rows in order, a few batches at a time, with their sizes and filler."""
        blend, following = self.blend, share.following(self.blend)
        route = Route(self._epoch(share), share, blend.row_size(), blend.order.window_size)
        next_route = None
        if following:
            next_route = replace(route, epoch=self._epoch(following), share=following)
        fetcher = WindowFetcher(
            self._read, self._measures, self._assembler, route, next_route, activity
        )
        with closing(fetcher):
            yield from starmap(unfolded, fetcher) if self.budget else fetcher

    def assemble(self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool) -> Iterator[Any]:
        """The batches of a group. It may run in another process than `groups`."""
        return self._assembler.batches(rows, sizes, filler, narrow)

    def random_access(self) -> BlockFetcher:
        """A fetcher of rows in any order. It keeps recent blocks, so make one for each process."""
        return BlockFetcher(self._read, self._measures, self.blend, self._assembler)

    def ragged_columns(self) -> frozenset[str]:
        return ragged_columns(self.readers)

    def summary(self, share: Share) -> dict[str, Any]:
        """The counts and costs of an epoch, or of a whole run by steps, as `plan` gives them."""
        self._epoch(share)
        blend = summary.dealt(self.blend, share)
        counts = summary.summarise(blend, share)
        stored, read = zip(*(source.large_bytes() for source in self._sources), strict=True)
        counts["dataset_bytes"] += sum(stored)
        counts["bytes_read_per_rank"] += blend.total(read) // share.deal.ranks
        batches = max(1, blend.rows // share.deal.batch_size)
        counts["memory_per_rank"] += blend.total(read) // batches  # One batch's large values.
        self._accounts = self._accounts or self._count(account.FOR_A_PLAN)
        counts |= account.summarise(self._accounts, blend, self.names)
        dealing = share.lanes.count, share.deal.ranks, share.deal.batch_size, blend.recipe.per_batch
        counts |= forecast(self._read, self._measures, blend.plans, blend.quotas, *dealing)
        if self.is_mix:
            counts["sources"] = summary.of_sources(blend, self.names)
        if len(blend.recipe.schedule) > 1:
            counts["stages"] = summary.of_stages(blend, share, self.names)
        return counts

    def warnings(self, share: Share) -> list[str]:
        """What a user should know before an epoch starts. `share` is at its start."""
        accounts = self._accounts or self._count(account.FOR_A_WARNING)
        found = [
            message
            for each, name in zip(accounts, self.names, strict=True)
            for message in account.warnings_of(each, self.blend.rules, name)
        ]
        labels = {each.store.location: class_labels.of(each.manifest) for each in self.readers}
        clashes = class_labels.common(labels)[1]
        found += [clashes[key] for key in self.keys if key in clashes]
        return [*cautions(self.blend, share, self.names), *found]

    def store_plans(self) -> list[str]:
        """Put each count of rows that took the samples' lengths beside its dataset."""
        return [each.stored.store(each.plan.counts) for each in self._sources if each.plan.counts]

    def _epoch(self, share: Share) -> Epoch:
        """The list that a share is from, which must reach to the share's end."""
        epoch, deal = self.blend.epoch(share.start), share.deal
        if deal.stop > epoch.draws.end:
            steps = share.step + (epoch.draws.end - deal.start) // deal.global_batch
            raise UsageError(
                f"The run is to have {self.steps:,} steps, but after {steps:,} every source that "
                "has a weight has reached its max_repeats.\nRaise those, add data, or lower steps."
            )
        return epoch

    def _count(self, effort: account.Effort) -> list[account.LabelAccount]:
        """An account for each source. It is empty for those that give no rows."""
        return [
            self._assembler.account(source, effort) if quota else account.LabelAccount()
            for source, quota in enumerate(self.blend.quotas)
        ]
