"""Cold random access from S3: 10 uniformly random `data[i]` on 2 GB of 1 KB samples.

The store is MinIO, behind a TLS proxy that adds 30 ms to each request and does not limit bandwidth.
Each repeat has a new process, an empty cache and other indices, the same for all contenders, and
checks the samples. Opening is timed apart. MDS downloads a whole shard for a sample, so its cost
falls as the accesses near the number of shards; the same accesses are then timed again, warm. The
target is set against the faster of MDS with and without zstd. `minio` and `openssl` must be on the
PATH.
"""

import random
from statistics import median

from benchmarks.contenders import LITDATA, MDS, MDS_ZSTD, OURS, Contender
from benchmarks.harness import endpoint, note, trials
from benchmarks.harness.bench import Bench, in_turn
from benchmarks.harness.report import Ratio, Result

CONTENDERS = (OURS, MDS, MDS_ZSTD, LITDATA)
REPEATS = 3
_ACCESSES, _TARGET = 10, 10
_COLUMNS = {
    "open": ("Opening, ms", 1e-3),
    "cold": ("A cold access, ms", 1e-3),
    "warm": ("The same again, ms", 1e-3),
    "requests": ("Requests", 1),
    "bytes": ("MB fetched", 1e6),
}


def prepare(bench: Bench) -> None:
    endpoint.store(bench, bench.numbered(), CONTENDERS)


def measure(bench: Bench) -> Result:
    data, result = bench.numbered(), Result("Random access from S3")
    note(result.title)
    with endpoint.serving(bench, data, CONTENDERS) as store:

        def access(each: Contender, repeat: int) -> dict[str, float]:
            indices = random.Random(repeat).sample(range(data.samples), _ACCESSES)
            return store.call(each, trials.accesses, store.task(each), indices=indices)

        found = in_turn(CONTENDERS, bench.repeats, access)
    for work, peers, turn, target in [
        ("Cold random access from S3", [MDS, MDS_ZSTD], "cold", _TARGET),
        ("The same, against ranged reads", [LITDATA], "cold", None),
        ("The same samples again, warm", [MDS, MDS_ZSTD, LITDATA], "warm", None),
    ]:
        peer = min(peers, key=lambda each: median(found[each][turn]))
        result.draw(Ratio.of(work, peer, found[peer][turn], found[OURS][turn], target))
    shards = len(list(bench.folder(data, MDS).glob("*.mds")))
    caption = (
        f"{_ACCESSES} accesses among {data.samples:,} samples of 1 KB, which MDS keeps in {shards} "
        "shards. Requests and MB are totals, with opening and both turns."
    )
    result.tabulate(caption, found, _COLUMNS)
    return result
