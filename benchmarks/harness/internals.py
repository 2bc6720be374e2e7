"""All that the benchmarks need of shardfmt's private modules. No other file imports one.

Three measures cannot be taken through the public API: the floor decodes bare blocks, planning is
timed on datasets far too large to write, and a thousand ranks' rows are dealt without reading any.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.harness.columns import TOKENS
from shardfmt import StreamingDataset, Writer
from shardfmt.format import manifest as manifests
from shardfmt.format import shard as shards
from shardfmt.format.block_table import record_type
from shardfmt.format.checksums import checksum, digest
from shardfmt.format.tables import IndexTable, concat_tables, encode_table
from shardfmt.options import byte_size
from shardfmt.plan.history import Position
from shardfmt.read.opening import open_reader

__all__ = [
    "batches_by_rank",
    "blocks",
    "byte_size",
    "shards_in",
    "store_plan",
    "write_repeated",
    "write_without_shards",
]

# As in `shardfmt.write.index`.
_SAMPLES_A_FILE, _RUNS_A_FILE, _BLOCK_BYTES_A_FILE = 2**21, 2**20, 2**25
_BYTES_A_TOKEN, _BYTES_A_SAMPLE, _COMPRESSED = 2, 20, 0.5
_COUNTED = shards.TOKENS + TOKENS


@dataclass(frozen=True)
class _Part:
    """The metadata of as many samples as one file of lengths covers."""

    lengths: manifests.Lengths
    longest: int
    shards: list[manifests.Shard]
    runs: IndexTable
    blocks: bytes


def blocks(location: str) -> Iterator[tuple[bytes, int, int]]:
    """Each block's zstd frames, its size once decompressed, and its number of tokens."""
    reader = open_reader(location)
    for spans in map(reader.blocks, range(len(reader.manifest.shards))):
        for number, size in enumerate(spans.raw_size.tolist()):
            tokens = len(reader.read(spans, number)[TOKENS].chunk(0).flatten())
            yield bytes(reader.fetch(spans, number)), size, tokens


def batches_by_rank(dataset: StreamingDataset, ranks: int) -> list[int]:
    """Deal every rank's rows, and count its batches. Raises unless each row is dealt once."""
    blend, batches = dataset._pipeline.blend, []
    dealt = np.zeros(blend.rows, np.int64)
    for rank in range(ranks):
        share = dataset._cluster.share(blend, Position(), rank, ranks)
        batches.append(0)
        for steps in share.steps(2**16):
            turns, filler = share.deal.turns(rank, steps)
            np.add.at(dealt, share.lanes.positions(turns)[~filler], 1)
            batches[-1] += int(np.count_nonzero(share.deal.sizes(steps)))
    if (dealt != 1).any():
        raise ValueError(f"{np.count_nonzero(dealt != 1):,} rows were not dealt exactly once.")
    return batches


def store_plan(dataset: StreamingDataset) -> None:
    """What `plan --store` stores. The command would also read a few windows, for its estimates."""
    dataset._pipeline.store_plans()


def write_without_shards(
    out: Path, lengths: np.ndarray, samples: int, shard_size: int, variety: int | None = None
) -> None:
    """Write a dataset's manifest and index files as the writer would, but none of its shards.

    The samples' lengths are drawn from `lengths`. After `variety` files of them, the files repeat.
    """
    template, random = _template(out), np.random.RandomState(0)
    made: dict[tuple[int, int], _Part] = {}
    parts = []
    for number, start in enumerate(range(0, samples, _SAMPLES_A_FILE)):
        size = min(_SAMPLES_A_FILE, samples - start)
        if (key := (number % (variety or samples), size)) not in made:
            drawn = random.choice(lengths, size)
            made[key] = _part(out, drawn, template.shards[0], shard_size, random)
        parts.append(made[key])
    runs = concat_tables([(len(part.runs["samples"]), part.runs) for part in parts])
    count = len(runs["samples"])
    runs["checksum"] = random.randint(0, 2**64, count, np.uint64)
    entries = [
        msgspec.structs.replace(shard, name=random.bytes(16).hex(), content=random.bytes(16).hex())
        for part in parts
        for shard in part.shards
    ]
    longest = max(part.longest for part in parts)
    manifest = msgspec.structs.replace(
        template,
        fingerprint=manifests.fingerprint(template.schema, entries),
        lists={TOKENS: manifests.ListColumn(int(runs[_COUNTED].sum()), longest, False)},
        runs=[
            _put(out, {name: column[start : start + _RUNS_A_FILE] for name, column in runs.items()})
            for start in range(0, count, _RUNS_A_FILE)
        ],
        blocks=list(_put_block_tables(out, parts)),
        lengths=[part.lengths for part in parts],
        shards=entries,
    )
    (out / manifests.manifest_file(1)).write_bytes(manifests.encode_manifest(manifest))


