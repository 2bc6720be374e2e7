"""What a `Budget` saves in padding, and what `Pack(balance=True)` saves in waiting.

Both are counts over the batches that 8 ranks' loaders give in an epoch, and no timings.

Padding is the share of a batch's rows times its longest that no clip fills. The 4,000 clips last
from 1 to 30 s, evenly. Each is as large as 16-bit sound at 16 kHz, 2 GB in all, since a sample's
size could decide how many share a window. Plain batches hold as many clips as the budget's mean.

Waiting is a model of FLOPs: a piece of n tokens is taken to cost n (1 + n / 49,152), as in a dense
transformer of width 4,096, and in each step all ranks wait for the costliest. Each rank takes one
best-fit row of the long corpus a step. The figure is the mean of 5 seeds.
"""

from pathlib import Path
from statistics import mean
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.contenders import OURS
from benchmarks.harness import BenchmarkError, note
from benchmarks.harness.bench import Bench, once
from benchmarks.harness.report import Result, table
from shardfmt import Budget, Pack, StreamingDataLoader, StreamingDataset, Writer

CONTENDERS = (OURS,)
REPEATS = 1  # Everything is seeded, so it never repeats.
_RANKS, _SEEDS = 8, 5
_CLIPS, _BYTES_A_SECOND, _BUDGET = 4000, 32_000, 200
_ROW_LENGTHS = (8192, 32768, 65536)
_MOST_PADDING, _MOST_WAITING, _JUDGED_LENGTH = 0.05, 0.04, 32768


def prepare(bench: Bench) -> None:
    _clips(bench)
    bench.write(bench.tokens("long"), CONTENDERS)


def measure(bench: Bench) -> Result:
    result = Result("Budgets and balance")
    note(result.title)
    plain, budgeted = bench.sessions.call(OURS, paddings, _clips(bench))
    shown = f"{budgeted:.1%}; plain batches {plain:.0%}"
    work, target = f"Padding, clips under {_BUDGET} s", f"at most {_MOST_PADDING:.0%}"
    result.judge(work, shown, target, budgeted <= _MOST_PADDING)
    result.figures["Padding"] = {"plain": {"share": [plain]}, "budget": {"share": [budgeted]}}

    folder, rows = bench.folder(bench.tokens("long"), OURS), []
    for length in _ROW_LENGTHS:
        found = bench.sessions.call(OURS, waitings, folder, length)
        result.figures[f"Waiting, {length}"] = {name: {"share": found[name]} for name in found}
        without, balanced = mean(found["without"]), mean(found["balanced"])
        rows.append([f"{length:,}", f"{without:.1%}", f"{balanced:.1%}"])
        if length == _JUDGED_LENGTH:
            work = f"Modelled waiting, rows of {length:,} on {_RANKS} ranks"
            shown = f"{balanced:.1%}; without balance {without:.0%}"
            result.judge(work, shown, f"at most {_MOST_WAITING:.0%}", balanced <= _MOST_WAITING)
    result.text += [
        f"The share of time that {_RANKS} ranks wait for the slowest, in a model of FLOPs.",
        table(["Row length", "Without balance", "`balance=True`"], rows),
    ]
    return result


def paddings(library: ModuleType, folder: Path) -> tuple[float, float]:
    """The share of padding in plain batches, and in those of the budget."""

    def batches(batch_size: Any) -> list[np.ndarray]:
        loaders = _loaders(folder, batch_size=batch_size, columns=["seconds"])
        real = (b["seconds"][b["__index__"] >= 0].numpy() for each in loaders for b in each)
        return [seconds for seconds in real if len(seconds)]

    def padding(found: list[np.ndarray]) -> float:
        return float(1 - sum(map(np.sum, found)) / sum(len(each) * each.max() for each in found))

    budgeted = batches(Budget(_BUDGET, column="seconds"))
    plain = batches(round(mean(map(len, budgeted))))
    if not np.array_equal(np.sort(np.concatenate(plain)), np.sort(np.concatenate(budgeted))):
        raise BenchmarkError("The budget did not give each clip once.")
    if max(len(each) * each.max() for each in budgeted) > _BUDGET:
        raise BenchmarkError("A batch is over the budget.")
    return padding(plain), padding(budgeted)


def waitings(library: ModuleType, folder: Path, length: int) -> dict[str, list[float]]:
    """For each seed, the modelled share of waiting without balance and with it."""

    def cost(batch: dict[str, Any]) -> float:
        samples = batch["__index__"].numpy()
        pieces = np.unique(samples[samples >= 0], return_counts=True)[1]
        return float((pieces * (1 + pieces / 49_152)).sum())

    def waiting(balance: bool, seed: int) -> float:
        layout = Pack(length, balance=balance, keys=["input_ids"], with_index=True, pad_id=0)
        loaders = _loaders(folder, batch_size=1, layout=layout, seed=seed, columns=[])
        costs = np.array([list(map(cost, each)) for each in loaders])
        return float(1 - costs.mean(axis=0).sum() / costs.max(axis=0).sum())

    kinds = {"without": False, "balanced": True}
    return {name: [waiting(kinds[name], seed) for seed in range(_SEEDS)] for name in kinds}


def _loaders(folder: Path, **options: Any) -> list[StreamingDataLoader]:
    options |= {"shuffle": True, "world_size": _RANKS}
    datasets = (StreamingDataset(folder, rank=rank, **options) for rank in range(_RANKS))
    return list(map(StreamingDataLoader, datasets))


def _clips(bench: Bench) -> Path:
    def make(out: Path) -> None:
        random = np.random.default_rng(0)
        with Writer(out) as writer:
            for seconds in random.uniform(1, 30, bench.scaled(_CLIPS, 64)).tolist():
                sound = random.bytes(round(seconds * _BYTES_A_SECOND))
                writer.write({"audio": sound, "seconds": seconds})

    return once(bench.home / "clips" / "ours", make)
