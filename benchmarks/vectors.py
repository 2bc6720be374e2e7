"""Writing embeddings from several parts, beside `np.save` and beside pickling and merging.

The vectors are 768 float16 numbers from a normal distribution. Each step runs in a fresh process,
one at a time, and syncs what it writes to disk. Only writing is timed, not making the vectors.

shardfmt gets batches with their ids, as they would come from an encoder. `np.save` gets each part
as one array in memory, and no ids. The commit is timed alone, as the close of a last, empty part,
at the full size and at a tenth of it. Memory is the peak resident size above that after imports.
"""

import argparse
import multiprocessing
import os
import pickle
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from benchmarks import report
from shardfmt import Writer
from shardfmt import open as open_dataset

WIDTH, PARTS, BATCH = 768, 4, 8192


def batches(rows: int, part: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The vectors repeat at a distance that no compressor here can see. The ids never do."""
    random = np.random.default_rng(part)
    vectors = random.standard_normal((BATCH, WIDTH), np.float32).astype(np.float16)
    for start in range(0, rows, BATCH):
        count = min(BATCH, rows - start)
        yield np.array(random.bytes(16 * count).hex(" ", 16).split()), vectors[:count]


def write_part(folder: Path, rows: int, part: int) -> float:
    ready, start = list(batches(rows, part)), time.perf_counter()
    with Writer(folder / "ours", version=rows, part=part, parts=PARTS + 1, attempt="a") as writer:
        for ids, vectors in ready:
            writer.write_batch({"__id__": ids, "vector": vectors})
    return time.perf_counter() - start


def commit(folder: Path, rows: int) -> float:
    writer = Writer(folder / "ours", version=rows, part=PARTS, parts=PARTS + 1, attempt="a")
    start = time.perf_counter()
    writer.close()
    seconds = time.perf_counter() - start
    data = open_dataset(folder / "ours", version=rows)
    if len(data) != rows * PARTS or not np.array_equal(
        data[0]["vector"], next(batches(rows, 0))[1][0]
    ):
        raise SystemExit("The version does not hold what was written.")
    return seconds


def save_part(folder: Path, rows: int, part: int) -> float:
    whole = np.concatenate([vectors for _, vectors in batches(rows, part)])
    return _synced(folder / f"{part}.npy", lambda file: np.save(file, whole))


def pickle_part(folder: Path, rows: int, part: int) -> float:
    whole = [np.concatenate(column) for column in zip(*batches(rows, part), strict=True)]
    return _synced(folder / f"{part}.pickle", lambda file: pickle.dump(whole, file, 5))


def merge_pickles(folder: Path) -> float:
    def merge(out: BinaryIO) -> None:
        parts = []
        for part in range(PARTS):  # These are the files that this benchmark has just written.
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


def _with_memory(step: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = step(*arguments)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def _alone(step: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_memory, (step, *arguments))


def measure(work: Path, rows: int) -> dict[str, tuple[float, float]]:
    """Each step's seconds, summed over its processes, and the most MB that one of them took."""
    steps: dict[str, list[tuple[float, float]]] = {}
    with TemporaryDirectory(dir=work) as name:
        folder = Path(name)
        writers = {"shardfmt": write_part, "np.save": save_part, "pickle": pickle_part}
        for part in range(PARTS):  # In turn, so that the disk's moods hit all alike.
            for label, step in writers.items():
                steps.setdefault(f"Write the parts: {label}", []).append(
                    _alone(step, folder, rows, part)
                )
            _alone(write_part, folder, rows // 10, part)
        steps["Join them: pickle"] = [_alone(merge_pickles, folder)]
        os.sync()
        steps["Join them: shardfmt"] = [_alone(commit, folder, rows)]
        steps["Join a tenth: shardfmt"] = [_alone(commit, folder, rows // 10)]
    return {
        label: (sum(s for s, _ in each), max(m for _, m in each)) for label, each in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vectors", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="needs five times the size free")
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = int(options.gigabytes * 1e9 / (2 * WIDTH * PARTS))
    runs = [measure(options.work, rows) for _ in range(options.repeats)]

    print(f"{options.gigabytes:g} GB in {PARTS} parts, on {report.machine()}\n")
    print("| Step | Median seconds | Range | Peak MB |\n| --- | --- | --- | --- |")
    for label in runs[0]:
        seconds, memory = zip(*(run[label] for run in runs), strict=True)
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
        print(f"| {label} | {median(seconds):.3f} | {spread} | {max(memory):,.0f} |")
    ratio = median(
        r["Write the parts: np.save"][0] / r["Write the parts: shardfmt"][0] for r in runs
    )
    print(f"\nshardfmt writes at {ratio:.2f} times the speed of np.save. The target is 0.5.")


if __name__ == "__main__":
    main()
