"""Writing embeddings from several parts, beside `np.save` and beside pickling and merging.

The vectors are 768 float16 numbers from a normal distribution. Each step runs in a fresh process,
one at a time, and syncs what it writes to disk. Only writing is timed, not making the vectors.

shardfmt gets batches with their ids, as they would come from an encoder. `np.save` gets each part
as one array in memory, and no ids. The commit is timed alone, as the close of a last, empty part,
at the full size and at a tenth of it. Memory is the peak resident size above that after imports.
The work folder needs five times --gigabytes free.
"""

import os
import pickle
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from benchmarks.contenders import OURS_CONVERT
from benchmarks.harness import note
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figures, Ratio, Result
from shardfmt import Writer
from shardfmt import open as open_dataset

CONTENDERS = (OURS_CONVERT,)
REPEATS = 3
_WIDTH, _PARTS, _BATCH = 768, 4, 8192
_LEAST_SPEED, _MOST_MB = 0.5, 500
_OURS, _NUMPY = "Write the parts: shardfmt", "Write the parts: np.save"


def prepare(bench: Bench) -> None:
    """Nothing is kept between runs."""


def measure(bench: Bench) -> Result:
    result, size = Result("Writing vectors"), bench.scaled(bench.options.gigabytes * 1e9)
    found: dict[str, Figures] = defaultdict(lambda: {"seconds": [], "megabytes": []})
    for repeat in range(bench.repeats):
        note(f"{result.title}: repeat {repeat + 1} of {bench.repeats}")
        for label, costs in _costs(bench, max(10, size // (2 * _WIDTH * _PARTS))).items():
            found[label]["seconds"].append(sum(seconds for seconds, _ in costs))
            found[label]["megabytes"].append(max(megabytes for _, megabytes in costs))
    seconds, peak = (found[_NUMPY]["seconds"], found[_OURS]["seconds"]), found[_OURS]["megabytes"]
    result.at_least(Ratio.of("Speed of writing vectors", "np.save", *seconds, _LEAST_SPEED))
    result.judge("Its memory", f"{max(peak):,.0f} MB", f"{_MOST_MB} MB", max(peak) <= _MOST_MB)
    columns = {"seconds": ("Seconds", 1), "megabytes": ("Peak MB of a process", 1)}
    result.tabulate(f"{size / 1e9:g} GB in {_PARTS} parts.", found, columns)
    return result


def _costs(bench: Bench, rows: int) -> dict[str, list[tuple[float, float]]]:
    """The seconds and the peak MB of each step's processes."""
    alone = partial(bench.sessions.call, OURS_CONVERT, with_memory)
    writers = {_OURS: _write_part, _NUMPY: _save_part, "Write the parts: pickle": _pickle_part}
    costs: dict[str, list[tuple[float, float]]] = {label: [] for label in writers}
    with TemporaryDirectory(dir=bench.home) as name:
        folder = Path(name)
        for part in range(_PARTS):  # In turn, so that the disk's moods hit all alike.
            for label, write in writers.items():
                costs[label].append(alone(write, folder, rows, part))
            alone(_write_part, folder, rows // 10, part)
        costs["Join them: pickle"] = [alone(_merge_pickles, folder)]
        os.sync()
        costs["Join them: shardfmt"] = [alone(_commit, folder, rows)]
        costs["Join a tenth: shardfmt"] = [alone(_commit, folder, rows // 10)]
    return costs


def with_memory(
    library: ModuleType, step: Callable[..., float], *arguments: Any
) -> tuple[float, float]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = step(*arguments)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def _batches(rows: int, part: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The vectors repeat at a distance that no compressor here can see. The ids never do."""
    random = np.random.default_rng(part)
    vectors = random.standard_normal((_BATCH, _WIDTH), np.float32).astype(np.float16)
    for start in range(0, rows, _BATCH):
        count = min(_BATCH, rows - start)
        yield np.array(random.bytes(16 * count).hex(" ", 16).split()), vectors[:count]


def _write_part(folder: Path, rows: int, part: int) -> float:
    ready, start = list(_batches(rows, part)), time.perf_counter()
    with Writer(folder / "ours", version=rows, part=part, parts=_PARTS + 1, attempt="a") as writer:
        for ids, vectors in ready:
            writer.write_batch({"__id__": ids, "vector": vectors})
    return time.perf_counter() - start


def _commit(folder: Path, rows: int) -> float:
    writer = Writer(folder / "ours", version=rows, part=_PARTS, parts=_PARTS + 1, attempt="a")
    start = time.perf_counter()
    writer.close()
    seconds = time.perf_counter() - start
    data = open_dataset(folder / "ours", version=rows)
    if len(data) != rows * _PARTS or not np.array_equal(
        data[0]["vector"], next(_batches(rows, 0))[1][0]
    ):
        raise ValueError("The version does not hold what was written.")
    return seconds


def _save_part(folder: Path, rows: int, part: int) -> float:
    whole = np.concatenate([vectors for _, vectors in _batches(rows, part)])
    return _synced(folder / f"{part}.npy", lambda file: np.save(file, whole))


def _pickle_part(folder: Path, rows: int, part: int) -> float:
    whole = [np.concatenate(column) for column in zip(*_batches(rows, part), strict=True)]
    return _synced(folder / f"{part}.pickle", lambda file: pickle.dump(whole, file, 5))


def _merge_pickles(folder: Path) -> float:
    def merge(out: BinaryIO) -> None:
        parts = []
        for part in range(_PARTS):  # These are the files that this benchmark has just written.
            with (folder / f"{part}.pickle").open("rb") as file:
                parts.append(pickle.load(file))
        pickle.dump([np.concatenate(column) for column in zip(*parts, strict=True)], out, 5)

    return _synced(folder / "merged.pickle", merge)


def _synced(path: Path, write: Callable[[BinaryIO], None]) -> float:
    start = time.perf_counter()
    with path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start
