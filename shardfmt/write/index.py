"""Gathering what plans need to know about many shards into a few index files."""

from collections import Counter

import msgspec
import pyarrow as pa

from shardfmt.format import types
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Lengths, ListColumn, Manifest, Sized, blocks_file, index_file
from shardfmt.format.shard import EncodedShard
from shardfmt.format.tables import IndexTable, concat_tables, encode_table
from shardfmt.read.reader import Reader
from shardfmt.storage.ahead import map_ahead
from shardfmt.write.target import Target

# A file is written once it covers this much, which bounds the memory of a conversion.
_SAMPLES_A_FILE = 2**21
_RUNS_A_FILE = 2**20
_BLOCK_BYTES_A_FILE = 2**25
_MOST_SPARE_FILES = 16


class IndexWriter:
    """Gathers the run tables, block tables and lengths of shards into index files."""

    def __init__(self, target: Target) -> None:
        self.runs: list[str] = []
        self.blocks: list[Sized] = []
        self.lengths: list[Lengths] = []
        self._target = target
        self._runs: list[tuple[int, IndexTable]] = []
        self._blocks = bytearray()
        self._lengths: list[tuple[int, IndexTable]] = []
        self._run_count = self._sample_count = 0
        self._tokens, self._longest = Counter[str](), Counter[str]()
        self._null_items: set[str] = set()

    def add(self, shard: EncodedShard) -> None:
        self._runs.append((shard.entry.runs, shard.runs))
        self._run_count += shard.entry.runs
        self._blocks += shard.blocks
        self._lengths.append((shard.entry.samples, shard.lengths))
        self._sample_count += shard.entry.samples
        for name, lengths in shard.lengths.items():
            self._tokens[name] += int(lengths.sum(dtype="int64"))
            self._longest[name] = max(self._longest[name], int(lengths.max()))
        self._null_items |= shard.null_items
        if self._run_count >= _RUNS_A_FILE:
            self._write_runs()
        if len(self._blocks) >= _BLOCK_BYTES_A_FILE:
            self._write_blocks()
        if self._sample_count >= _SAMPLES_A_FILE:
            self._write_lengths()

    def finish(self, schema: pa.Schema) -> dict[str, ListColumn]:
        """Write what is left, and sum up each column of number lists."""
        if self._runs:
            self._write_runs()
        if self._blocks:
            self._write_blocks()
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

    def _write_blocks(self) -> None:
        self.blocks.append(_put_blocks(self._target, bytes(self._blocks)))
        self._blocks.clear()

    def _write_lengths(self) -> None:
        # Columns of equal lengths get the same file, which is how readers see that they pair up.
        table = concat_tables(self._lengths)
        files = {
            name: _put(self._target, {"length": held}) for name, held in table.items() if held.any()
        }
        self.lengths.append(Lengths(self._sample_count, files))
        self._lengths, self._sample_count = [], 0


def with_few_index_files(manifest: Manifest, target: Target) -> Manifest:
    """The same manifest, with its index files joined if they have become many.

    Each part and each append adds index files, and readers must not need a request for each.
    """
    runs, blocks = manifest.runs, manifest.blocks
    reader = Reader(target.store, 0, manifest, None)
    if len(runs) > _MOST_SPARE_FILES:
        runs = [_put(target, reader.run_table)]
    groups = _fitting_in_one(blocks)
    if len(blocks) - len(groups) >= _MOST_SPARE_FILES:
        blocks = [_joined(group, reader, target) for group in groups]
    return msgspec.structs.replace(manifest, runs=runs, blocks=blocks)


def _fitting_in_one(files: list[Sized]) -> list[list[Sized]]:
    """Files of block tables, in groups of neighbours that are not too large to be one."""
    groups: list[list[Sized]] = []
    room = 0
    for file in files:
        if file.size > room:
            groups.append([])
            room = _BLOCK_BYTES_A_FILE
        groups[-1].append(file)
        room -= file.size
    return groups


def _joined(files: list[Sized], reader: Reader, target: Target) -> Sized:
    if len(files) == 1:
        return files[0]
    names = [blocks_file(file.name) for file in files]
    return _put_blocks(
        target, b"".join(map_ahead(reader.files.whole, names, target.store.is_remote))
    )


def _put_blocks(target: Target, data: bytes) -> Sized:
    target.put(blocks_file(digest(data)), data)
    return Sized(digest(data), len(data))


def _put(target: Target, table: IndexTable) -> str:
    data = encode_table(table)
    name = digest(data)
    target.put(index_file(name), data)
    return name
