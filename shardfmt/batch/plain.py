"""No layout: a row is a sample, and a batch is a list of samples."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardfmt.batch.assembler import SOURCE, Assembler, own_columns
from shardfmt.batch.rows import HELD, SAMPLE, ByHeld, Held, Rows, Window
from shardfmt.batch.sample_values import in_lists
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags, Ints
from shardfmt.read.late import Unread, completed
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample, compact_type, joined_samples, sample_type, to_samples

_LARGE_SAMPLE = 16 * 1024


class PlainAssembler(Assembler):
    """Builds batches of plain samples, where there is no layout.

    Small samples are held as Arrow arrays, and become Python values a few batches at a time.

    Large values that lie apart, such as images, are held as references, and are read only as each
    batch is made. Where large samples lie in their blocks, as in formats 1 and 2, they cost nothing
    but copying. So those become Python values as they are decoded, while in the CPU's cache.
    """

    most_rows = 4096

    def __init__(
        self, readers: Sequence[Reader], columns: tuple[str, ...] | None, is_mix: bool
    ) -> None:
        chosen = [own_columns(reader, columns, readers) for reader in readers]
        self.keys = tuple(dict.fromkeys(name for names in chosen for name in names))
        self.token_columns = [None] * len(readers)
        self._readers, self._is_mix = readers, is_mix
        self._chosen, self._kinds = chosen, list(map(sample_type, readers, chosen))
        self._compact_kinds = list(map(compact_type, readers, self._kinds))
        self._is_large = list(map(_has_large_samples, readers, self._kinds))

    def columns_read(self, source: int) -> tuple[str, ...]:
        return self._chosen[source]

    def hold(self, window: Window) -> Rows:
        arranged = window.arrange(np.zeros_like(window.indices))
        if self._is_large[window.source]:
            needed = np.arange(len(arranged.count))[window.needed]
            samples = self._as_objects(window, arranged.samples_in(needed))
        else:
            samples = joined_samples(window.tables, self._compact_kinds[window.source])
        return Rows.of(Held(window.source, window.indices, samples), arranged)

    def batches(
        self, rows: Rows, sizes: list[int], filler: Flags, narrow: bool
    ) -> Iterator[list[Sample]]:
        pieces = ByHeld(rows.held, rows.in_order())
        parts, unread = list[Iterator[Sample]](), list[Unread]()
        for (held, ours), places in zip(pieces.parts, _places(rows), strict=True):
            values, kind = held.values_of(ours[:, SAMPLE]), self._kinds[held.source]
            if self._is_large[held.source]:
                parts.append(map(dict, values))  # A view may ask for a sample twice.
            else:
                table = pa.Table.from_struct_array(values)
                parts.append(to_samples(table, held.indices[ours[:, SAMPLE]].tolist(), kind))
                unread += Unread.among(self._readers[held.source], table, kind, places)
        samples = pieces.objects(parts)
        if filler.any():
            samples = map(_marked, samples, filler.tolist())
        if self._is_mix:
            absent = dict.fromkeys(self.keys)
            sources = np.where(filler, -1, rows.sources()).tolist()
            samples = (
                {**absent, **sample, SOURCE: source}
                for sample, source in zip(samples, sources, strict=True)
            )
        return in_lists(completed(samples, unread), sizes)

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
                samples[places] = list(to_samples(ours, window.indices[places].tolist(), kind))
        return samples


def _marked(sample: Sample, is_filler: bool) -> Sample:
    return copy.deepcopy(sample) | {types.INDEX: -1} if is_filler else sample


def _places(rows: Rows) -> Iterator[Ints]:
    """For each `Held`, the rows that point into it."""
    owners = rows.pieces[rows.first, HELD]
    return (np.flatnonzero(owners == number) for number in range(len(rows.held)))


def _has_large_samples(reader: Reader, kind: pa.StructType) -> bool:
    """Whether samples are large enough in their blocks to be shuffled as Python values.

    Lists that are stored narrow rule that out, as they would be several times as large in Python.
    So do references, which are resolved from Arrow.
    """
    narrowed = (a.type for a, b in zip(kind, compact_type(reader, kind), strict=True) if a != b)
    owners = {reader.owner_of(name) for name in kind.names if name != types.ID}
    is_large = sum(int(each.runs.raw_size.sum()) for each in owners) > _LARGE_SAMPLE * len(reader)
    return is_large and all(map(types.is_number, narrowed))
