"""What all stores across a network share: retries, seekable files and background uploads."""

import copy
import email.utils
import functools
import io
import re
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from shardfmt.errors import DamageError, StorageError
from shardfmt.storage import activity, retry
from shardfmt.storage.faults import Transient
from shardfmt.storage.store import Draft, Store
from shardfmt.storage.upload import SpooledDraft
from shardfmt.storage.watchdog import watched

_Result = TypeVar("_Result")
_Remote = TypeVar("_Remote", bound="RemoteStore")

_FIRST_READ, _LONGEST_READ = 2**18, 2**23


@dataclass(frozen=True)
class Reply:
    """What a server gave for a request of some bytes."""

    data: bytes
    total: int
    """The size of the whole file."""
    version: str | None = None
    """Changes when the file does, where the server tells."""
    modified: str | None = None
    """As an HTTP date."""


@dataclass
class Contact:
    """What a store and its subfolders' stores have learnt of their server."""

    has_answered: bool = False


class RemoteStore(Store):
    """The base of the stores across a network, which retries their requests.

    A subclass makes single attempts, and raises `Transient` for a fault that may pass.
    """

    is_remote = True

    def __init__(self, location: str, path: str) -> None:
        self.location, self._path = location, path.rstrip("/")
        self._contact = Contact()

    @abstractmethod
    def _get(self, name: str, start: int, size: int | None) -> Reply: ...

    @abstractmethod
    def _put(self, name: str, body: BinaryIO, only_new: bool) -> bool:
        """False if `only_new` is set and the name is taken."""

    @abstractmethod
    def _delete(self, name: str) -> None: ...

    def child(self: _Remote, name: str) -> _Remote:
        child = copy.copy(self)
        child.location, child._path = self.locate(name), self._key(name).rstrip("/")
        return child

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        return b"" if size == 0 else self.get(name, start, size).data

    def get(self, name: str, start: int, size: int | None) -> Reply:
        return self._retried("read", name, lambda: self._get(name, start, size))

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self, name))

    def size(self, name: str) -> int:
        # Not a HEAD request: its errors have no body to say what is wrong.
        return self.get(name, 0, 1).total

    def modified(self, name: str) -> float | None:
        date = email.utils.parsedate_tz(self.get(name, 0, 1).modified)
        return None if date is None else email.utils.mktime_tz(date)

    def put(self, name: str, data: bytes) -> None:
        self._upload(name, io.BytesIO(data))

    def create(self, name: str, data: bytes) -> bool:
        return self._upload(name, io.BytesIO(data), only_new=True)

    def draft(self, folder: str = "") -> Draft:
        return SpooledDraft(self._upload)

    def delete(self, name: str) -> None:
        self._retried("delete", name, lambda: self._delete(name))

    def rereading(self, name: str, read: Callable[[], _Result]) -> _Result:
        # Other faults may use up the time within one attempt, so a few are made in any case.
        return retry.retry(read, DamageError, retry.short_patience, self.locate(name), 6)

    def _key(self, name: str) -> str:
        return f"{self._path}/{name}" if self._path and name else self._path or name

    def _upload(self, name: str, body: BinaryIO, only_new: bool = False) -> bool:
        def attempt() -> bool:
            body.seek(0)
            return self._put(name, body, only_new)

        return self._retried("write", name, attempt)

    def _retried(self, action: str, name: str, attempt: Callable[[], _Result]) -> _Result:
        def counted() -> _Result:
            activity.current().count(requests=1)
            result = attempt()
            self._contact.has_answered = True
            return result

        return self._patiently(action, name, counted)

    def _patiently(self, action: str, name: str, attempt: Callable[[], _Result]) -> _Result:
        @functools.cache
        def first_attempt_seconds() -> float:
            return time.monotonic() - start

        def seconds() -> float:
            if self._contact.has_answered:
                return retry.patience()
            # Counted from the first failure, or else a single time-out would use it all up.
            return min(retry.patience(), first_attempt_seconds() + retry.short_patience())

        place, start = self.locate(name), time.monotonic()
        try:
            return retry.retry(attempt, Transient, seconds, place)
        except Transient as error:
            raise error.given_up(f"Cannot {action} {place}", time.monotonic() - start) from None


def range_header(start: int, size: int | None) -> str | None:
    if size is None:
        return f"bytes={start}-" if start else None
    return f"bytes={start}-{start + size - 1}"


def read_reply(body: Any, headers: Any, start: int, size: int | None) -> Reply:
    """The bytes that were asked for, from urllib3's response to a GET with `range_header`."""
    span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
    if span:
        first, end, total = int(span[1]), int(span[2]) + 1, int(span[3])
    else:  # The server sends the whole file, perhaps because it ignores ranges.
        first, end = 0, int(headers.get("content-length", -1))
        total = end
    stop = end if size is None or end < 0 else min(end, start + size)
    if first > start or (span and stop < (total if size is None else min(total, start + size))):
        raise Transient("the server sent another range than the one asked for")
    # One long read holds the GIL far less than many short ones, but needs a watchdog.
    allowance = retry.transfer_seconds(stop - first) if stop >= 0 else retry.patience()
    with watched(allowance, functools.partial(_interrupt, body)) as watch:
        position = first
        while position < start and (skipped := body.read(min(_LONGEST_READ, start - position))):
            position += len(skipped)
        data = body.read(None if stop == end else max(0, stop - position))
    position += len(data)
    if watch.is_late or position < stop:
        raise Transient("the reply was cut short, or came too slowly")
    total = position if total < 0 else total
    return Reply(data[:size], total, headers.get("etag"), headers.get("last-modified"))


def _interrupt(body: Any) -> None:
    with suppress(OSError, RuntimeError, ValueError):  # It may have ended just now.
        body.shutdown()


class _RemoteFile(io.RawIOBase):
    """Reads by ranges, which grow for as long as the reading is sequential."""

    def __init__(self, store: RemoteStore, name: str) -> None:
        self._store, self._name = store, name
        self._first = store.get(name, 0, 1)
        self._position = self._held_start = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._first.total)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        skip = self._position - self._held_start
        if not 0 <= skip < len(self._held) and self._position < self._first.total:
            ahead = min(_LONGEST_READ, 2 * len(self._held)) if skip == len(self._held) else 0
            reply = self._store.get(
                self._name, self._position, max(len(buffer), _FIRST_READ, ahead)
            )
            if (reply.total, reply.version) != (self._first.total, self._first.version):
                place = self._store.locate(self._name)
                raise StorageError(f"{place} changed while it was being read. Run again.")
            self._held, self._held_start, skip = memoryview(reply.data), self._position, 0
        data = self._held[skip : skip + len(buffer)]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)
