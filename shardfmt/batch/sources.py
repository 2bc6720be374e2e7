"""Planning datasets under a layout: today's sources, and those of a run's earlier recipes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardfmt.batch.assembler import Assembler
from shardfmt.batch.budget import fitted_layout
from shardfmt.batch.budget_sizes import sized
from shardfmt.batch.lengths import has_cheap_lengths, slot_lengths
from shardfmt.batch.pack import PackAssembler
from shardfmt.batch.pad_fields import pad_assembler
from shardfmt.batch.plain import PlainAssembler
from shardfmt.batch.planning import plan_of
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.checksums import digest
from shardfmt.plan.counts import Counts, Losses
from shardfmt.plan.history import Data
from shardfmt.plan.layouts import Pack, Pad
from shardfmt.plan.passes import Slot
from shardfmt.plan.planner import Plan
from shardfmt.plan.relayout import MOST_COUNTED
from shardfmt.plan.rules import rules_of
from shardfmt.plan.setups import Choices
from shardfmt.plan.windows import Blocks
from shardfmt.read.reader import Reader


class PlannedSource:
    """A dataset or view with its plan. It is a `plan.planned.Planned`.

    Attributes:
        whole: The dataset as the user gave it.
        reader: The same with just the columns that are needed. Its fingerprint decides the order.
    """

    def __init__(self, whole: Reader, assembler: Assembler, place: int, choices: Choices) -> None:
        self.whole, self.location = whole, whole.store.location
        self._columns = assembler.columns_read(place)
        self.reader = whole.only(self._columns, assembler.token_columns[place])
        self.measure = measure = assembler.measure(place, self.reader)
        rules = sized(rules_of(assembler.planned_layout, choices.budget), whole, measure)
        self.plan, self.stored = plan_of(self.reader, measure, rules, choices.order)
        joined = digest(self.stored.layout.encode()) if measure.is_joined else None
        self.data = Data(self.reader.manifest.fingerprint, selection_digest(whole), joined)
        self.key = f"{self.stored.layout} {measure.selection and measure.selection.digest}"
        self.measured = measure.name
        self.takes_parts = rules.has_tokens and not assembler.keeps_samples_whole

    def large_bytes(self) -> tuple[int, int]:
        """The stored bytes of all the large values, and about how many of them a pass reads."""
        stored = read = 0
        for name in self.whole.large_columns:
            shards = self.whole.owner_of(name).manifest.shards
            size = sum(shard.large[name].size for shard in shards if name in shard.large)
            stored += size
            if self._columns is None or name in self._columns:
                read += size * self.plan.kept_samples // len(self.whole)
        return stored, read

    def lengths(self) -> Array:
        if not self.measure.longest:
            return np.zeros(len(self.reader), np.uint8)
        is_cheap = has_cheap_lengths(self.reader, self.measure)
        return self._kept_lengths if is_cheap else self.measure.lengths()

    def lengths_of(self, blocks: Blocks) -> Ints:
        if self.measure.longest and has_cheap_lengths(self.reader, self.measure):
            return self._kept_lengths[blocks.indices()].astype(np.int64)
        return slot_lengths(self.reader, self.measure, Slot(blocks, 0, NotImplemented))

    def tokens_in(self, blocks: Blocks) -> Ints:
        return self.measure.tokens_in(blocks.stored.take(blocks.numbers))

    def plan_from(self, run: int) -> Plan:
        whole = self.plan.metadata
        name = digest(f"{whole.fingerprint} from {run}".encode())
        part = whole.part(run, len(whole.runs), name)
        return Plan(part, self.plan.rules, self.plan.order, self.lengths)

    def kept(self, name: str, count: Callable[[], list[int]]) -> list[int]:
        if len(self.reader) <= MOST_COUNTED:  # Counting is quicker than looking.
            return count()
        return replace(self.stored, layout=name).reuse(lambda: Counts(count(), Losses())).rows

    @functools.cached_property
    def _kept_lengths(self) -> Array:
        return self.measure.lengths()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept_lengths"}


def plan_sources(
    readers: Sequence[Reader], choices: Choices, is_mix: bool
) -> tuple[Assembler, list[PlannedSource]]:
    """The one assembler that serves all the sources, and the plan of each."""
    layout, columns = fitted_layout(choices.layout, choices.budget, readers), choices.columns
    # An empty source gives no row and may have no columns, so another decides its keys for it.
    filled = next(filter(len, readers), None)
    deciding = [each if len(each) or filled is None else filled for each in readers]
    assembler: Assembler
    if isinstance(layout, Pack):
        assembler = PackAssembler(deciding, layout, columns, is_mix)
    elif isinstance(layout, Pad):
        assembler = pad_assembler(deciding, layout, columns, is_mix)
    else:
        assembler = PlainAssembler(readers, columns, is_mix)
    return assembler, [PlannedSource(each, assembler, n, choices) for n, each in enumerate(readers)]


def selection_digest(reader: Reader) -> str | None:
    return reader.selection.digest if reader.selection else None
