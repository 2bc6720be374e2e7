"""Handing rows from the main process to workers, and batches back.

torch's pipe costs several times as much as reading the data, and so does fresh shared memory for
each batch. A buffer here keeps its pages from one batch to the next, and lies outside /dev/shm,
which containers keep small. Only tensors of 8 MiB or more use /dev/shm, while it has ample room.

A message is always pickled before torch sees it. torch would do that on a thread that only prints
its errors, and the main process would wait for the lost message for ever.
"""

import mmap
import os
import pickle
import secrets
import shutil
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch

from shardfmt.batch.rows import spans
from shardfmt.format.arrays import Array

_BUFFER_SIZE = 2**40  # The file is sparse: only what is written takes memory.
# From this size, mapping a tensor costs the main process less than copying it out of a buffer.
_LARGE_TENSOR = 2**23
# So many such tensors must fit in /dev/shm, since other workers and ranks look at the same time.
_ROOM_FOR_TENSORS = 32

_BY_NAME: "weakref.WeakValueDictionary[str, SharedBuffers]" = weakref.WeakValueDictionary()


class SharedBuffers:
    """Numbered buffers in one file in memory. The main process lends each to one task at a time.

    Where the system has no such files, or no memory for them, messages take the pipe.
    """

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._file: int | None = None
        self._mapped: dict[int, memoryview] = {}
        _BY_NAME[self._name] = self
        with suppress(AttributeError, OSError):
            self._own(os.memfd_create("shardfmt-batches"))

    def put(self, buffer: int, message: Any) -> Any:
        """What to send in place of `message`. It arrives as the message."""
        # Large values are not copied here: they come as parts of their own.
        written: list[Any] = []
        _Pickler(SimpleNamespace(write=written.append), pickle.HIGHEST_PROTOCOL).dump(message)
        parts = [pickle.PickleBuffer(each).raw() for each in written]
        sizes = list(map(len, parts))
        try:
            memory = self._memory(buffer, sum(sizes))
        except OSError:
            return _Receipt(pickle.loads, (b"".join(parts),))
        for part, span in zip(parts, spans(sizes), strict=True):
            memory[span] = part
        return _Receipt(_take, (self._name, buffer, len(memory)))

    def _memory(self, buffer: int, size: int) -> memoryview:
        """The start of a buffer. It stays mapped, as copying is faster than a system call."""
        if self._file is None:
            raise OSError("There is no file in memory.")
        if len(self._mapped.get(buffer, b"")) < size:
            start, flags = buffer * _BUFFER_SIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE
            os.posix_fallocate(self._file, start, size)  # Or a lack of memory would kill us later.
            self._mapped[buffer] = memoryview(mmap.mmap(self._file, size, flags, offset=start))
        return self._mapped[buffer][:size]

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._name, "file": None if self._file is None else DupFd(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._name, self._file, self._mapped = state["name"], None, {}
        _BY_NAME.setdefault(self._name, self)
        if state["file"] is not None:
            self._own(state["file"].detach())

    def _own(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file)


@dataclass(frozen=True)
class _Receipt:
    """A call that gives a message. It runs on leaving the pipe, so that torch can pin batches."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _take(name: str, buffer: int, size: int) -> Any:
    buffers = _BY_NAME.get(name)
    if buffers is None:  # The pinning thread has outlived its loader.
        return None
    return pickle.loads(buffers._memory(buffer, size))


class _Pickler(ForkingPickler):
    """Writes ordinary tensors into the message, where torch would move each to /dev/shm."""

    def reducer_override(self, value: Any) -> Any:
        if not _is_ordinary_tensor(value) or _is_better_mapped(value):
            return NotImplemented
        dense = value.resolve_conj().resolve_neg()
        if not dense.is_contiguous():
            dense = dense.clone()  # It closes gaps, but keeps an order such as channels last.
        # As bytes, since NumPy lacks some of torch's types.
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _is_ordinary_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.requires_grad or value.is_nested or value.is_quantized) and value.nbytes > 0


def _is_better_mapped(tensor: torch.Tensor) -> bool:
    if tensor.nbytes < _LARGE_TENSOR:
        return False
    if tensor.is_shared() or not os.path.isdir("/dev/shm"):  # type: ignore[no-untyped-call]
        return True
    return shutil.disk_usage("/dev/shm").free > _ROOM_FOR_TENSORS * tensor.untyped_storage().size()


def _tensor(data: Array, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return torch.from_numpy(data).view(dtype).as_strided(shape, strides)
