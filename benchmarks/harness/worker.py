"""The program that runs a contender: `worker SOCKET MODULE CHECKOUT`.

It imports the contender's module once, with shardfmt from CHECKOUT, and works only in forks of
itself. So every session starts from the same state, and leaves no threads, memory or settings
behind. The socket carries pickles, from and to the harness that started this process.
"""

import atexit
import gc
import importlib
import os
import sys
from multiprocessing.connection import Connection
from types import ModuleType
from typing import NoReturn


def _serve(harness: Connection, library: ModuleType) -> None:
    """Start a session for each environment that arrives, and say when it has ended."""
    gc.freeze()  # Or the collector would cost each library as much as its imports are large.
    while environment := harness.recv():
        if not (child := os.fork()):
            _session(harness, library, environment)
        if os.waitpid(child, 0)[1]:
            sys.exit("The session has failed.")
        harness.send(None)


def _session(harness: Connection, library: ModuleType, environment: dict[str, str]) -> NoReturn:
    os.environ.clear()
    os.environ.update(environment)
    harness.send(os.getpid())
    while request := harness.recv():
        trial, arguments, options = request
        harness.send(trial(library, *arguments, **options))
    atexit._run_exitfuncs()  # MDS frees its shared memory there.
    os._exit(0)


if __name__ == "__main__":
    descriptor, module, checkout = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    sys.path.insert(0, checkout)  # `benchmarks` is imported already, so it stays this one.
    with Connection(int(descriptor)) as connection:
        _serve(connection, importlib.import_module(f"benchmarks.contenders.{module}"))
