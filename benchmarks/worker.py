"""A contender's process. It answers the harness's requests, one line of JSON each way."""

import gc
import importlib
import json
import os
import sys
import time
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import pyarrow.parquet as pq

from benchmarks.task import Task
from benchmarks.verify import tally_batches

# A fast epoch takes some hundredths of a second, which is too short to time alone.
_LEAST_CPU_SECONDS = 1.0


class Requests:
    def __init__(self, module: str) -> None:
        self._library = importlib.import_module(f"benchmarks.contenders.{module}")

    def versions(self, packages: list[str]) -> dict[str, str]:
        return {package: version(package) for package in packages}

    def write(self, parquet: str, out: str, columns: list[str] | None, compress: bool) -> None:
        self._library.write(pq.read_table(parquet, columns=columns), out, compress)

    def verify(self, **fields: Any) -> dict[str, Any]:
        task = Task(**fields)
        tally, rows = tally_batches(self._library.batches(task), task.pad_id)
        return {"tally": asdict(tally), "rows": rows}

    def measure(self, **fields: Any) -> dict[str, float]:
        """The CPU seconds, of all threads, and the wall seconds of a mean epoch."""
        task, epochs = Task(**fields), 0
        gc.collect()
        cpu, wall = time.process_time(), time.perf_counter()
        while time.process_time() - cpu < _LEAST_CPU_SECONDS:
            for _ in self._library.batches(replace(task, seed=task.seed + epochs)):
                pass
            epochs += 1
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        return {"cpu": cpu / epochs, "wall": wall / epochs}


def serve(kind: type[Requests]) -> None:
    # Libraries print, so the replies keep the pipe to themselves.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        requests = kind(sys.argv[1])
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(getattr(requests, name)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(Requests)
