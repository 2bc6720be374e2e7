"""Shared memory in which loader workers hand over the columns that are no tensors.

For images or long texts, torch's pipe costs several times as much as reading them, and so does
fresh shared memory for each batch. A tray keeps its pages from one batch to the next.
"""

import io
import os
import pickle
import weakref
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any

_TRAY_SIZE = 2**40  # The file is sparse: only what is written takes memory.


class _OnTray:
    """Stands in a batch for a list. torch's pinning passes it by."""


class Trays:
    """Numbered trays in one file in memory. The main process lends each to one worker at a time.

    Where the system has no such files, batches stay as they are and take the pipe.
    """

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(AttributeError, OSError):
            self._own(os.memfd_create("shardfmt-trays"))

    def put(self, tray: int, batch: dict[str, Any]) -> dict[str, Any]:
        """What to send in place of a batch of stored values. Its tensors stay, to be pinned."""
        lists = {key: held for key, held in batch.items() if isinstance(held, list)}
        if lists and self._file is not None:
            with suppress(OSError), io.BufferedWriter(_Tray(self._file, tray)) as out:
                pickle.dump(lists, out, pickle.HIGHEST_PROTOCOL)
                out.flush()
                return batch | dict.fromkeys(lists, _OnTray())
        return batch

    def take(self, tray: int, sent: Any) -> Any:
        """The batch again, if `put` made `sent`."""
        if self._file is not None and type(sent) is dict and _OnTray in map(type, sent.values()):
            return sent | pickle.load(io.BufferedReader(_Tray(self._file, tray)))
        return sent

    def __getstate__(self) -> dict[str, Any]:
        return {"file": None if self._file is None else DupFd(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file = None
        if state["file"] is not None:
            self._own(state["file"].detach())

    def _own(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)


class _Tray(io.RawIOBase):
    """It has a position of its own, since all the processes share the file's."""

    def __init__(self, file: int, number: int) -> None:
        self._file, self._position = file, number * _TRAY_SIZE

    def readable(self) -> bool:
        return True

    writable = readable

    def readinto(self, buffer: Any) -> int:
        return self._moved(os.preadv(self._file, [buffer], self._position))

    def write(self, data: Any) -> int:
        return self._moved(os.pwrite(self._file, data, self._position))

    def _moved(self, size: int) -> int:
        self._position += size
        return size
