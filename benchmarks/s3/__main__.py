"""Packed token batches from S3: speed, time to the first batch, traffic and the cache's size.

The files are tokenised once, and their samples are repeated, each copy in a new order, until
shardfmt's dataset takes --size on disk. MDS and LitData store the same samples' tokens, with zstd
and their default shard sizes. Later runs reuse these datasets: after a change to shardfmt's
writer, delete the folder "ours" in the work folder.

All read from MinIO, through a TLS proxy that adds 30 ms to each request and counts requests and
reply bytes. Bandwidth is not limited, and handshakes are not delayed. Both servers share the
machine's cores with the reader. `minio` and `openssl` must be on the PATH.

1. Cold epochs are timed by the wall clock, from before the dataset object is built, in pairs with
   one from local files in the page cache. The paced consumer sleeps a fixed time a batch, like a
   GPU step, so it never makes up for a wait. An idle process's overshoot is taken off that time,
   the same on both sides; any further delay in waking counts against the loader.
2. The first batch is timed from the same point, after the libraries' imports and boto3's, without
   loader workers. The modules in `benchmarks/contenders` explain each configuration.
3. Eight ranks, each with two workers and its own cache, run in turn. They must give equally many
   batches, which together match the samples' checksum.
4. One process fills a cache with its epoch, and another reads the next epoch with that cache.
5. A cache that is limited to a tenth of the dataset is measured every few milliseconds of an
   unthrottled epoch, with its folders and its own records.

Every trial has a new process, and every epoch's tokens are counted.
"""

import argparse
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import arguments, harness
from benchmarks.corpus import stored_bytes
from benchmarks.report import machine
from benchmarks.s3 import datasets, endpoint, report
from benchmarks.s3.measures import Bench, calibrated_pause
from shardfmt.options import byte_size


def main() -> None:
    options = _options()
    size, python = byte_size("--size", options.size), options.peers_python
    data = datasets.ensure(options.files, options.tokenizer, size, options.work, python)
    harness.note("Uploading to MinIO")
    with (
        TemporaryDirectory(dir=options.work) as scratch,
        endpoint.serving(map(data.of, datasets.CONTENDERS), Path(scratch)) as served,
    ):
        result = _measure(Bench(data, served, python, Path(scratch)), options)
    print(report.markdown(result))
    if options.json:
        options.json.write_text(json.dumps(asdict(result), indent=2) + "\n")


def _measure(bench: Bench, options: argparse.Namespace) -> report.Result:
    data, pause, limit = bench.datasets, calibrated_pause(), bench.size // 10
    return report.Result(
        machine=machine(),
        tokenizer=options.tokenizer,
        versions=bench.versions(),
        copies=data.copies,
        samples=data.samples,
        tokens=data.tally.tokens,
        stored_bytes={each.label: stored_bytes(data.of(each)) for each in datasets.CONTENDERS},
        first_batches=bench.first_batches(options.trials),
        unthrottled=bench.cold_epochs(options.repeats, pause=0),
        pause=pause,
        paced=bench.cold_epochs(options.repeats, pause),
        ranks=bench.ranks(),
        two_epochs=bench.two_epochs(),
        cache_limit=limit,
        peak=bench.peak(limit),
    )


def _options() -> argparse.Namespace:
    parser = arguments.parser("benchmarks.s3", __doc__, repeats=1)
    add = parser.add_argument
    add("--size", default="1GB", help="the least size of shardfmt's dataset; default: %(default)s")
    add("--trials", type=arguments.count, default=5, metavar="N", help="first batches; default: 5")
    parser.parse_args()  # So that --help works without the programs.
    for program in ("minio", "openssl"):
        if not shutil.which(program):
            parser.error(f"{program} is not on the PATH")
    return arguments.parse(parser)


if __name__ == "__main__":
    arguments.run(main)
