"""Watching a folder's size on disk from outside the process that writes it."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

_INTERVAL = 0.005


@dataclass
class Peak:
    bytes: int = 0
    looks: int = 0


@contextmanager
def watching(folder: Path) -> Iterator[Peak]:
    peak, done = Peak(), Event()

    def watch() -> None:
        while not done.wait(_INTERVAL):
            peak.bytes, peak.looks = max(peak.bytes, _usage(folder)), peak.looks + 1

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield peak
        finally:
            done.set()
        watcher.result()


def _usage(folder: Path) -> int:
    """As `du` counts it, except that a sparse file counts in full."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                facts = os.lstat(os.path.join(parent, name))
                total += max(facts.st_size, 512 * facts.st_blocks)
    return total
