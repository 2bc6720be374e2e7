"""Speed and memory of conversion, beside MDSWriter and Hugging Face datasets.

JSONL to shards: megabytes of input per CPU second, in one process, with zstd at level 3 on both
sides, for which shardfmt uses smaller tables. It also works out ids, checksums and indexes;
MDSWriter is asked for no hashes.

Two cores: the wall time of one worker over that of two, with their start, on one large file.

Chats: tokens per CPU second from JSONL to files on disk, in one process, with a ChatML template
that has no generation tags. shardfmt loads its tokeniser in the timed part, starts with empty
caches and also finds the mask. `datasets.map` is batched, keeps its tokeniser loaded and makes ids
alone. Every run's ids must be equal.

Memory: the peak of the summed resident memory of a conversion's processes, with two workers.

Large values: 3,000 short rows whose `map` loads 500 KB of random bytes each, with two workers. The
memory is the peak resident size of the largest process, with its imports. Cores are the CPU time of
all processes over the wall time.

Each speed must keep 95% of a --baseline's. Every conversion has a new process, so no cache is warm.

Imports are not timed, and the input is in the page cache. The targets are for a scale of 1 or more:
on less, setting up outweighs the work.
"""

import gc
import hashlib
import importlib.util
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import BASELINE_CONVERT, HF_CONVERT, MDS_CONVERT, OURS_CONVERT, Contender
from benchmarks.harness import BenchmarkError, inputs, note
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.report import Figures, Ratio, Result, spread
from benchmarks.harness.sessions import sampled

CONTENDERS = (OURS_CONVERT, MDS_CONVERT, HF_CONVERT)
REPEATS = 3
_FILE_SIZE, _SMALL_SIZE, _CHATS, _MANIFEST_ROWS, _VALUE_SIZE = 40e6, 64e6, 300, 3000, 500_000
_OVER_MDS, _TWO_CORES, _WITH_FASTOKENS, _WITHOUT_FASTOKENS = 1.5, 1.7, 8, 1.3
_OVER_BASELINE, _MOST_GROWTH, _MOST_WORKER_MB, _LEAST_CORES = 0.95, 1.2, 500, 1.5


@dataclass(frozen=True)
class Conversion:
    """What a contender is to convert, and the options for its `records` or `chats` function."""

    contender: Contender
    source: Path | inputs.Chats
    options: Mapping[str, Any]


def prepare(bench: Bench) -> None:
    """Nothing is kept between runs."""


def measure(bench: Bench) -> Result:
    result = Result("Converting")
    for step in (_per_core, _large_file, _chats, _large_values):
        with TemporaryDirectory(dir=bench.home) as scratch:
            step(bench, Path(scratch), result)
    return result


def _per_core(bench: Bench, scratch: Path, result: Result) -> None:
    for file in bench.options.files:
        source = inputs.repeated([file], bench.scaled(_FILE_SIZE), scratch / "records.jsonl")
        work, size = f"Converting {file.name}", source.stat().st_size
        entries = {each: Conversion(each, source, {}) for each in [*_ours(bench), MDS_CONVERT]}
        found = _compare(bench, work, entries, speed=lambda run, size=size: size / run["cpu"])
        speeds = {each: figures["speed"] for each, figures in found.items()}
        for other, target in {MDS_CONVERT: _OVER_MDS, BASELINE_CONVERT: _OVER_BASELINE}.items():
            if other in speeds:
                result.at_least(Ratio.of(work, other, speeds[OURS_CONVERT], speeds[other], target))
        caption = f"{work}: {size / 1e6:,.1f} MB."
        result.tabulate(caption, found, {"speed": ("MB of JSONL a CPU second", 1e6)})


def _large_file(bench: Bench, scratch: Path, result: Result) -> None:
    small = inputs.repeated(bench.options.files, bench.scaled(_SMALL_SIZE), scratch / "small.jsonl")
    large = inputs.repeated([small], 10 * small.stat().st_size, scratch / "large.jsonl")
    size = large.stat().st_size
    work = f"Converting one file of {size / 1e6:,.0f} MB"
    entries = {"1 worker": Conversion(OURS_CONVERT, large, {})}
    entries |= {
        f"{each}, 2 workers": Conversion(each, large, {"workers": 2}) for each in _ours(bench)
    }
    found = _compare(bench, work, entries, speed=lambda run: size / run["wall"])
    one, two, *earlier = (figures["speed"] for figures in found.values())
    result.at_least(Ratio.of(f"{work}, 2 workers", "1 worker", two, one, _TWO_CORES))
    for speeds in earlier:
        result.at_least(
            Ratio.of(f"{work}, 2 workers", BASELINE_CONVERT, two, speeds, _OVER_BASELINE)
        )
    result.tabulate(f"{work}.", found, {"speed": ("MB a second", 1e6)})

    sources = {"All of it": large, "A tenth": small}
    entries = {
        name: Conversion(OURS_CONVERT, file, {"workers": 2}) for name, file in sources.items()
    }
    found = in_turn(entries, bench.repeats, lambda name, _: _watched(bench, entries[name]))
    whole, tenth = (figures["all"] for figures in found.values())
    result.at_most(Ratio.of("Its peak memory", "a tenth of it", whole, tenth, _MOST_GROWTH))
    result.tabulate("Its memory with 2 workers.", found, {"all": ("Peak MB of all processes", 1e6)})


