"""1 GB of 100 KB binary samples, in samples a CPU second of all processes, with 0 to 8 workers.

The bytes are random, so they compress no better than images do. A batch is a list of 32 `bytes`.
Workers are forked for each epoch, and send their batches through torch's DataLoader.

It also counts what shardfmt reads in an epoch through 8 workers with a `transform` and no cache,
of these samples and of short texts, over the size of the dataset's files.
"""

from operator import itemgetter
from types import ModuleType

from benchmarks.contenders import OURS, PEERS
from benchmarks.harness import BenchmarkError
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, prepare_all, run_all
from benchmarks.harness.report import Ratio, Result
from benchmarks.harness.task import Task

CONTENDERS = (OURS, *PEERS)
_OVER_PEERS = _MOST_READ = 1.2


def prepare(bench: Bench) -> None:
    prepare_all(bench, _races(bench))
    bench.write(bench.text(), [OURS])


def measure(bench: Bench) -> Result:
    caption = f"Thousands of samples a CPU second, of {bench.blobs().samples:,} in all."
    result = run_all(bench, _races(bench), "100 KB binary samples", caption, 1e3)
    for name, data in {"100 KB samples": bench.blobs(), "short texts": bench.text()}.items():
        task = bench.task(data, OURS, form="groups", workers=8)
        samples, read = bench.sessions.call(OURS, bytes_read, task)
        if samples != data.samples:
            raise BenchmarkError(f"An epoch gave {samples:,} of {data.samples:,} samples.")
        work, stored = f"Bytes read by 8 workers, {name}", bench.stored_bytes(data, OURS)
        result.at_most(Ratio.of(work, "the dataset", [read], [stored], _MOST_READ))
    return result


def bytes_read(library: ModuleType, task: Task) -> tuple[int, float]:
    """The samples in an epoch, and the bytes that all its processes have fetched."""
    dataset = library.dataset(task, transform=itemgetter(task.column))
    loader = library.StreamingDataLoader(dataset, num_workers=task.workers)
    return sum(map(len, loader)), loader.stats()["bytes_fetched"]


def _races(bench: Bench) -> list[Race]:
    entries = dict.fromkeys(CONTENDERS, bench.blobs())
    return [
        Race(
            f"100 KB samples, {n} workers",
            f"{n} workers",
            "groups",
            entries,
            _OVER_PEERS,
            workers=n,
        )
        for n in (0, 2, 8)
    ]
