"""The five measures. Every trial has a new process, and by default an empty cache."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import harness
from benchmarks.contenders import OURS, Contender
from benchmarks.corpus import stored_bytes
from benchmarks.s3 import disk
from benchmarks.s3.datasets import CONTENDERS, PROGRAM, Datasets
from benchmarks.s3.endpoint import BUCKET, Endpoint, Traffic
from benchmarks.task import BATCH_SIZE, SEQ_LEN, Task
from benchmarks.verify import Tally

TOKENS_PER_SECOND = 20_000_000
RANKS, WORKERS = 8, 2


@dataclass(frozen=True)
class Epoch:
    seconds: float
    cpu_seconds: float
    wait_seconds: float
    batches: int
    tally: Tally
    traffic: Traffic


@dataclass(frozen=True)
class Pair:
    local: Epoch
    s3: Epoch


@dataclass(frozen=True)
class FirstBatch:
    seconds: float
    traffic: Traffic


@dataclass(frozen=True)
class Bench:
    datasets: Datasets
    endpoint: Endpoint
    python: Path
    scratch: Path

    @property
    def size(self) -> int:
        return stored_bytes(self.datasets.of(OURS))

    def cold_epochs(self, repeats: int, pause: float) -> list[Pair]:
        pairs = []
        for seed in range(repeats):
            harness.note(f"{'Paced' if pause else 'Unthrottled'} epochs, {seed + 1} of {repeats}")
            order = (True, False) if seed % 2 else (False, True)
            epochs = {local: self._whole(seed=seed, is_local=local, pause=pause) for local in order}
            pairs.append(Pair(epochs[True], epochs[False]))
        return pairs

    def first_batches(self, trials: int) -> dict[str, list[FirstBatch]]:
        results: dict[str, list[FirstBatch]] = {each.label: [] for each in CONTENDERS}
        for seed in range(trials):
            harness.note(f"First batches, {seed + 1} of {trials}")
            for contender in CONTENDERS:
                with self._process(contender) as (worker, cache):
                    before = self.endpoint.traffic()
                    seconds = worker.ask("first_batch", task=self._task(contender, cache, seed))
                    traffic = self.endpoint.traffic() - before
                results[contender.label].append(FirstBatch(seconds, traffic))
        return results

    def ranks(self) -> list[Epoch]:
        epochs = []
        for rank in range(RANKS):
            harness.note(f"Rank {rank + 1} of {RANKS}")
            epochs.append(self._epoch(rank=rank, world_size=RANKS, workers=WORKERS, checksum=True))
        if len(set(counts := [epoch.batches for epoch in epochs])) > 1:
            raise harness.BenchmarkError(f"The ranks gave unequal numbers of batches: {counts}.")
        found, expected = sum((epoch.tally for epoch in epochs), Tally()), self.datasets.tally
        if found != expected:
            raise harness.BenchmarkError(f"The ranks gave {found}, but the dataset has {expected}.")
        return epochs

    def two_epochs(self) -> list[Epoch]:
        harness.note("Two epochs with one cache")
        with TemporaryDirectory(dir=self.scratch) as cache:
            return [self._whole(cache=Path(cache), number=number) for number in (0, 1)]

    def peak(self, limit: int) -> disk.Peak:
        harness.note("An epoch with a small cache")
        with TemporaryDirectory(dir=self.scratch) as cache, disk.watching(Path(cache)) as peak:
            self._whole(cache=Path(cache), limit=limit)
        return peak

    def versions(self) -> list[dict[str, str]]:
        found = []
        for contender in CONTENDERS:
            with self._process(contender) as (worker, _):
                found.append(worker.ask("versions", packages=[contender.package, "boto3", "torch"]))
        return found

    def _whole(self, **options: Any) -> Epoch:
        epoch, expected = self._epoch(**options), self.datasets.tally.tokens
        if (found := epoch.tally.tokens) != expected:
            raise harness.BenchmarkError(f"An epoch gave {found:,} tokens, not {expected:,}.")
        return epoch

    def _epoch(
        self, seed: int = 0, is_local: bool = False, cache: Path | None = None, **options: Any
    ) -> Epoch:
        options.setdefault("limit", 2 * self.size)
        before = self.endpoint.traffic()
        with self._process(OURS) as (worker, empty):
            task = self._task(OURS, cache or empty, seed, is_local)
            reply = worker.ask("epoch", task=task, **options)
        # Read after the process has ended, so that what it fetched ahead counts too.
        traffic = self.endpoint.traffic() - before
        return Epoch(**reply | {"tally": Tally(**reply["tally"]), "traffic": traffic})

    def _task(
        self, contender: Contender, cache: Path, seed: int, is_local: bool = False
    ) -> dict[str, Any]:
        folder = self.datasets.of(contender)
        location = str(folder) if is_local else f"s3://{BUCKET}/{folder.name}"
        return asdict(Task(location, self.datasets.dtype, self.datasets.pad_id, seed, str(cache)))

    @contextmanager
    def _process(self, contender: Contender) -> Iterator[tuple[harness.Worker, Path]]:
        environment = self.endpoint.environment
        with (
            TemporaryDirectory(dir=self.scratch) as cache,
            TemporaryDirectory() as short,  # Loader workers make sockets, whose paths are limited.
            harness.start(contender, self.python, Path(short), PROGRAM, environment) as worker,
        ):
            yield worker, Path(cache)


def calibrated_pause() -> float:
    """What to ask of `time.sleep` for it to last one step of the consumer, in an idle process."""
    step, overshoots = BATCH_SIZE * SEQ_LEN / TOKENS_PER_SECOND, []
    for _ in range(1000):
        began = time.perf_counter()
        time.sleep(step)
        overshoots.append(time.perf_counter() - began - step)
    if (overshoot := median(overshoots)) >= step:
        raise harness.BenchmarkError(f"This machine cannot sleep for as little as {step:.4f} s.")
    return step - overshoot
