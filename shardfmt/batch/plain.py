"""Rows that are one sample each, and batches that are lists of samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembly import Window, spans
from shardfmt.format import arrays
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.gather import take
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample, as_struct, compact_type, sample_type, to_samples


@dataclass(frozen=True)
class SampleRows:
    samples: pa.StructArray
    picks: Ints
    """Each row's place in `samples`."""
    facts: Ints
    """A line for each row, which starts with its sample's position in the dataset."""

    def __len__(self) -> int:
        return len(self.picks)

    def take(self, rows: Ints) -> "SampleRows":
        return SampleRows(self.samples, self.picks[rows], self.facts[rows])

    def compact(self) -> "SampleRows":
        samples = take(self.samples, self.picks)
        return SampleRows(samples, np.arange(len(self)), self.facts)

    def followed_by(self, others: list["SampleRows"]) -> "SampleRows":
        samples = pa.concat_arrays([part.compact().samples for part in (self, *others)])
        facts = np.concatenate([part.facts for part in (self, *others)])
        return SampleRows(samples, np.arange(len(samples)), facts)


def gather_samples(runs: Iterable[pa.Table], kind: pa.StructType) -> pa.StructArray:
    return arrays.concat([as_struct(block, kind) for run in runs for block in run.to_batches()])


class PlainAssembler:
    def __init__(self, reader: Reader, columns: Sequence[str]) -> None:
        self._kind = sample_type(reader, columns)
        self._compact = compact_type(reader, self._kind)

    def rows(self, window: Window) -> SampleRows:
        samples = gather_samples(window.runs, self._compact)
        picks = window.arrange(np.zeros_like(window.indices)).order
        return SampleRows(samples, picks, window.indices[picks, None])

    def batches(
        self, rows: SampleRows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[list[Sample]]:
        indices = np.where(filler, -1, rows.facts[:, 0]).tolist()
        samples = to_samples(
            pa.Table.from_struct_array(rows.compact().samples), indices, self._kind
        )
        return (samples[span] for span in spans(sizes))
