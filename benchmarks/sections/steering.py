"""Steering a run of 1T tokens on 4,096 ranks with `concat`, and starting a mix with a tiny source.

The sources are manifests that list the shards of the short corpus thousands of times. So their
metadata has its real size, and every batch is really read. The run goes by steps over two sources,
and its state is from 40% of the way. Each figure is from a new process, from opening the datasets
to one rank's first batch or to its samples. Memory is the peak above the process's imports.
"""

from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from types import ModuleType
from typing import Any

import shardfmt
from benchmarks.contenders import OURS
from benchmarks.harness import internals, note
from benchmarks.harness.bench import Bench, in_turn, once
from benchmarks.harness.columns import TOKENS
from benchmarks.harness.report import Result
from benchmarks.harness.task import BATCH_SIZE, SEQ_LEN
from benchmarks.sections.loader import COPIES

CONTENDERS = (OURS,)
REPEATS = 3
_RANKS, _RANK, _MOST_MB = 4096, 2500, 500
_SOURCES = {"large": 7e11, "small": 3e11, "lone": 1e11}
_WEIGHTS, _SKIP, _SAMPLES = "A resume with new weights", "A skip", "samples_at for a rank"
_LENGTH, _TINY = "A resume with a new row length", "100B tokens with a 100-sample source at 1%"
_COLUMNS = {"wall": ("Seconds", 1), "cpu": ("CPU seconds", 1), "megabytes": ("Peak MB", 1)}
_MOST_SECONDS = {_WEIGHTS: 5, _SKIP: 5, _SAMPLES: 5, _LENGTH: 30, _TINY: 2}


def prepare(bench: Bench) -> None:
    _folders(bench)


def measure(bench: Bench) -> Result:
    result, folders = Result("Steering"), _folders(bench)
    note(result.title)
    steps = max(5, bench.scaled(1e12) // (_RANKS * BATCH_SIZE * SEQ_LEN))
    state = bench.sessions.call(OURS, saved_state, folders, steps)

    def trial(work: str, repeat: int) -> dict[str, float]:
        with bench.sessions.open(OURS) as session:
            figures, peak = session.watch(timed, work, folders, steps, state)
        return figures | {"megabytes": peak}

    found = in_turn(list(_MOST_SECONDS), bench.repeats, trial)
    for work, most in _MOST_SECONDS.items():
        seconds, peak = median(found[work]["wall"]), median(found[work]["megabytes"])
        is_met = seconds <= most and peak <= _MOST_MB
        result.judge(work, f"{seconds:.2f} s, {peak:,.0f} MB", f"{most} s, {_MOST_MB} MB", is_met)
    caption = f"{bench.options.scale:g}T tokens on {_RANKS:,} ranks, but for the last row."
    result.tabulate(caption, found, _COLUMNS)
    return result


def _folders(bench: Bench) -> dict[str, str]:
    data = bench.tokens("short", COPIES)
    bench.write(data, [OURS])
    source = Path(bench.task(data, OURS).location)
    tokens = COPIES * bench.corpus("short").tally.tokens

    def write_tiny(out: Path) -> None:
        with shardfmt.Writer(out) as writer:
            writer.write_batch(bench.corpus("short").read(TOKENS).slice(0, 100))

    writers: dict[str, Any] = {"tiny": write_tiny}
    for name, size in _SOURCES.items():
        copies = max(1, round(bench.scaled(size) / tokens))
        writers[name] = partial(internals.write_repeated, source=source, copies=copies)
    return {n: str(once(bench.home / f"steering-{n}" / "ours", w)) for n, w in writers.items()}


def saved_state(library: ModuleType, folders: dict[str, str], steps: int) -> dict[str, Any]:
    loader = _loader({folders["large"]: 7, folders["small"]: 3}, SEQ_LEN, steps, _RANKS)
    loader.skip(steps * 2 // 5)
    return loader.state_dict()


def timed(
    library: ModuleType, work: str, folders: dict[str, str], steps: int, state: dict[str, Any]
) -> dict[str, float]:
    wall, cpu = perf_counter(), process_time()
    width = SEQ_LEN * (4 if work == _LENGTH else 1)
    if work == _TINY:
        loader = _loader({folders["lone"]: 99, folders["tiny"]: 1}, width, None, 1)
    else:
        weights = {folders["large"]: 2 if work == _WEIGHTS else 7, folders["small"]: 3}
        loader = _loader(weights, width, steps, _RANKS)
        loader.load_state_dict(state, allow_changes=work in (_WEIGHTS, _LENGTH))
    if work == _SKIP:
        loader.skip(steps // 5)
    if work == _SAMPLES:
        rows = len({piece["row"] for piece in loader.samples_at(steps // 5, rank=_RANK)})
    else:
        rows = next(iter(loader))[TOKENS].numel() // width
    if rows != BATCH_SIZE:
        raise ValueError(f"{work} gave {rows} rows, and not {BATCH_SIZE}.")
    return {"wall": perf_counter() - wall, "cpu": process_time() - cpu}


def _loader(weights: dict[str, int], width: int, steps: int | None, ranks: int) -> Any:
    dataset = shardfmt.StreamingDataset(
        shardfmt.Mix(weights, by="tokens"),
        batch_size=BATCH_SIZE,
        layout=shardfmt.Pack(width, strategy="concat"),
        shuffle=True,
        steps=steps,
        rank=_RANK % ranks,
        world_size=ranks,
        cache=False,
    )
    return shardfmt.StreamingDataLoader(dataset)
