"""A dataset's manifest and index files, as the writer would make them, without its shards."""

from pathlib import Path

import msgspec
import numpy as np

from benchmarks.columns import TOKENS
from shardfmt import Writer
from shardfmt.format import manifest as manifests
from shardfmt.format import shard as shards
from shardfmt.format.checksums import digest
from shardfmt.format.tables import Table, concat_tables, encode_table
from shardfmt.read.opening import open_reader

# As in `shardfmt.write.index`.
_SAMPLES_A_FILE, _RUNS_A_FILE = 2**21, 2**20
_BYTES_A_TOKEN, _BYTES_A_SAMPLE, _COMPRESSED = 2, 20, 0.5


def write(
    out: Path, lengths: np.ndarray, samples: int, shard_size: int, variety: int | None = None
) -> None:
    """Lengths are drawn from `lengths`. After `variety` files of them, the files repeat."""
    template, random = _template(out), np.random.RandomState(0)
    made: dict[tuple[int, int], tuple[manifests.Lengths, Table]] = {}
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


def _runs(lengths: np.ndarray) -> Table:
    sizes = lengths.astype(np.int64) * _BYTES_A_TOKEN + _BYTES_A_SAMPLE
    firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // shards.RUN_SIZE, prepend=-1))
    return {
        "raw_size": np.add.reduceat(sizes, firsts),
        "samples": np.diff(firsts, append=len(lengths)),
        shards.TOKENS + TOKENS: np.add.reduceat(lengths.astype(np.int64), firsts),
    }


def _shards(
    template: manifests.Shard, runs: Table, runs_a_shard: int, random: np.random.RandomState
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


def _put(out: Path, table: Table) -> str:
    data = encode_table(table)
    (out / manifests.index_file(digest(data))).write_bytes(data)
    return digest(data)
