"""A dataset or a mix with a layout and an order: all that streaming needs but ranks and torch."""

from collections.abc import Generator, Iterable
from typing import Any

from pyarrow import types as pt

from shardfmt import options
from shardfmt.batch.columns import TARGETS
from shardfmt.batch.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.combine import common_tokenizer
from shardfmt.plan import summary
from shardfmt.plan.blend import Blend
from shardfmt.plan.cluster import Share
from shardfmt.plan.layouts import Layout
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Order
from shardfmt.plan.state import Identity
from shardfmt.read.reader import Reader
from shardfmt.storage.activity import Activity


class Pipeline:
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
        chosen = options.names("columns", columns)
        self.sources = [Source(r, layout, order, _own_columns(r, chosen, readers)) for r in readers]
        self._check_keys(layout)
        self.keys = self.sources[0].keys
        plans = [source.plan for source in self.sources]
        self.blend = Blend(plans, mix._quotas(plans, self.names) if mix else [plans[0].rows])
        data = [reader.manifest.fingerprint for reader in readers]
        if mix:
            data = [
                f"{rows} rows of {each}" for rows, each in zip(self.blend.quotas, data, strict=True)
            ]
        described = dict.fromkeys(each.described for each in self.sources)
        self.identity = Identity(", ".join(data), ", ".join(described), **vars(order))

    def stream(self, share: Share, activity: Activity, narrow: bool) -> Generator[Any, None, None]:
        from shardfmt.batch.windows import stream_batches

        return stream_batches(self, share, activity, narrow)

    def random_access(self) -> Any:
        from shardfmt.batch.scattered import Scattered

        return Scattered(self)

    def warnings(self, share: Share) -> list[str]:
        message = summary.warning(self.blend, share)
        return [message] if message else []

    @property
    def filler_is_ignored(self) -> bool:
        """Whether a loss leaves out filler, by labels of -100."""
        is_marked = getattr(self.layout, "mark_filler", False)
        return all(_is_ignored(source, is_marked) for source in self.sources)

    def summary(self, share: Share) -> dict[str, Any]:
        facts = summary.summarise(self.blend, share)
        return (
            facts | {"sources": summary.of_sources(self.blend, self.names)}
            if self.is_mix
            else facts
        )

    def store_plans(self) -> list[str]:
        """Put each count of rows that took the samples' lengths beside its dataset."""
        return [s.stored_plan.store(s.plan.counts) for s in self.sources if s.plan.counts]

    def ragged_columns(self) -> frozenset[str]:
        """The columns of number lists that are not equally long in all samples."""
        readers = [source.reader for source in self.sources]
        longest = {(n, facts.longest) for r in readers for n, facts in r.manifest.lists.items()}
        uneven = {name for name, length in longest if dict(longest)[name] != length}
        return frozenset(uneven).union(*(reader.ragged_columns() for reader in readers))

    def _check_keys(self, layout: Layout) -> None:
        """A plain sample reads None for a column that it lacks, but a tensor cannot."""
        first = self.sources[0]
        for name, source in zip(self.names, self.sources, strict=True):
            if layout is not None and set(source.keys) != set(first.keys):
                raise UsageError(
                    f"Batches of {self.names[0]} would hold {options.quoted(first.keys)}, but "
                    f"those of {name} {options.quoted(source.keys)}.\n"
                    "Make them agree with columns=, or with the layout's keys=."
                )


def _own_columns(
    reader: Reader, chosen: tuple[str, ...] | None, readers: list[Reader]
) -> tuple[str, ...] | None:
    """Without the columns that only other datasets have. One that none has stays, to be refused."""
    if chosen is None:
        return None
    elsewhere = {name for other in readers for name in other.schema.names}
    return tuple(name for name in chosen if name in reader.schema.names or name not in elsewhere)


def _is_ignored(source: Source, is_marked: bool) -> bool:
    """Whether a loss leaves out this source's filler, by labels of -100."""
    if source.columns is None:
        return False
    others = source.columns.others
    targets = [source.reader.schema.field(name).type for name in others if name in TARGETS]
    if not targets:  # Another column, such as start_positions, may be the target, and is a copy.
        return "labels" in source.columns.keys or not others
    return is_marked or all(pt.is_integer(getattr(kind, "value_type", kind)) for kind in targets)
