"""Running each contender in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender

_ROOT = Path(__file__).resolve().parent.parent
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class BenchmarkError(Exception):
    """A contender failed, or delivered the wrong data."""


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
            env=confined(environment, scratch),
        )
    try:
        yield Worker(contender, process, log)
    finally:
        try:  # MDS frees its shared memory only in an orderly exit.
            process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def confined(environment: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The environment with no telemetry or update checks, and with all caches in `scratch`."""
    caches = dict.fromkeys(["HF_HOME", "LITDATA_CACHE_DIR", "TMPDIR"], str(scratch))
    return {**environment, **_OFFLINE, **caches, "SHARDFMT_CACHE_DIR": str(scratch / "shardfmt")}


def note(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write, as threads call it.
