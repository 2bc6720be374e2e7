"""Reading only a part: random vectors, the labels of images, and a selection of samples.

Vectors: ten calls of `take`, each for 1,000 other positions among 400,000 vectors of 384 float16
numbers, on a newly opened dataset. Labels: one column of 5,000 samples that also have 100 KB of
random bytes, in each way of reading. Selection: a shuffled, best-fit epoch of a random 90% of the
short samples, beside one of all of them; making the view is timed too.

Files are in the page cache. Bytes are those that the process asked the system for, by Linux's
count in /proc. Time is the CPU's, of all threads.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.contenders import OURS, Contender
from benchmarks.harness import note
from benchmarks.harness.bench import Bench, files_in, in_turn, once
from benchmarks.harness.report import Ratio, Result
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN, Task

OURS_TAKE = replace(OURS, module="ours_take")
LANCE = Contender("lance_take", "Lance", "pylance")
CONTENDERS = (OURS_TAKE, LANCE)

_VECTORS, _WIDTH, _TAKEN, _CALLS = 400_000, 384, 1000, 10
_IMAGES, _IMAGE_SIZE, _CLASSES = 5000, 100_000, 1000
_SELECTED, _LEAST_SECONDS = 0.9, 0.5
_MOST_MB, _LEAST_TAKE_SPEED, _MOST_SHARE, _LEAST_VIEW_SPEED = 40, 0.5, 0.02, 0.8
_WAYS = ("Streaming", "A map view", "column", "to_arrow", "take")


def prepare(bench: Bench) -> None:
    def write(each: Contender, tables: Callable[[int], Any], count: int, out: Path) -> None:
        bench.sessions.call(each, _write, tables, count, out)

    vectors, images = _sizes(bench)
    for each in CONTENDERS:
        once(_vector_folder(bench, each), partial(write, each, _vector_tables, vectors))
    once(bench.home / "labelled", partial(write, OURS_TAKE, _image_tables, images))
    bench.write(bench.tokens("short"), [OURS])


def measure(bench: Bench) -> Result:
    result = Result("Reading only a part")
    note(result.title)
    _measure_take(bench, result)
    _measure_labels(bench, result)
    _measure_selection(bench, result)
    return result


def _measure_take(bench: Bench, result: Result) -> None:
    count, _ = _sizes(bench)

    def take(each: Contender, repeat: int) -> dict[str, float]:
        return bench.sessions.call(each, _take, str(_vector_folder(bench, each)), count, repeat)

    found, work = in_turn(CONTENDERS, bench.repeats, take), "`take` of 1,000 random vectors"
    speeds = found[OURS_TAKE]["speed"], found[LANCE]["speed"]
    result.draw(Ratio.of(work, LANCE, *speeds, _LEAST_TAKE_SPEED))
    most = max(found[OURS_TAKE]["bytes"]) / 1e6
    result.judge("Its bytes read", f"{most:.1f} MB", f"at most {_MOST_MB} MB", most <= _MOST_MB)
    columns = {"speed": ("Thousands a CPU second", 1e3), "bytes": ("MB read by a call", 1e6)}
    result.tabulate(f"{work} of 768 bytes, among {count:,}.", found, columns)


def _measure_labels(bench: Bench, result: Result) -> None:
    folder = bench.home / "labelled"
    stored = sum(path.stat().st_size for path in files_in(folder))
    read = bench.sessions.call(OURS, _label_bytes, str(folder))
    share = max(read.values()) / stored
    shown, target = f"{share:.2%} of the dataset", f"at most {_MOST_SHARE:.0%}"
    result.judge("Bytes read for the labels of images", shown, target, share <= _MOST_SHARE)
    rows = {way: {"share": [size / stored]} for way, size in read.items()}
    caption = f"The labels of {stored / 1e6:,.0f} MB of images."
    result.tabulate(caption, rows, {"share": ("Per cent read", 0.01)})


def _measure_selection(bench: Bench, result: Result) -> None:
    task, shares = bench.task(bench.tokens("short"), OURS), {"All": 1, "A random 90%": _SELECTED}
    with bench.sessions.open(OURS) as session:

        def stream(label: str, repeat: int) -> dict[str, float]:
            return session.call(_stream, task, shares[label], _LEAST_SECONDS * bench.options.scale)

        stream("All", 0)  # To warm it up.
        found = in_turn(shares, bench.repeats, stream)
    whole, view = (figures["speed"] for figures in found.values())
    work = "Streaming a selection of 90%"
    result.at_least(Ratio.of(work, "the whole dataset", view, whole, _LEAST_VIEW_SPEED))
    result.tabulate(f"{work}.", found, {"speed": ("Millions of tokens a CPU second", 1e6)})


def _sizes(bench: Bench) -> tuple[int, int]:
    return bench.scaled(_VECTORS, _TAKEN), bench.scaled(_IMAGES, 64)


def _vector_folder(bench: Bench, each: Contender) -> Path:
    return bench.home / "embeddings" / each.module


def _vectors(count: int) -> np.ndarray:
    """Each starts with its position. `RandomState` gives the same numbers in the peers' venv."""
    vectors = np.random.RandomState(0).standard_normal((count, _WIDTH)).astype(np.float16)
    vectors[:, 0], vectors[:, 1] = np.divmod(np.arange(count), 1024)
    return vectors