def write_repeated(out: Path, source: Path, copies: int) -> None:
    """Write a dataset that lists the shards of another many times, and so can really be read."""
    shutil.copytree(source, out, copy_function=os.link, ignore=shutil.ignore_patterns("*.json"))
    reader = open_reader(source)
    manifest, runs = reader.manifest, {k: np.tile(v, copies) for k, v in reader.run_table.items()}
    repeated = msgspec.structs.replace(
        manifest,
        fingerprint=manifests.fingerprint(manifest.schema, manifest.shards * copies),
        lists={
            name: msgspec.structs.replace(each, tokens=each.tokens * copies)
            for name, each in manifest.lists.items()
        },
        runs=[
            _put(out, {name: column[start : start + _RUNS_A_FILE] for name, column in runs.items()})
            for start in range(0, len(runs["samples"]), _RUNS_A_FILE)
        ],
        blocks=manifest.blocks * copies,
        lengths=manifest.lengths * copies,
        shards=manifest.shards * copies,
    )
    (out / manifests.manifest_file(1)).write_bytes(manifests.encode_manifest(repeated))


def shards_in(folder: Path) -> int:
    return len(open_reader(folder).manifest.shards)


def _template(out: Path) -> manifests.Manifest:
    """The manifest of one real sample, whose files are removed again."""
    with Writer(out) as writer:
        writer.write({TOKENS: [50_000]})
    manifest = open_reader(out).manifest
    for name in manifest.files():
        (out / name).unlink()
    return manifest


def _part(
    out: Path,
    lengths: np.ndarray,
    template: manifests.Shard,
    shard_size: int,
    random: np.random.RandomState,
) -> _Part:
    blocks = _blocks(lengths, template.schema, random)
    run_starts = _starts(blocks["raw_size"], shards.RUN_SIZE)
    summed = ("size", "raw_size", "samples", _COUNTED)
    runs = {name: np.add.reduceat(blocks[name], run_starts, dtype=np.int64) for name in summed}
    runs["blocks"] = np.diff(run_starts, append=len(blocks))
    edges, entries = [*run_starts, len(blocks)], []
    for first in range(0, len(run_starts), shard_size // shards.RUN_SIZE):
        counts = runs["blocks"][first : first + shard_size // shards.RUN_SIZE]
        own = blocks[edges[first] : edges[first + len(counts)]]
        own["offset"] = own["size"].cumsum() - own["size"]
        own["run"] = np.arange(len(counts)).repeat(counts)
        entry = msgspec.structs.replace(
            template,
            size=int(own["size"].sum()),
            samples=int(own["samples"].sum()),
            runs=len(counts),
            index_size=own.nbytes,
            index_checksum=checksum(own.tobytes()),
        )
        entries.append(entry)
    checksums = [checksum(blocks[a:b].tobytes()) for a, b in pairwise(edges)]
    runs["blocks_checksum"] = np.array(checksums, np.uint64)
    file = manifests.Lengths(len(lengths), {TOKENS: _put(out, {"length": lengths})})
    return _Part(file, int(lengths.max()), entries, runs, blocks.tobytes())


def _blocks(lengths: np.ndarray, schema: bytes, random: np.random.RandomState) -> np.ndarray:
    """The records of these samples' blocks, but for their places in shards."""
    sizes = lengths.astype(np.int64) * _BYTES_A_TOKEN + _BYTES_A_SAMPLE
    starts = _starts(sizes, shards.BLOCK_SIZE)
    blocks = np.zeros(len(starts), record_type(schema))
    blocks["raw_size"] = np.add.reduceat(sizes, starts)
    blocks["size"] = blocks["raw_size"] * random.normal(_COMPRESSED, 0.04, len(starts))
    blocks["samples"] = np.diff(starts, append=len(lengths))
    blocks[_COUNTED] = np.add.reduceat(lengths, starts, dtype=np.int64)
    blocks["checksum"] = random.randint(0, 2**64, len(starts), np.uint64)
    return blocks


def _starts(sizes: np.ndarray, target: int) -> np.ndarray:
    """The first of each group, where things of these sizes are cut into groups of `target`."""
    before = sizes.cumsum(dtype=np.int64) - sizes
    return np.flatnonzero(np.diff(before // target, prepend=-1))


def _put_block_tables(out: Path, parts: list[_Part]) -> Iterator[manifests.Sized]:
    step = -(-_BLOCK_BYTES_A_FILE // len(parts[0].blocks))
    for start in range(0, len(parts), step):
        data = b"".join(part.blocks for part in parts[start : start + step])
        (out / manifests.blocks_file(digest(data))).write_bytes(data)
        yield manifests.Sized(digest(data), len(data))


def _put(out: Path, table: IndexTable) -> str:
    data = encode_table(table)
    (out / manifests.index_file(digest(data))).write_bytes(data)
    return digest(data)
