"""Reading the block tables of some runs or of a shard."""

import functools
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.block_table import record_type
from shardfmt.format.manifest import FORMAT, Manifest, blocks_file
from shardfmt.format.tables import IndexTable, decode_table
from shardfmt.read.files import Files, Range
from shardfmt.read.spans import Spans


class BlockTables:
    """Finds blocks without reading more than their own records.

    The tables of all shards of format 3 lie end to end in a few files. So a shard's table is
    found from the manifest, and a run's part of it from the run table. An older shard has its
    table at its own end, and only as a whole.
    """

    def __init__(self, files: Files, manifest: Manifest, first_samples: Ints) -> None:
        self._files, self._manifest, self._first_samples = files, manifest, first_samples

    def range_of(self, shard: int) -> Range:
        entry = self._manifest.shards[shard]
        if entry.format < FORMAT:
            start = entry.size - entry.index_size
            return Range(entry.file, start, entry.index_size, entry.index_checksum)
        return self._range(int(self._starts[shard]), entry.index_size, entry.index_checksum)

    def of_shard(self, shard: int) -> Spans:
        entry, place = self._manifest.shards[shard], self.range_of(shard)
        data = self._files.read(place)
        with self._files.decoding(place.file):
            if entry.format < FORMAT:
                table = decode_table(data)
                run = np.full(len(table["size"]), -1)
            else:
                table = _columns(data, entry.schema)
                run = table["run"] + self._first_runs[shard]
            firsts = offsets_of(table["samples"])
            if firsts[-1] != entry.samples:
                raise ValueError("its blocks do not hold the samples of their shard")
            firsts += self._first_samples[shard]
            return Spans.of(table, np.full(len(run), shard), firsts[:-1], run)

    def of_runs(self, runs: Spans, skipped: Ints, counts: Ints, checksums: Array) -> Spans:
        """The blocks of some runs of format 3, which have `counts` each.

        In its shard, each run comes after `skipped` blocks. `checksums` are those of their records.
        """
        schemas = [self._manifest.shards[shard].schema for shard in runs.shard.tolist()]
        widths = np.array([record_type(schema).itemsize for schema in schemas])
        starts, sizes = self._starts[runs.shard] + skipped * widths, counts * widths
        places = list(map(self._range, starts.tolist(), sizes.tolist(), checksums.tolist()))
        records, parts = self._files.read_small(places), []
        for (schema, file), alike in groupby(
            range(len(runs)), lambda number: (schemas[number], places[number].file)
        ):
            numbers = np.array(list(alike))
            with self._files.decoding(file):
                table = _columns(b"".join(records[numbers[0] : numbers[-1] + 1]), schema)
                parts.append(_within(runs.take(numbers), counts[numbers], table))
        return Spans.joined(parts)

    @functools.cached_property
    def _starts(self) -> Ints:
        """Where each shard's table starts, among the files end to end."""
        return _offsets([s.index_size * (s.format == FORMAT) for s in self._manifest.shards])

    @functools.cached_property
    def _file_starts(self) -> Ints:
        return _offsets([file.size for file in self._manifest.blocks])

    @functools.cached_property
    def _first_runs(self) -> Ints:
        return _offsets([shard.runs for shard in self._manifest.shards])

    def _range(self, start: int, size: int, checksum: int) -> Range:
        number = int(self._file_starts[:-1].searchsorted(start, side="right")) - 1
        file = blocks_file(self._manifest.blocks[number].name)
        return Range(file, start - int(self._file_starts[number]), size, checksum)


def _offsets(sizes: Sequence[int]) -> Ints:
    return offsets_of(np.array(sizes, np.int64))


def _columns(data: bytes, schema: bytes) -> IndexTable:
    records = np.frombuffer(data, record_type(schema))
    return {name: records[name] for name in records.dtype.names or ()}


def _within(runs: Spans, counts: Ints, table: IndexTable) -> Spans:
    """The blocks of `table`, of which each of `runs` has its count."""
    firsts, edges = offsets_of(table["samples"]), offsets_of(counts)
    if not np.array_equal(np.diff(firsts[edges]), runs.samples):
        raise ValueError("its blocks do not hold the samples of their run")
    first_sample = firsts[:-1] + (runs.first_sample - firsts[edges[:-1]]).repeat(counts)
    return Spans.of(table, runs.shard.repeat(counts), first_sample, runs.run.repeat(counts))
