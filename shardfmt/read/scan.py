"""Reading a dataset or a view from front to back, and only the columns that are asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow as pa

from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints
from shardfmt.format.checksums import digest
from shardfmt.format.types import ID, ID_TYPE
from shardfmt.read import large
from shardfmt.read.blocks import Blocks
from shardfmt.read.join import content_of, with_selection
from shardfmt.read.late import ahead, stretches
from shardfmt.read.reader import Reader
from shardfmt.read.samples import as_struct
from shardfmt.read.selection import Selection
from shardfmt.read.shared import parts_of, shared

Scanned = Iterator[tuple[Ints, pa.Table]]
"""Some samples at a time, with their stored positions."""

_RUNS_AT_ONCE = 16
_FEW_IN_A_RUN = 4  # So few samples cost less by their blocks than with their whole run.
_PICKED_AT_ONCE = 2**14


def count(reader: Reader) -> int:
    """The samples of a dataset or a view."""
    return reader.selection.count if reader.selection else len(reader)


def scan(reader: Reader, columns: Sequence[str], rows: range | None = None) -> Scanned:
    """The selected samples among the stored `rows`: `columns` in the schema's types, and ids."""
    if not columns:
        yield from scan_ids(reader, rows)
        return
    fields = [*(reader.schema.field(name) for name in columns), pa.field(ID, ID_TYPE)]

    def pieces() -> Iterator[tuple[int, tuple[Ints, pa.Table]]]:
        for indices, table in scan_stored(reader, columns, rows):
            for size, some in stretches(_large_sizes(reader, table)):
                yield size, (indices[some], table[some])

    def in_own_types(piece: tuple[Ints, pa.Table]) -> tuple[Ints, pa.Table]:
        blocks = large.with_values(reader, piece[1]).to_batches()
        structs = (as_struct(block, pa.struct(fields)) for block in blocks)
        batches = [pa.RecordBatch.from_arrays(each.flatten(), [*columns, ID]) for each in structs]
        return piece[0], pa.Table.from_batches(batches)

    remote = (name for name in reader.large_columns if reader.owner_of(name).store.is_remote)
    yield from ahead(in_own_types, pieces(), not set(remote).isdisjoint(columns))


def scan_stored(reader: Reader, columns: Sequence[str], rows: range | None = None) -> Scanned:
    """Like `scan`, with the types of the shards, and references in the place of large values."""
    reader, wanted = reader.only(columns), {*columns, ID}
    rows = range(len(reader)) if rows is None else rows
    runs, counts = _runs_with_samples(reader, rows)
    firsts, samples = reader.runs.first_sample[runs], reader.runs.samples[runs]
    is_inside = (firsts >= rows.start) & (firsts + samples <= rows.stop)
    few = np.minimum(samples, _FEW_IN_A_RUN)[is_inside].sum()
    if is_inside.any() and counts[is_inside].sum() >= few:
        start, stop = int(firsts[is_inside][0]), int((firsts + samples)[is_inside][-1])
        parts = [
            _by_blocks(reader, range(rows.start, start)),
            _by_runs(reader, runs[is_inside]),
            _by_blocks(reader, range(stop, rows.stop)),
        ]
    else:
        parts = [_by_blocks(reader, rows)]
    for part in parts:
        for indices, table in part:
            yield indices, table.select([name for name in table.column_names if name in wanted])


def scan_ids(reader: Reader, rows: range | None = None) -> Scanned:
    """Like `scan` for the ids alone, which shards of format 3 give without their samples."""
    rows, lead = range(len(reader)) if rows is None else rows, reader.lead
    runs, _ = _runs_with_samples(reader, rows)
    for start in range(0, len(runs), _RUNS_AT_ONCE):
        blocks = lead.blocks_of(runs[start : start + _RUNS_AT_ONCE])
        numbers = np.flatnonzero(_selected_in(reader, rows, blocks.first_sample, blocks.samples))
        indices, table = blocks.indices(numbers), pa.table({ID: lead.ids(blocks, numbers)})
        is_wanted = (indices >= rows.start) & (indices < rows.stop)
        if reader.selection:
            is_wanted &= reader.selection.contains(indices)
        yield indices[is_wanted], table.filter(arrays.from_numpy(is_wanted))


