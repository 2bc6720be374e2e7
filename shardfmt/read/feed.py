"""A dataset with a layout and an order: all that streaming needs, short of ranks and torch."""

from collections.abc import Iterable

import numpy as np

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array
from shardfmt.plan import layouts
from shardfmt.plan.layouts import Layout, Pack, Pad
from shardfmt.plan.planner import Metadata, Order, Plan
from shardfmt.plan.state import Identity
from shardfmt.read.assembly import Assembler
from shardfmt.read.packed import PackAssembler
from shardfmt.read.padded import PadAssembler
from shardfmt.read.plain import PlainAssembler
from shardfmt.read.reader import Reader
from shardfmt.read.token_columns import token_columns


class Feed:
    def __init__(
        self, reader: Reader, layout: Layout, order: Order, columns: Iterable[str] | None = None
    ) -> None:
        self.reader = reader
        self.assembler: Assembler
        self._tokens: str | None = None
        columns = options.names("columns", columns)
        if layout is None:
            self.assembler = PlainAssembler(reader, reader.chosen_columns(columns))
        elif isinstance(layout, Pack | Pad):
            chosen = token_columns(reader, layout, columns)
            self._tokens = chosen.tokens
            if isinstance(layout, Pack):
                self.assembler = PackAssembler(reader, layout, chosen)
            else:
                self.assembler = PadAssembler(reader, layout, chosen)
        else:
            raise UsageError(f"layout must be Pack(...), Pad(...) or None, not {layout!r}.")
        self.plan = Plan(self._metadata(), layout, order, self._lengths)
        self.identity = Identity(
            reader.manifest.fingerprint, layouts.describe(layout, self._tokens), **vars(order)
        )

    def _metadata(self) -> Metadata:
        reader, runs = self.reader, self.reader.runs
        facts = None if self._tokens is None else reader.manifest.lists.get(self._tokens)
        return Metadata(
            fingerprint=reader.manifest.fingerprint,
            sizes=runs.size,
            raw_sizes=runs.raw_size,
            samples=np.diff(runs.first_sample),
            tokens=reader.run_tokens(self._tokens or ""),
            longest=facts.longest if facts else 0,
        )

    def _lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.uint8), *self.reader.lengths(self._tokens or "")])
