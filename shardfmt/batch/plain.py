"""No layout: a row is a sample, and a batch is a list of samples."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembler import SOURCE, Assembler, own_columns
from shardfmt.batch.rows import SAMPLE, ByHeld, Held, Rows, Window, spans
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample, compact_type, joined_samples, sample_type, to_samples

_LARGE_SAMPLE = 16 * 1024


class PlainAssembler(Assembler):
    """Holds small samples as Arrow arrays, and makes Python values of them a few batches at a time.

    Large samples, such as images, cost nothing but copying. So they become Python values as they
    are decoded, while they are in the CPU's cache, and only references are shuffled.
    """

    most_rows = 8192

    def __init__(
        self, readers: Sequence[Reader], columns: tuple[str, ...] | None, is_mix: bool
    ) -> None:
        chosen = [own_columns(reader, columns, readers) for reader in readers]
        self.keys = tuple(dict.fromkeys(name for names in chosen for name in names))
        self.token_columns = [None] * len(readers)
        self._is_mix = is_mix
        self._kinds = list(map(sample_type, readers, chosen))
        self._compact_kinds = list(map(compact_type, readers, self._kinds))
        self._is_large = list(map(_has_large_samples, readers, self._kinds))

    def hold(self, window: Window) -> Rows:
        arranged = window.arrange(np.zeros_like(window.indices))
        if self._is_large[window.source]:
            samples = self._as_objects(window, arranged.order[window.needed])
        else:
            samples = joined_samples(window.tables, self._compact_kinds[window.source])
        return Rows.of(Held(window.source, window.indices, samples), arranged)

    def batches(
        self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[list[Sample]]:
        pieces = ByHeld(rows.held, rows.in_order())
        samples = pieces.objects([self._samples(*part) for part in pieces.parts])
        for row in np.flatnonzero(filler).tolist():
            samples[row] = copy.deepcopy(samples[row]) | {types.INDEX: -1}
        if self._is_mix:
            absent = dict.fromkeys(self.keys)
            sources = np.where(filler, -1, rows.sources()).tolist()
            samples = [
                {**absent, **sample, SOURCE: source}
                for sample, source in zip(samples, sources, strict=True)
            ]
        return (samples[span] for span in spans(sizes))

    def _samples(self, held: Held, pieces: Ints) -> list[Sample]:
        values = held.values_of(pieces[:, SAMPLE])
        if self._is_large[held.source]:
            return list(map(dict, values))  # A view may be asked for the same sample twice.
        indices = held.indices[pieces[:, SAMPLE]].tolist()
        return to_samples(pa.Table.from_struct_array(values), indices, self._kinds[held.source])

    def _as_objects(self, window: Window, needed: Ints) -> Array:
        """The `needed` samples as dicts, with None for the others."""
        count, kind = len(window.indices), self._kinds[window.source]
        is_needed, samples, end = np.zeros(count, bool), np.empty(count, object), 0
        is_needed[needed] = True
        for table in window.tables:
            start, end = end, end + len(table)
            here = is_needed[start:end]
            if len(places := start + np.flatnonzero(here)):
                ours = table if here.all() else table.filter(arrays.from_numpy(here))
                samples[places] = to_samples(ours, window.indices[places].tolist(), kind)
        return samples


def _has_large_samples(reader: Reader, kind: pa.StructType) -> bool:
    """Whether samples are large enough to be shuffled by reference.

    Lists that are stored narrow rule that out, as they would be several times as large in Python.
    """
    narrowed = (a.type for a, b in zip(kind, compact_type(reader, kind), strict=True) if a != b)
    is_large = int(reader.runs.raw_size.sum()) > _LARGE_SAMPLE * len(reader)
    return is_large and all(map(types.is_number, narrowed))
