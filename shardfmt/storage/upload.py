"""Uploading or syncing files on threads while the next ones are written."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import BinaryIO

from shardfmt.errors import StorageError
from shardfmt.storage.activity import Activity
from shardfmt.storage.background import Background
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.store import Draft

# With the one being written, a process has at most three files on local disk.
_IN_FLIGHT = 2
_ROOM = PerProcess(lambda: threading.Semaphore(_IN_FLIGHT))


def in_background(publish: Callable[[], object], clean_up: Callable[[], None]) -> Future[object]:
    """Start `publish` on a thread, once there is room for it."""
    room = _ROOM.get()
    room.acquire()

    def run() -> object:
        try:
            return publish()
        finally:
            clean_up()
            room.release()

    return Background("upload", Activity()).submit(run)


class Uploads:
    """Files that are still on their way. A commit must wait for them."""

    def __init__(self) -> None:
        self._running: list[Future[object]] = []

    def add(self, upload: Future[object] | None) -> None:
        """An earlier one that has failed raises its error here."""
        for earlier in [each for each in self._running if each.done()]:
            earlier.result()
            self._running.remove(earlier)
        if upload:
            self._running.append(upload)

    def wait(self) -> None:
        for upload in self._running:
            upload.result()


class SpooledDraft(Draft):
    """A draft that awaits its upload in a nameless file, so that a kill leaves nothing behind."""

    def __init__(self, upload: Callable[[str, BinaryIO], object]) -> None:
        self._upload, self._activity = upload, Activity()
        self._is_uploading = False
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while view:
                view = view[self._file.write(view) :]
        except OSError as error:
            raise _no_room(error) from None

    def publish(self, name: str) -> Future[object]:
        self._is_uploading = True
        return in_background(
            lambda: self._activity.run(self._upload, name, self._file), self._file.close
        )

    def discard(self) -> None:
        self._activity.cancel()
        if not self._is_uploading:
            with suppress(OSError):
                self._file.close()


def _no_room(error: OSError) -> StorageError:
    return StorageError(
        f"Cannot keep a shard in the temporary folder until it is uploaded: {error.strerror}.\n"
        "Free some space there, or set TMPDIR."
    )
