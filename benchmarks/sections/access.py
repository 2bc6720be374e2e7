"""Cold random access from S3: 10 uniformly random `data[i]` on 2 GB of 1 KB samples.

The store is MinIO, behind a TLS proxy that adds 30 ms to each request and does not limit bandwidth.
Each repeat has a new process, an empty cache and other indices, the same for all contenders, and
checks the samples. Opening is timed apart. MDS downloads a whole shard for a sample, so its cost
falls as the accesses near the number of shards; the same accesses are then timed again, warm. The
target is set against the faster of MDS with and without zstd.
"""

import random
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.contenders import LITDATA, MDS, MDS_ZSTD, OURS, Contender
from benchmarks.corpus import once
from benchmarks.harness import BenchmarkError, note
from benchmarks.report import table
from benchmarks.s3 import endpoint
from benchmarks.suite.bench import Bench
from benchmarks.suite.results import Bar, Result, spread

_CONTENDERS = (OURS, MDS, MDS_ZSTD, LITDATA)
_ACCESSES, _MOST_REPEATS, _TARGET = 10, 3, 10
_COLUMNS = {
    "open": ("Opening, ms", 1e-3),
    "cold": ("A cold access, ms", 1e-3),
    "warm": ("The same again, ms", 1e-3),
    "requests": ("Requests", 1),
    "bytes": ("MB fetched", 1e6),
}


def prepare(bench: Bench) -> None:
    for program in ("minio", "openssl"):
        if not shutil.which(program):
            raise BenchmarkError(f"{program} is not on the PATH. Add it, or leave out 'access'.")
    bench.write(bench.numbered(), _CONTENDERS)
    _store(bench)


def measure(bench: Bench) -> Result:
    note("Random access from S3")
    data = bench.numbered()
    found: dict[Contender, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with endpoint.serving([], _store(bench)) as served:
        for repeat in range(min(bench.repeats, _MOST_REPEATS)):
            indices = random.Random(repeat).sample(range(data.samples), _ACCESSES)
            for each in _CONTENDERS:
                for name, value in _trial(bench, served, each, indices).items():
                    found[each][name].append(value)
    result = Result("Random access from S3", figures={e.label: dict(f) for e, f in found.items()})
    for work, peers, turn, target in [
        ("Cold random access from S3", [MDS, MDS_ZSTD], "cold", _TARGET),
        ("The same, against ranged reads", [LITDATA], "cold", None),
        ("The same samples again, warm", [MDS, MDS_ZSTD, LITDATA], "warm", None),
    ]:
        peer = min(peers, key=lambda each: median(found[each][turn]))
        result.compare(Bar.of(work, peer.label, found[peer][turn], found[OURS][turn], target))
    rows = [
        [each.label, *(spread(found[each][name], unit) for name, (_, unit) in _COLUMNS.items())]
        for each in _CONTENDERS
    ]
    shards = len(list(bench.folder(data, MDS).glob("*.mds")))
    result.text += [
        f"{_ACCESSES} accesses among {data.samples:,} samples of 1 KB, which MDS keeps in {shards} "
        "shards. Requests and MB are totals, with opening and both turns.",
        table(["", *(heading for heading, _ in _COLUMNS.values())], rows),
    ]
    return result


def _store(bench: Bench) -> Path:
    def upload(out: Path) -> None:
        out.mkdir()
        with endpoint.serving([bench.folder(bench.numbered(), e) for e in _CONTENDERS], out):
            pass

    return once(bench.home / "minio" / "ours", upload)  # It has a copy of what our writer made.


def _trial(
    bench: Bench, served: endpoint.Endpoint, each: Contender, indices: list[int]
) -> dict[str, float]:
    data, before = bench.numbered(), served.traffic()
    url = f"s3://{endpoint.BUCKET}/{bench.folder(data, each).name}"
    with (
        TemporaryDirectory(dir=bench.home) as cache,
        bench.sessions.open(each, served.environment) as session,
    ):
        task = bench.task(data, each, location=url, cache=cache)
        seconds = session.call("trials.accesses", module=each.module, task=task, indices=indices)
    traffic = served.traffic() - before
    return {**seconds, "requests": traffic.requests, "bytes": traffic.bytes}
