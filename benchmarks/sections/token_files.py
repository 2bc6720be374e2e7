"""Converting a corpus that is tokenised already, beside a plain copy of its file.

The file has the corpus's tokens several times over, each copy in another order. It is read once as
Megatron's pair of files, and once as bare numbers that are cut at the end token. The copy is
flushed to the disk, as shards are, so it stands for the disk's speed. Speeds are megabytes of input
a second of wall time, with the workers' start. The input is in the page cache.
"""

import os
import shutil
import struct
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.contenders import OURS_CONVERT
from benchmarks.harness import BenchmarkError, note
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.columns import token_arrays
from benchmarks.harness.data import Data
from benchmarks.harness.report import Ratio, Result
from benchmarks.sections.convert import Conversion, convert

CONTENDERS = (OURS_CONVERT,)
REPEATS = 3
_COPIES, _TWO_CORES = 8, 1.7
_MEGATRON_CODES = {"uint16": 8, "int32": 4}
_COPY = "A flushed copy"


def prepare(bench: Bench) -> None:
    bench.corpus("all")


def measure(bench: Bench) -> Result:
    result, data = Result("Token files"), bench.tokens("all", _COPIES)
    kind = "uint16" if data.corpus.dtype == "uint16" else "int32"
    with TemporaryDirectory(dir=bench.home) as scratch:
        indexed, bare = Path(scratch, "indexed.bin"), Path(scratch, "bare.bin")
        end_token = _write_megatron(data, kind, indexed)
        os.link(indexed, bare)
        cut = {"token_type": kind, "eos_token": end_token}
        ways = {
            "Megatron, 1 worker": (indexed, {}),
            "Megatron, 2 workers": (indexed, {"workers": 2}),
            "Megatron, uncompressed, 1 worker": (indexed, {"compression": "none"}),
            "Megatron, uncompressed, 2 workers": (indexed, {"compression": "none", "workers": 2}),
            "Bare, uncompressed, 1 worker": (bare, cut | {"compression": "none"}),
        }
        size = indexed.stat().st_size

        def run(way: str, repeat: int) -> dict[str, float]:
            note(f"Token files: {way}")
            with TemporaryDirectory(dir=bench.home) as out:
                if way == _COPY:
                    return {"speed": size / _seconds_to_copy(indexed, Path(out, "copy"))}
                entry = Conversion(OURS_CONVERT, *ways[way])
                figures, _ = bench.sessions.call(OURS_CONVERT, convert, entry, Path(out))
            if figures["count"] != data.samples:
                raise BenchmarkError(f"{way}: {figures['count']} samples of {data.samples}.")
            return {"speed": size / figures["wall"]}

        found = in_turn([*ways, _COPY], bench.repeats, run)
    one, two, _, fastest, _, copy = (figures["speed"] for figures in found.values())
    result.at_least(Ratio.of("Megatron's files, 2 workers", "1 worker", two, one, _TWO_CORES))
    result.at_least(Ratio.of("The same, uncompressed", _COPY.lower(), fastest, copy, 1))
    result.tabulate(f"{size / 1e6:,.0f} MB of {kind}.", found, {"speed": ("MB a second", 1e6)})
    return result


def _write_megatron(data: Data, kind: str, path: Path) -> int:
    """Returns the token that ends each document."""
    lengths = []
    with path.open("wb") as file:
        for table in data.tables():
            documents = token_arrays(table)
            file.write(np.concatenate(documents).astype(kind).tobytes())
            lengths += map(len, documents)
    sizes, count = np.array(lengths, "<i4"), len(lengths)
    offsets = (sizes.cumsum(dtype="<i8") - sizes) * np.dtype(kind).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, _MEGATRON_CODES[kind], count, count + 1)
    tables = (each.tobytes() for each in (sizes, offsets, np.arange(count + 1, dtype="<i8")))
    path.with_suffix(".idx").write_bytes(b"".join([header, *tables]))
    return int(documents[-1][-1])


def _seconds_to_copy(source: Path, target: Path) -> float:
    started = time.perf_counter()
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - started
