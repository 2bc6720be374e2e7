"""Uploading files on threads while the next ones are written."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO

from shardfmt.errors import StorageError
from shardfmt.storage.activity import Activity
from shardfmt.storage.per_process import PerProcess
from shardfmt.storage.store import Draft

# With the one being written, a process has at most three files on local disk.
_IN_FLIGHT = 2
_ROOM = PerProcess(lambda: threading.Semaphore(_IN_FLIGHT))


class SpooledDraft(Draft):
    """Waits in a temporary file without a name, so that even a kill leaves nothing behind."""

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
        room = _ROOM.get()
        room.acquire()
        self._is_uploading = True

        def finish(_: object) -> None:
            self._file.close()
            room.release()

        thread = ThreadPoolExecutor(1, "shardfmt-upload")
        upload = thread.submit(self._activity.run, self._upload, name, self._file)
        upload.add_done_callback(finish)
        thread.shutdown(wait=False)
        return upload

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
