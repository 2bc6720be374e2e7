"""Running each contender in a process of its own, and timing them in turn."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.task import Task
from benchmarks.verify import Tally

_ROOT = Path(__file__).resolve().parent.parent
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class BenchmarkError(Exception):
    """A contender failed, or delivered the wrong tokens."""


@dataclass
class Measured:
    """The rows of the verified epoch, and the seconds of an epoch in each repeat."""

    contender: Contender
    versions: dict[str, str]
    rows: int
    cpu: list[float] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Worker:
    contender: Contender
    process: "subprocess.Popen[str]"
    log: Path

    def ask(self, request: str, **arguments: Any) -> Any:
        """Call a method of the process's `Requests`, and wait for its result."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([request, arguments], default=str), file=self.process.stdin)
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        output = self.log.read_text(errors="replace")[-4000:]
        raise BenchmarkError(f"{self.contender.label} failed in {request!r}:\n{output}")


@contextmanager
def start(
    contender: Contender,
    peers_python: Path,
    scratch: Path,
    program: str = "benchmarks.worker",
    environment: Mapping[str, str] = os.environ,
) -> Iterator[Worker]:
    """The contender's process, which keeps its caches and its log in `scratch`."""
    python = sys.executable if contender.is_ours else peers_python
    caches = dict.fromkeys(["HF_HOME", "LITDATA_CACHE_DIR", "TMPDIR"], str(scratch))
    log = scratch / f"{contender.module}.log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [python, "-m", program, contender.module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            bufsize=1,
            cwd=_ROOT,
            env={**environment, **_OFFLINE, **caches},
        )
    try:
        yield Worker(contender, process, log)
    finally:
        try:  # MDS frees its shared memory only in an orderly exit.
            process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def race(tasks: Mapping[Worker, Task], expected: Tally, repeats: int) -> list[Measured]:
    """Verify an untimed epoch of each, then time one at a time, so that drift hits all alike."""
    results = {worker: _warm_up(worker, task, expected) for worker, task in tasks.items()}
    workers = list(tasks)
    for repeat in range(repeats):
        note(f"Repeat {repeat + 1} of {repeats}")
        first = repeat % len(workers)
        for worker in workers[first:] + workers[:first]:
            seconds = worker.ask("measure", **asdict(replace(tasks[worker], seed=repeat + 1)))
            results[worker].cpu.append(seconds["cpu"])
            results[worker].wall.append(seconds["wall"])
    return list(results.values())


def note(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write, as threads call it.


def _warm_up(worker: Worker, task: Task, expected: Tally) -> Measured:
    contender = worker.contender
    if contender.role == "floor":
        worker.ask("measure", **asdict(task))
        return Measured(contender, {}, 0)
    note(f"Verifying {contender.label}")
    reply = worker.ask("verify", **asdict(task))
    if (found := Tally(**reply["tally"])) != expected:
        raise BenchmarkError(f"{contender.label} delivered {found}, but the corpus has {expected}.")
    versions = worker.ask("versions", packages=[contender.package, "torch", "numpy", "pyarrow"])
    return Measured(contender, versions, reply["rows"])
