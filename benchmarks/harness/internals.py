"""All that the benchmarks need of shardfmt's private modules. No other file imports one.

Three measures cannot be taken through the public API: the floor decodes bare blocks, planning is
timed on datasets far too large to write, and a thousand ranks' rows are dealt without reading any.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.harness.columns import TOKENS
from shardfmt import StreamingDataset, Writer
from shardfmt.format import manifest as manifests
from shardfmt.format import shard as shards
from shardfmt.format.checksums import digest
from shardfmt.format.tables import IndexTable, concat_tables, encode_table
from shardfmt.options import byte_size
from shardfmt.plan.state import Position
from shardfmt.read.opening import open_reader

__all__ = ["batches_by_rank", "blocks", "byte_size", "shards_in", "write_without_shards"]

# As in `shardfmt.write.index`.
_SAMPLES_A_FILE, _RUNS_A_FILE = 2**21, 2**20
_BYTES_A_TOKEN, _BYTES_A_SAMPLE, _COMPRESSED = 2, 20, 0.5


def blocks(location: str) -> Iterator[tuple[bytes, int, int]]:
    """Each block's zstd frame, its size once decompressed, and its number of tokens."""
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


def write_without_shards(
    out: Path, lengths: np.ndarray, samples: int, shard_size: int, variety: int | None = None
) -> None:
    """Write a dataset's manifest and index files as the writer would, but none of its shards.

    The samples' lengths are drawn from `lengths`. After `variety` files of them, the files repeat.
    """
    template, random = _template(out), np.random.RandomState(0)
    made: dict[tuple[int, int], tuple[manifests.Lengths, IndexTable]] = {}
    parts, longest = [], 0
    for number, start in enumerate(range(0, samples, _SAMPLES_A_FILE)):
        size = min(_SAMPLES_A_FILE, samples - start)
        if (key := (number % (variety or samples), size)) not in made:
            drawn = random.choice(lengths, size)
            files = {TOKENS: _put(out, {"length": drawn})}
            made[key] = manifests.Lengths(size, files), _runs(drawn)
            longest = max(longest, int(drawn.max()))
        parts.append(made[key])
    runs = concat_tables([(len(table["samples"]), table) for _, table in parts])
    count = len(runs["samples"])
    runs["size"] = (runs["raw_size"] * random.normal(_COMPRESSED, 0.01, count)).astype(np.int64)
    runs["checksum"] = random.randint(0, 2**64, count, np.uint64)
    entries = _shards(template.shards[0], runs, shard_size // shards.RUN_SIZE, random)
    manifest = msgspec.structs.replace(
        template,
        fingerprint=manifests.fingerprint(template.schema, entries),
        lists={
            TOKENS: manifests.ListColumn(int(runs[shards.TOKENS + TOKENS].sum()), longest, False)
        },
        runs=[
            _put(out, {name: column[start : start + _RUNS_A_FILE] for name, column in runs.items()})
            for start in range(0, count, _RUNS_A_FILE)
        ],
        lengths=[part for part, _ in parts],
        shards=entries,
    )
    (out / manifests.manifest_file(1)).write_bytes(manifests.encode_manifest(manifest))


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


def _runs(lengths: np.ndarray) -> IndexTable:
    sizes = lengths.astype(np.int64) * _BYTES_A_TOKEN + _BYTES_A_SAMPLE
    firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // shards.RUN_SIZE, prepend=-1))
    return {
        "raw_size": np.add.reduceat(sizes, firsts),
        "samples": np.diff(firsts, append=len(lengths)),
        shards.TOKENS + TOKENS: np.add.reduceat(lengths.astype(np.int64), firsts),
    }


def _shards(
    template: manifests.Shard, runs: IndexTable, runs_a_shard: int, random: np.random.RandomState
) -> list[manifests.Shard]:
    firsts = np.arange(0, len(runs["size"]), runs_a_shard)
    sizes, samples = (np.add.reduceat(runs[name], firsts).tolist() for name in ("size", "samples"))
    counts = np.diff(firsts, append=len(runs["size"])).tolist()
    return [
        msgspec.structs.replace(
            template,
            name=random.bytes(16).hex(),
            content=random.bytes(16).hex(),
            size=size,
            samples=held,
            runs=count,
        )
        for size, held, count in zip(sizes, samples, counts, strict=True)
    ]


def _put(out: Path, table: IndexTable) -> str:
    data = encode_table(table)
    (out / manifests.index_file(digest(data))).write_bytes(data)
    return digest(data)
