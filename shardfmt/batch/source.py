"""One dataset with a layout and an order."""

import numpy as np

from shardfmt.batch.assembly import Assembler
from shardfmt.batch.columns import TokenColumns, token_columns
from shardfmt.batch.large import LargeAssembler, has_large_samples
from shardfmt.batch.pack import PackAssembler
from shardfmt.batch.pad import PadAssembler
from shardfmt.batch.plain import PlainAssembler
from shardfmt.batch.stored_plan import StoredPlan
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array
from shardfmt.plan.layouts import Layout, Pack, Pad, describe
from shardfmt.plan.planner import Metadata, Order, Plan
from shardfmt.read.reader import Reader


class Source:
    def __init__(
        self, reader: Reader, layout: Layout, order: Order, columns: tuple[str, ...] | None
    ) -> None:
        self.reader = reader
        self.assembler: Assembler
        self.columns: TokenColumns | None = None
        if layout is None:
            self.keys = reader.chosen_columns(columns)
            kind = LargeAssembler if has_large_samples(reader, self.keys) else PlainAssembler
            self.assembler = kind(reader, self.keys)
        elif isinstance(layout, Pack | Pad):
            self.columns = chosen = token_columns(reader, layout, columns)
            self.keys = (*chosen.keys, *chosen.alongside, *chosen.others)
            if isinstance(layout, Pack):
                self.assembler = PackAssembler(reader, layout, chosen)
            else:
                self.assembler = PadAssembler(reader, layout, chosen)
        else:
            raise UsageError(f"layout must be Pack(...), Pad(...) or None, not {layout!r}.")
        self.tokens = self.columns.tokens if self.columns else None
        self.described = describe(layout, self.tokens)
        self.stored_plan = StoredPlan(reader, self.described, order)
        self.plan = Plan(self._metadata(), layout, order, self.lengths, self.stored_plan.reuse)

    def _metadata(self) -> Metadata:
        reader, runs = self.reader, self.reader.runs
        facts = None if self.tokens is None else reader.manifest.lists.get(self.tokens)
        return Metadata(
            fingerprint=reader.manifest.fingerprint,
            sizes=runs.size,
            raw_sizes=runs.raw_size,
            samples=np.diff(runs.first_sample),
            tokens=reader.run_tokens(self.tokens or ""),
            longest=facts.longest if facts else 0,
        )

    def lengths(self) -> Array:
        """Filled part by part, as joining the parts would hold them all twice."""
        facts = self.reader.manifest.lists.get(self.tokens or "")
        longest, end = facts.longest if facts else 0, 0
        lengths = np.empty(len(self.reader), np.min_scalar_type(longest))
        for part in self.reader.lengths(self.tokens or ""):
            lengths[end : end + len(part)] = part
            end += len(part)
        return lengths
