"""Running a function in a fresh process of a contender, and watching that process's memory."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import Pipe
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from types import ModuleType
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.harness import BenchmarkError

Trial = Callable[..., Any]
"""A function at a module's top level. Its first argument is the contender's module."""

_CHECKOUT = Path(__file__).resolve().parents[2]
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
_BUILT_ON = ["torch", "numpy", "pyarrow", "boto3", "transformers", "tokenizers", "fastokens"]


class _Worker:
    """The harness's end of a contender's `worker` program."""

    def __init__(self, contender: Contender, python: Path, checkout: Path, scratch: Path) -> None:
        self.contender, self.checkout, self._scratch = contender, checkout, scratch
        self._log, (self._socket, theirs) = scratch / "log", Pipe()
        program = ["benchmarks.harness.worker", str(theirs.fileno()), contender.module, checkout]
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", *program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=_CHECKOUT,
                env=self.confined(os.environ),
            )

    def confined(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment with no telemetry or update checks, and with private caches."""
        caches = dict.fromkeys(["HF_HOME", "LITDATA_CACHE_DIR", "TMPDIR"], str(self._scratch))
        caches["SHARDFMT_CACHE_DIR"] = str(self._scratch / "shardfmt")
        # pip has compiled the peers. Without this, each process might have to compile a checkout.
        bytecode = {"PYTHONDONTWRITEBYTECODE": ""}
        return {**environment, **_OFFLINE, **caches, **bytecode, **dict(self.contender.settings)}

    def ask(self, request: object) -> Any:
        try:
            self._socket.send(request)
            return self._socket.recv()
        except (EOFError, ConnectionError):
            output = self._log.read_text(errors="replace")[-4000:]
            raise BenchmarkError(f"{self.contender.label} failed:\n{output}") from None

    def close(self) -> None:
        with self._socket, suppress(ConnectionError):
            self._socket.send(None)
        try:  # MDS frees its shared memory only in an orderly exit.
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@dataclass(frozen=True)
class Session:
    """A fresh process in which a contender's module has been imported."""

    _worker: _Worker
    pid: int

    def call(self, trial: Trial, /, *arguments: Any, **options: Any) -> Any:
        return self._worker.ask((trial, arguments, options))

    def watch(self, trial: Trial, /, *arguments: Any) -> tuple[Any, float]:
        """The trial's result, and the peak MB of the process's own pages above its imports."""
        self.call(_load, trial)
        imported = _own_pages(self.pid)
        result, sizes = sampled(
            lambda: self.call(trial, *arguments), lambda: _own_pages(self.pid), seconds=0.002
        )
        return result, (max(sizes) - imported) / 1e6


class Sessions(ExitStack):
    """Opens sessions. A contender's worker starts on first use, and ends when this is closed."""

    def __init__(self, peers_python: Path, baseline: Path | None = None) -> None:
        super().__init__()
        self._peers_python, self._baseline = peers_python, baseline
        self._workers: dict[Contender, _Worker] = {}
        self._versions: dict[tuple[Any, ...], str] = {}
        # Not in the work folder: loader workers make sockets, whose paths must be short.
        self._scratch = self.enter_context(TemporaryDirectory())

    @contextmanager
    def open(
        self, each: Contender, environment: Mapping[str, str] = os.environ
    ) -> Iterator[Session]:
        """A contender can have one session at a time."""
        if each not in self._workers:
            python = Path(sys.executable) if each.is_ours else self._peers_python
            checkout = self._baseline.resolve() if each.role == "baseline" else _CHECKOUT
            self._workers[each] = _Worker(each, python, checkout, Path(mkdtemp(dir=self._scratch)))
            self.callback(self._workers[each].close)
        worker = self._workers[each]
        yield Session(worker, worker.ask(worker.confined(environment)))
        worker.ask(None)

    def call(self, each: Contender, trial: Trial, /, *arguments: Any, **options: Any) -> Any:
        """Run one trial in a session of its own."""
        with self.open(each) as session:
            return session.call(trial, *arguments, **options)

    def versions(self) -> list[str]:
        """A line for each library that has been started, with the versions that it ran on."""
        for each, worker in self._workers.items():
            key = each.package, worker.checkout, each.settings
            if key not in self._versions:
                found = self.call(each, _versions, each.package, worker.checkout)
                is_reference = each.role in ("numpy", "baseline")
                self._versions[key] = f"{each.label}: {found}" if is_reference else found
        return list(self._versions.values())


def sampled(
    work: Callable[[], Any], look: Callable[[], Any], seconds: float
) -> tuple[Any, list[Any]]:
    """The result of `work`, and what `look` gave every so many `seconds` until it was done."""
    with ThreadPoolExecutor(1) as thread:
        outcome, seen = thread.submit(work), [look()]
        while not outcome.done():
            wait([outcome], seconds)
            seen.append(look())
    return outcome.result(), seen


def _own_pages(pid: int) -> int:
    """The bytes that a process holds in memory, without mapped files."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):  # The trial will say why it has ended.
        return 0
    return sum(int(n.split()[1]) * 1024 for n in lines if n.startswith(("RssAnon", "RssShmem")))


def _load(library: ModuleType, trial: Trial) -> None:
    """Does nothing: to receive `trial`, the process has had to import that function's module."""


def _versions(library: ModuleType, package: str, checkout: Path) -> str:
    if package == "shardfmt":  # Its command also says whether the kernel is in use.
        command = [sys.executable, "-m", "shardfmt", "--version"]
        found = [" ".join(subprocess.check_output(command, cwd=checkout, text=True).split())]
    else:
        found = [f"{package} {version(package)}"]
    for name in _BUILT_ON:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return "; ".join(found)