def derived(
    reader: Reader, columns: Sequence[str], key: str, compute: Callable[[pa.Table], Array]
) -> Array:
    """A number for each stored sample, from some columns, computed once for all who share a cache.

    `key` names the computation, whose results must all have one type.
    """
    reader = with_selection(reader.only(columns), None)

    def of_part(rows: range) -> Array:
        return np.concatenate([compute(table) for _, table in scan(reader, columns, rows)])

    parts = shared(reader, _key(reader, columns, key), parts_of(reader), of_part)
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def passing(
    reader: Reader, columns: Sequence[str], key: str | None, test: Callable[[Ints, pa.Table], Array]
) -> Selection:
    """The selected samples that pass a test of some columns. It is shared like `derived`."""
    reader = reader.only(columns)

    def of_part(rows: range) -> Array:
        flags = np.zeros(len(rows), bool)
        for indices, table in scan(reader, columns, rows):
            flags[indices - rows.start] = test(indices, table)
        return np.packbits(flags)

    parts = parts_of(reader)
    found = shared(reader, key and _key(reader, columns, key), parts, of_part)
    return Selection.of_flags(
        np.unpackbits(bits, count=len(rows)).view(bool)
        for bits, rows in zip(found, parts, strict=True)
    )


def stored_range(reader: Reader, start: int, stop: int) -> range:
    """The stored positions from a view's sample `start` to the last before `stop`."""
    if reader.selection is None or start == stop:
        return range(start, stop)
    first, last = reader.selection.positions(np.array([start, stop - 1])).tolist()
    return range(first, last + 1)


def _large_sizes(reader: Reader, table: pa.Table) -> Ints:
    """The bytes of each sample's large values, which are yet to be read."""
    sizes = np.zeros(len(table), np.int64)
    for name in reader.large_columns.intersection(table.column_names):
        sizes += np.concatenate(list(map(large.sizes, table[name].chunks)))
    return sizes


def _key(reader: Reader, columns: Sequence[str], key: str) -> str:
    return digest(repr([content_of(reader), list(columns), key]).encode())


def _selected_in(reader: Reader, rows: range, firsts: Ints, samples: Ints) -> Ints:
    """How many of the selected samples among `rows` lie in each of some stretches."""
    starts, stops = (np.clip(each, rows.start, rows.stop) for each in (firsts, firsts + samples))
    if reader.selection:
        starts, stops = reader.selection.before(starts), reader.selection.before(stops)
    counts: Ints = stops - starts
    return counts


def _runs_with_samples(reader: Reader, rows: range) -> tuple[Ints, Ints]:
    """The runs that hold selected samples among `rows`, and how many each has."""
    firsts, samples = reader.runs.first_sample, reader.runs.samples
    first, last = firsts.searchsorted([rows.start, rows.stop - 1], side="right") - 1
    runs = np.arange(first, last + 1) if rows else np.arange(0)
    counts = _selected_in(reader, rows, firsts[runs], samples[runs])
    return runs[counts > 0], counts[counts > 0]


def _by_runs(reader: Reader, runs: Ints) -> Scanned:
    spans = reader.runs
    with closing(reader.fetch_each(spans, runs)) as fetched:
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            some = runs[start : start + _RUNS_AT_ONCE].tolist()
            tables = reader.decode_each(spans, some, islice(fetched, len(some)))
            for first, table in zip(spans.first_sample[some].tolist(), tables, strict=True):
                if reader.selection is None:
                    yield np.arange(first, first + len(table)), table
                else:
                    flags = reader.selection.flags(first, first + len(table))
                    yield first + np.flatnonzero(flags), table.filter(arrays.from_numpy(flags))


def _by_blocks(reader: Reader, rows: range) -> Scanned:
    ends, selection = np.array([rows.start, rows.stop]), reader.selection
    first, stop = (selection.before(ends) if selection else ends).tolist()
    blocks = Blocks(reader, 0)
    for start in range(first, stop, _PICKED_AT_ONCE):
        numbers = np.arange(start, min(start + _PICKED_AT_ONCE, stop))
        indices = selection.positions(numbers) if selection else numbers
        yield from ((indices[places], table) for places, table in blocks.pick(indices))
