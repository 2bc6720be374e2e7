"""A process for each library, and sessions in forks of it."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import harness
from benchmarks.contenders import Contender

_INTERVAL = 0.002


@dataclass(frozen=True)
class Session:
    worker: harness.Worker
    pid: int
    imported: int
    """The bytes that the process held before it did anything."""

    def call(self, function: str, **arguments: Any) -> Any:
        return self.worker.ask("call", function=function, **arguments)

    def watch(self, function: str, **arguments: Any) -> tuple[Any, float]:
        """The call's result, and its peak MB above the imports. Mapped files do not count."""
        peak, done = 0, threading.Event()
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.call, function, **arguments)
            reply.add_done_callback(lambda _: done.set())
            while not done.wait(_INTERVAL):
                peak = max(peak, _memory(self.pid))
        return reply.result(), (max(peak, _memory(self.pid)) - self.imported) / 1e6


class Sessions(ExitStack):
    def __init__(self, peers_python: Path) -> None:
        super().__init__()
        self._python, self._workers = peers_python, dict[str, harness.Worker]()
        # Not in the work folder: loader workers make sockets, whose paths must be short.
        self._scratch = Path(self.enter_context(TemporaryDirectory()))

    def worker(self, contender: Contender) -> harness.Worker:
        if contender.package not in self._workers:
            process = harness.start(
                contender, self._python, self._scratch, "benchmarks.suite.worker"
            )
            self._workers[contender.package] = self.enter_context(process)
        return self._workers[contender.package]

    @contextmanager
    def open(
        self, contender: Contender, environment: Mapping[str, str] = os.environ
    ) -> Iterator[Session]:
        """A library can have one session at a time."""
        worker = self.worker(contender)
        pid = worker.ask("fork", environment=harness.confined(environment, self._scratch))
        yield Session(worker, pid, _memory(pid))
        worker.ask("leave")

    def versions(self) -> list[str]:
        """Of the libraries that have been started, and of what they all build on."""
        found = (
            worker.ask("versions", packages=[package, "torch", "numpy", "pyarrow"])
            for package, worker in self._workers.items()
        )
        return [", ".join(map(" ".join, each.items())) for each in found]


def _memory(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):  # The call will say why it has ended.
        return 0
    return sum(int(n.split()[1]) * 1024 for n in lines if n.startswith(("RssAnon", "RssShmem")))
