"""A contender's process.

A contender's module has a function for each of its jobs, `records` or `chats`, which does the
untimed set-up and returns the timed part.
`count_records` and `chat_ids` read the output back, and `PACKAGES` lists what it runs on.
"""

import gc
import hashlib
import importlib
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from benchmarks.worker import serve


class Requests:
    def __init__(self, module: str) -> None:
        self._library = importlib.import_module(f"benchmarks.convert.{module}")

    def versions(self) -> dict[str, str]:
        found = {}
        for package in self._library.PACKAGES:
            with suppress(PackageNotFoundError):
                found[package] = version(package)
        return found

    def measure(self, job: str, **given: Any) -> dict[str, float]:
        """The CPU seconds of all this process's threads, and the wall seconds."""
        convert = getattr(self._library, job)(**given)
        gc.collect()
        cpu, wall = time.process_time(), time.perf_counter()
        convert()
        return {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}

    def check(self, job: str, out: str) -> dict[str, Any]:
        """The number of records; or of tokens, with a digest of each chat's."""
        if job == "records":
            return {"count": self._library.count_records(out)}
        count, digest = 0, hashlib.sha256()
        for ids in self._library.chat_ids(out):
            count += len(ids)
            digest.update(np.append(ids, -1).astype("<i8").tobytes())
        return {"count": count, "digest": digest.hexdigest()}


if __name__ == "__main__":
    serve(Requests)