def _vector_tables(count: int) -> Iterator[pa.Table]:
    yield pa.table({"vector": pa.FixedSizeListArray.from_arrays(_vectors(count).ravel(), _WIDTH)})


def _image_tables(count: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(0)
    for numbers in np.array_split(np.arange(count), 16):
        images = [random.bytes(_IMAGE_SIZE) for _ in numbers]
        yield pa.table({"image": images, "label": numbers % _CLASSES})


def _write(library: ModuleType, tables: Callable[[int], Any], count: int, out: Path) -> None:
    library.write(tables(count), str(out), True)


def _take(library: ModuleType, location: str, count: int, seed: int) -> dict[str, float]:
    random, seconds, read = np.random.RandomState(seed), 0.0, []
    library.taker(location)([0])  # For what it imports on first use.
    take = library.taker(location)
    for _ in range(_CALLS):
        indices = random.choice(count, _TAKEN, replace=False).tolist()
        before, began = _bytes_read(), time.process_time()
        taken = take(indices)
        seconds += time.process_time() - began
        read.append(_bytes_read() - before)
        high, low = library.as_matrix(taken, "vector")[:, :2].astype(int).T
        if (1024 * high + low).tolist() != indices:
            raise ValueError("These are not the vectors that were asked for.")
    return {"speed": _CALLS * _TAKEN / seconds, "bytes": max(read)}


def _label_bytes(library: ModuleType, location: str) -> dict[str, int]:
    import shardfmt  # The peers' venv imports this module too.

    def labels(way: str) -> Any:
        data, only = shardfmt.open(location, cache=False), {"columns": ["label"]}
        if way == "column":
            return data.column("label")
        if way == "to_arrow":
            return data.to_arrow(**only)["label"].to_pylist()
        if way == "take":
            return [sample["label"] for sample in data.take(range(len(data)), **only)]
        stream = shardfmt.StreamingDataset(data, batch_size=1, **only)
        if way == "Streaming":
            return [sample["label"] for sample in stream]
        view = stream.as_map()
        return [view[row]["label"] for row in range(len(view))]

    expected, read = sorted(np.arange(len(shardfmt.open(location))) % _CLASSES), {}
    for way in _WAYS:
        labels(way)  # For what it imports on first use.
        before, found = _bytes_read(), labels(way)
        read[way] = _bytes_read() - before
        if sorted(found) != expected:
            raise ValueError(f"{way} does not give each label once.")
    return read


def _stream(library: ModuleType, task: Task, share: float, least: float) -> dict[str, float]:
    import shardfmt

    data = shardfmt.open(task.location, cache=False)
    lengths = np.array(data.to_arrow(columns=[task.column])[0].combine_chunks().value_lengths())
    mask = np.random.default_rng(0).random(len(data)) < share

    def epoch(seed: int) -> Any:
        layout = shardfmt.Pack(SEQ_LEN, pad_id=task.pad_id)
        source = data.select(mask) if share < 1 else data
        stream = shardfmt.StreamingDataset(source, layout=layout, batch_size=BATCH_SIZE, seed=seed)
        return shardfmt.StreamingDataLoader(stream)

    tokens = int(lengths[mask].sum())
    if sum(int((batch["input_ids"] != task.pad_id).sum()) for batch in epoch(0)) != tokens:
        raise ValueError("The epoch does not have the tokens of the selected samples.")
    epochs, began = 0, time.process_time()
    while (seconds := time.process_time() - began) < least or not epochs:
        for _ in epoch(epochs := epochs + 1):
            pass
    return {"speed": epochs * tokens / seconds}


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])
