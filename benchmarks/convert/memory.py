"""The memory of a tree of processes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_INTERVAL = 0.03


@contextmanager
def watching(pid: int | None) -> Iterator[list[int]]:
    """Gives a list that fills with the summed resident sizes of `pid` and its descendants."""
    sizes: list[int] = []
    done = threading.Event()

    def watch() -> None:
        root = psutil.Process(pid)
        while True:
            with suppress(psutil.NoSuchProcess):
                sizes.append(sum(p.memory_info().rss for p in [root, *root.children(True)]))
            if done.wait(_INTERVAL):
                return

    thread = threading.Thread(target=watch if pid else None)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
