"""Gathering what plans need to know about many shards into a few index files."""

from collections import Counter

import msgspec
import pyarrow as pa

from shardfmt.format import types
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Lengths, ListColumn, Manifest, index_file
from shardfmt.format.shard import EncodedShard
from shardfmt.format.tables import IndexTable, concat_tables, encode_table
from shardfmt.read.reader import Reader
from shardfmt.write.target import Target

# A file is written once it covers this much, which bounds the memory of a conversion.
_SAMPLES_A_FILE = 2**21
_RUNS_A_FILE = 2**20
_MOST_RUN_FILES = 16


class IndexWriter:
    def __init__(self, target: Target) -> None:
        self.runs: list[str] = []
        self.lengths: list[Lengths] = []
        self._target = target
        self._runs: list[tuple[int, IndexTable]] = []
        self._lengths: list[tuple[int, IndexTable]] = []
        self._run_count = self._sample_count = 0
        self._tokens, self._longest = Counter[str](), Counter[str]()
        self._null_items: set[str] = set()

    def add(self, shard: EncodedShard) -> None:
        self._runs.append((shard.entry.runs, shard.runs))
        self._run_count += shard.entry.runs
        self._lengths.append((shard.entry.samples, shard.lengths))
        self._sample_count += shard.entry.samples
        for name, lengths in shard.lengths.items():
            self._tokens[name] += int(lengths.sum(dtype="int64"))
            self._longest[name] = max(self._longest[name], int(lengths.max()))
        self._null_items |= shard.null_items
        if self._run_count >= _RUNS_A_FILE:
            self._write_runs()
        if self._sample_count >= _SAMPLES_A_FILE:
            self._write_lengths()

    def finish(self, schema: pa.Schema) -> dict[str, ListColumn]:
        """Write what is left, and sum up each column of number lists."""
        if self._runs:
            self._write_runs()
        if self._lengths:
            self._write_lengths()
        return {
            name: ListColumn(self._tokens[name], self._longest[name], name in self._null_items)
            for name, kind in zip(schema.names, schema.types, strict=True)
            if types.is_number_list(kind)
        }

    def _write_runs(self) -> None:
        self.runs.append(_put(self._target, concat_tables(self._runs)))
        self._runs, self._run_count = [], 0

    def _write_lengths(self) -> None:
        # Columns of equal lengths get the same file, which is how readers see that they pair up.
        table = concat_tables(self._lengths)
        files = {
            name: _put(self._target, {"length": held}) for name, held in table.items() if held.any()
        }
        self.lengths.append(Lengths(self._sample_count, files))
        self._lengths, self._sample_count = [], 0


def with_few_run_files(manifest: Manifest, target: Target) -> Manifest:
    """Each part and append adds a run table. Readers must not need a request for each."""
    if len(manifest.runs) <= _MOST_RUN_FILES:
        return manifest
    table = Reader(target.store, 0, manifest, None).run_table
    return msgspec.structs.replace(manifest, runs=[_put(target, table)])


def _put(target: Target, table: IndexTable) -> str:
    data = encode_table(table)
    name = digest(data)
    target.put(index_file(name), data)
    return name
