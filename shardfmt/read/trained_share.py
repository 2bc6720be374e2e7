"""The share of a dataset's tokens that is trained on, from runs that are spread over it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.label_columns import PADDING
from shardfmt.format.trained import stating_columns, trained_counts
from shardfmt.read import large
from shardfmt.read.reader import Reader

_RUNS = 16


def spread(items: Sequence[int], most: int) -> list[int]:
    """Up to `most` of the items, evenly spaced."""
    count = min(len(items), most)
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def is_selected(reader: Reader, indices: Ints) -> Flags:
    return reader.selection.contains(indices) if reader.selection else np.ones(len(indices), bool)


@dataclass(frozen=True)
class SpreadRuns:
    """Some runs from all over a dataset or a view, which stand for all of it."""

    reader: Reader
    runs: list[int]
    scale: float
    """How many selected samples each of those in these runs stands for."""

    @classmethod
    def of(cls, reader: Reader, most: int) -> "SpreadRuns":
        firsts, counts = reader.runs.first_sample, reader.runs.samples
        if reader.selection:
            counts = reader.selection.before(firsts + counts) - reader.selection.before(firsts)
        runs = spread(np.flatnonzero(counts).tolist(), most)
        return cls(reader, runs, int(counts.sum()) / int(counts[runs].sum()) if runs else 1)

    def __iter__(self) -> Iterator[tuple[Ints, pa.Table]]:
        """Each run's stored positions and samples, selected or not."""
        reader = self.reader
        for run, data in zip(self.runs, reader.fetch_runs(self.runs), strict=True):
            yield reader.runs.indices(np.array([run])), reader.decode(reader.runs, run, data)


def trained_shares(reader: Reader) -> dict[str, dict[str, Any]]:
    """For each column of tokens that has masks or labels: its trained share, and if it is exact."""
    lists = reader.manifest.lists
    stating = {
        tokens: {name: role for name, role in stating_columns(tokens).items() if name in lists}
        for tokens in lists
    }
    stating = {tokens: own for tokens, own in stating.items() if set(own.values()) - {PADDING}}
    if not stating:
        return {}
    needed = {*stating, *(name for own in stating.values() for name in own)}
    runs, totals = SpreadRuns.of(reader, _RUNS), {name: np.zeros(2, np.int64) for name in stating}
    for indices, table in runs:
        table = large.with_values(reader, table.select([*needed.intersection(table.column_names)]))
        columns = {name: arrays.concat(table[name].chunks) for name in table.column_names}
        for tokens in [name for name in totals if name in columns]:
            if (counts := trained_counts(columns, tokens)) is None:
                del totals[tokens]  # Its labels are a text of their own.
            else:
                totals[tokens] += np.array(counts)[:, is_selected(reader, indices)].sum(axis=1)
    return {
        name: {"share": int(trained) / int(tokens), "exact": runs.scale == 1}
        for name, (tokens, trained) in totals.items()
        if tokens
    }
