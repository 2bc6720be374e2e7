"""Shared memory in which loader workers hand over their batches.

torch's pipe costs several times as much as reading the data, and so does fresh shared memory for
each batch. A tray keeps its pages from one batch to the next.
"""

import io
import os
import pickle
import secrets
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import torch

_TRAY_SIZE = 2**40  # The file is sparse: only what is written takes memory.

_MADE_HERE: "weakref.WeakValueDictionary[str, Trays]" = weakref.WeakValueDictionary()


class Trays:
    """Numbered trays in one file in memory. The main process lends each to one worker at a time.

    Where the system has no such files, batches stay as they are and take the pipe.
    """

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._file: int | None = None
        _MADE_HERE[self._name] = self
        with suppress(AttributeError, OSError):
            self._own(os.memfd_create("shardfmt-trays"))

    def put(self, tray: int, batches: list[Any]) -> Any:
        """What to send in place of batches of stored values. It arrives as those batches."""
        if self._file is not None:
            with suppress(OSError), io.BufferedWriter(_Tray(self._file, tray)) as out:
                _Pickler(out, pickle.HIGHEST_PROTOCOL).dump(batches)
                out.flush()
                return _Ticket(self._name, tray)
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._name, "file": None if self._file is None else DupFd(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._name, self._file = state["name"], None
        if state["file"] is not None:
            self._own(state["file"].detach())

    def _own(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)


@dataclass(frozen=True)
class _Ticket:
    """It is exchanged as it leaves the pipe, so that torch can still pin the batches."""

    trays: str
    tray: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _take, (self.trays, self.tray)


def _take(name: str, tray: int) -> Any:
    trays = _MADE_HERE.get(name)
    if trays is None or trays._file is None:  # The pinning thread has outlived its loader.
        return []
    return pickle.load(io.BufferedReader(_Tray(trays._file, tray)))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:  # Its own way would run `torch.save` for each.
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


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
