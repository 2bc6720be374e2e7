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

Imports are not timed, and the input is in the page cache. The targets are for a scale of 1 or more:
on less, setting up outweighs the work.
"""

import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import arguments, harness
from benchmarks.contenders import Contender
from benchmarks.convert import inputs, memory, report
from benchmarks.convert.report import Race, Run
from benchmarks.report import machine
from shardfmt import ShardfmtError

_OURS = Contender("ours", "shardfmt", "shardfmt", "ours")
_MDS = Contender("mds", "MDSWriter", "mosaicml-streaming")
_DATASETS = Contender("hf", "datasets.map", "datasets")
_FILE_SIZE, _SMALL_SIZE, _CHATS = 40e6, 64e6, 300


def main() -> None:
    parser = arguments.parser("benchmarks.convert", __doc__, repeats=3)
    parser.add_argument("--scale", type=float, default=1, metavar="X", help="of all input sizes")
    options = arguments.parse(parser)
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    files, scale = options.files, options.scale
    with TemporaryDirectory(dir=options.work) as scratch:
        bench = _Bench(Path(scratch), options.peers_python, options.repeats, {})
        races = [
            *bench.per_core(files, int(_FILE_SIZE * scale)),
            *bench.large_file(files, int(_SMALL_SIZE * scale)),
            bench.chats(files, max(1, round(_CHATS * scale)), options.tokenizer),
        ]
    setup = {"machine": machine(), "tokenizer": options.tokenizer, "versions": bench.versions}
    print(report.markdown(races, **setup))
    if options.json:
        record = setup | {"results": [asdict(race) for race in races]}
        options.json.write_text(json.dumps(record, indent=2) + "\n")


@dataclass(frozen=True)
class _Bench:
    scratch: Path
    peers_python: Path
    repeats: int
    versions: dict[str, dict[str, str]]

    def per_core(self, files: list[Path], size: int) -> Iterator[Race]:
        with self._start(_MDS) as mds:
            for file in files:
                source = inputs.repeated([file], size, self.scratch / "records.jsonl")
                runs = {
                    report.OURS: partial(self._ours, "records", source=source, workers=1),
                    _MDS.label: partial(self._run, mds, "records", source=source),
                }
                yield self._race("records", file.name, source.stat().st_size, runs)

    def large_file(self, files: list[Path], size: int) -> Iterator[Race]:
        small = inputs.repeated(files, size, self.scratch / "small.jsonl")
        large = inputs.repeated([small], 10 * small.stat().st_size, self.scratch / "large.jsonl")
        convert = partial(self._ours, "records", source=large, workers=2)
        runs = {report.TWO: convert, report.ONE: partial(convert, workers=1)}
        yield self._race("cores", "one file", large.stat().st_size, runs)
        watched = partial(convert, watch=True)
        runs = {report.LARGE: watched, report.SMALL: partial(watched, source=small)}
        yield self._race("memory", "one file", small.stat().st_size, runs)
        large.unlink()

    def chats(self, files: list[Path], count: int, tokenizer: str) -> Race:
        given = asdict(inputs.chats(files, count, tokenizer, self.scratch))
        with self._start(_DATASETS) as datasets:
            runs = {
                report.FAST: partial(self._ours, "chats", **given, fast=True),
                report.SLOW: partial(self._ours, "chats", **given, fast=False),
                _DATASETS.label: partial(self._run, datasets, "chats", **given),
            }
            if not importlib.util.find_spec("fastokens"):
                del runs[report.FAST]
            return self._race("chats", f"{count:,} chats", given["source"].stat().st_size, runs)

    def _race(self, kind: str, name: str, size: int, runs: Mapping[str, Callable[[], Run]]) -> Race:
        """One at a time and in turn, so that drift hits all alike."""
        race, labels = Race(kind, name, size, {label: [] for label in runs}), list(runs)
        for repeat in range(self.repeats):
            harness.note(f"{report.TITLES[kind]}, {name}: repeat {repeat + 1} of {self.repeats}")
            first = repeat % len(labels)
            for label in labels[first:] + labels[:first]:
                race.runs[label].append(runs[label]())
        made = {label: {(r.count, r.digest) for r in each} for label, each in race.runs.items()}
        if kind != "memory" and len(set().union(*made.values())) > 1:
            raise harness.BenchmarkError(f"The outputs differ for {name}: {made}")
        return race

    def _ours(self, job: str, **given: Any) -> Run:
        """In a new process, so that no cache is warm."""
        with self._start(_OURS) as worker:
            return self._run(worker, job, **given)

    def _run(self, worker: harness.Worker, job: str, watch: bool = False, **given: Any) -> Run:
        out = self.scratch / "out"
        with memory.watching(worker.process.pid if watch else None) as sizes:
            seconds = worker.ask("measure", job=job, out=out, **given)
        run = Run(**seconds, **worker.ask("check", job=job, out=out), memory=max(sizes, default=0))
        shutil.rmtree(out)
        return run

    @contextmanager
    def _start(self, contender: Contender) -> Iterator[harness.Worker]:
        settings = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        program = "benchmarks.convert.worker"
        with harness.start(contender, self.peers_python, self.scratch, program, settings) as worker:
            self.versions[contender.label] = worker.ask("versions")
            yield worker


if __name__ == "__main__":
    try:
        main()
    except (harness.BenchmarkError, ShardfmtError) as error:
        sys.exit(str(error))