def _chats(bench: Bench, scratch: Path, result: Result) -> None:
    options, count = bench.options, bench.scaled(_CHATS)
    source = inputs.chats(options.files, count, options.tokenizer, scratch)
    ways = {"with fastokens": (True, _WITH_FASTOKENS), "without it": (False, _WITHOUT_FASTOKENS)}
    if not importlib.util.find_spec("fastokens"):
        result.judge("Chats with fastokens", "not installed", f"at least {_WITH_FASTOKENS}x", False)
        del ways["with fastokens"]
    entries = {
        f"{each} {way}": Conversion(each, source, {"fast": fast})
        for way, (fast, _) in ways.items()
        for each in _ours(bench)
    }
    entries[HF_CONVERT.label] = Conversion(HF_CONVERT, source, {})
    found = _compare(bench, "Chats", entries, speed=lambda run: run["count"] / run["cpu"])
    for way, (_, target) in ways.items():
        ours = found[f"{OURS_CONVERT} {way}"]["speed"]
        others = {HF_CONVERT.label: target, f"{BASELINE_CONVERT} {way}": _OVER_BASELINE}
        for other, least in others.items():
            if other in found:
                result.at_least(Ratio.of(f"Chats {way}", other, ours, found[other]["speed"], least))
    columns = {"speed": ("M tokens a CPU second", 1e6), "count": ("M tokens", 1e6)}
    result.tabulate(f"{count:,} chats, with equal ids in every run.", found, columns)


def _large_values(bench: Bench, scratch: Path, result: Result) -> None:
    rows = bench.scaled(_MANIFEST_ROWS)
    work = f"{rows:,} rows whose `map` loads {_VALUE_SIZE // 1000} KB each"
    note(work)
    source, load = inputs.manifest(rows, _VALUE_SIZE, scratch)
    entries = {each: Conversion(each, source, {"workers": 2, "map": load}) for each in _ours(bench)}
    found = in_turn(entries, bench.repeats, lambda each, _: _watched(bench, entries[each]))
    if any(set(figures["count"]) != {rows} for figures in found.values()):
        raise BenchmarkError(f"{work}: the output does not have as many samples.")
    peaks, cores = found[OURS_CONVERT]["largest"], found[OURS_CONVERT]["cores"]
    shown = f"{spread(peaks, 1e6)} MB a worker, on {spread(cores)} cores"
    is_met = max(peaks) < _MOST_WORKER_MB * 1e6 and median(cores) >= _LEAST_CORES
    result.judge(
        work, shown, f"under {_MOST_WORKER_MB} MB, on {_LEAST_CORES} cores or more", is_met
    )
    columns = {"largest": ("Peak MB of a process", 1e6), "cores": ("Cores used", 1)}
    result.tabulate(f"{work}, with 2 workers.", found, columns | {"wall": ("Seconds", 1)})


def _ours(bench: Bench) -> list[Contender]:
    return [OURS_CONVERT, BASELINE_CONVERT] if bench.options.baseline else [OURS_CONVERT]


def _compare(
    bench: Bench,
    work: str,
    entries: Mapping[Any, Conversion],
    speed: Callable[[dict[str, float]], float],
) -> dict[Any, Figures]:
    """Time the conversions in turn, and raise unless all give the same output."""
    outputs = {}

    def run(label: Any, repeat: int) -> dict[str, float]:
        note(f"{work}: {label}")
        entry = entries[label]
        with TemporaryDirectory(dir=bench.home) as scratch:
            figures, digest = bench.sessions.call(entry.contender, convert, entry, Path(scratch))
        outputs[str(label), repeat] = figures["count"], digest
        return figures | {"speed": speed(figures)}

    found = in_turn(entries, bench.repeats, run)
    if len(set(outputs.values())) > 1:
        raise BenchmarkError(f"{work}: the outputs differ: {outputs}")
    return found


def _watched(bench: Bench, entry: Conversion) -> dict[str, float]:
    """A conversion's figures, with the memory and the CPU time of its workers."""
    with (
        TemporaryDirectory(dir=bench.home) as scratch,
        bench.sessions.open(entry.contender) as session,
    ):
        work = partial(session.call, convert, entry, Path(scratch))
        (figures, _), looks = sampled(work, partial(_processes, session.pid), seconds=0.03)
    last = {pid: usage for look in looks for pid, usage in look.items()}
    cpu = figures["cpu"] + sum(usage.cpu for pid, usage in last.items() if pid != session.pid)
    return figures | {
        "all": max(sum(usage.resident for usage in look.values()) for look in looks),
        "largest": max(usage.peak for usage in last.values()),
        "cores": cpu / figures["wall"],
    }


class _Usage(NamedTuple):
    resident: int
    peak: int
    cpu: float


def _processes(root: int) -> dict[int, _Usage]:
    """What a process and each of its descendants have used so far."""
    import psutil  # The peers import this module too, and their venv may lack it.

    found = {}
    with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        for process in [parent := psutil.Process(root), *parent.children(recursive=True)]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if sizes := re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status):  # None once it has ended.
                peak, resident = (1024 * int(size) for size in sizes)
                found[process.pid] = _Usage(resident, peak, sum(process.cpu_times()[:2]))
    return found


def convert(library: ModuleType, entry: Conversion, scratch: Path) -> tuple[dict[str, float], str]:
    """The seconds of a conversion; its count of records, or of tokens with a digest of them."""
    out, is_chats = scratch / "out", isinstance(entry.source, inputs.Chats)
    timed = (library.chats if is_chats else library.records)(entry.source, out, **entry.options)
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    timed()
    seconds = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}
    if not is_chats:
        return seconds | {"count": library.count_records(out)}, ""
    count, digest = 0, hashlib.sha256()
    for ids in library.chat_ids(out):
        count += len(ids)
        digest.update(np.append(ids, -1).astype("<i8").tobytes())
    return seconds | {"count": count}, digest.hexdigest()
