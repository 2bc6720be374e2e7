"""A contender's process in the S3 benchmark."""

import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import boto3  # noqa: F401  (Every contender imports it on first use, which must not be timed.)
import numpy as np
import pyarrow.parquet as pq

from benchmarks import jobs, worker
from benchmarks.columns import TOKENS
from benchmarks.copies import shuffled_copies
from benchmarks.packer import Batch
from benchmarks.task import BATCH_SIZE, Task
from benchmarks.verify import Tally, tally_batches


class Requests(worker.Requests):
    def write_copies(self, parquet: str, copies: int, out: str) -> None:
        table = pq.read_table(parquet, columns=[TOKENS])
        self._library.write(shuffled_copies(table, copies), out, compress=True)

    def first_batch(self, task: dict[str, Any]) -> float:
        """The seconds from before the dataset object is built."""
        wanted, began = Task(**task), time.perf_counter()
        batches = iter(jobs.epoch(self._library, "batches", wanted))
        batch = next(batches)
        seconds = time.perf_counter() - began
        tally, rows = tally_batches([batch], wanted.pad_id)
        if rows != BATCH_SIZE or not tally.tokens:
            raise ValueError(f"The first batch has {rows} rows and {tally.tokens} tokens.")
        return seconds

    def epoch(
        self,
        task: dict[str, Any],
        limit: int,
        *,
        pause: float = 0,
        number: int = 0,
        workers: int = 0,
        checksum: bool = False,
        **place: int,
    ) -> dict[str, Any]:
        """One rank's epoch of shardfmt. Without `checksum`, the tokens are only counted."""
        from shardfmt import Cache, StreamingDataLoader  # The peers' environment lacks it.

        wanted, began, cpu = Task(**task), time.perf_counter(), time.process_time()
        dataset = self._library.dataset(wanted, cache=Cache(wanted.cache, limit=limit), **place)
        dataset.set_epoch(number)
        loader = StreamingDataLoader(dataset, num_workers=workers)
        if checksum:
            tally, rows = tally_batches(loader, wanted.pad_id)
            batches = -(-rows // BATCH_SIZE)
        else:
            tally, batches = _consume(loader, wanted.pad_id, pause)
        return {
            "seconds": time.perf_counter() - began,
            "cpu_seconds": time.process_time() - cpu,
            "wait_seconds": loader.stats()["wait_seconds"],
            "batches": batches,
            "tally": asdict(tally),
        }


def _consume(batches: Iterable[Batch], pad_id: int, pause: float) -> tuple[Tally, int]:
    tokens = count = 0
    for batch in batches:
        tokens += int(np.count_nonzero(batch["input_ids"].numpy() != pad_id))
        count += 1
        if pause:
            time.sleep(pause)
    return Tally(tokens), count


if __name__ == "__main__":
    worker.serve(Requests)
