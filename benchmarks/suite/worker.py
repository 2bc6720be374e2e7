"""A library's process in the suite. It imports the library once, and works only in forks of itself.

So every session starts from the same state, and leaves no threads, memory or settings behind.
"""

import atexit
import gc
import importlib
import os
from typing import Any

from benchmarks import worker
from benchmarks.suite import trials  # noqa: F401  (With torch, which no fork should import anew.)


class Requests(worker.Requests):
    def fork(self, environment: dict[str, str]) -> int | None:
        """The fork answers this and all requests up to `leave`, which this process answers."""
        gc.freeze()  # Or the collector would cost each library as much as its imports are large.
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                os._exit(1)
            return None
        os.environ.clear()
        os.environ.update(environment)
        return os.getpid()

    def leave(self) -> None:
        atexit._run_exitfuncs()  # MDS frees its shared memory there.
        os._exit(0)

    def call(self, function: str, **arguments: Any) -> Any:
        """`function` is "module.name" in this package."""
        module, name = function.split(".")
        return getattr(importlib.import_module(f"benchmarks.suite.{module}"), name)(**arguments)


if __name__ == "__main__":
    worker.serve(Requests)
