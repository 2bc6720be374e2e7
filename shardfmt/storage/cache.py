"""A bounded cache of downloaded bytes, shared by any number of processes.

Nothing in it is trusted: every read is checked by the caller's checksum, so a file that a kill
left half-written is just a miss. Locks are `flock`s, which end with the process that holds them.
"""

import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.storage import activity
from shardfmt.storage.store import Check

_LIMIT, _LIMIT_SETTING = "100GB", "SHARDFMT_CACHE_LIMIT"
_FOLDER = "shardfmt-ranges-1"
_ENTRY = re.compile(r"[0-9a-f]{32}\.range")
_PAGE = 4096
_KEPT_ON_EVICTION = 0.9  # Evicting takes a scan of the folder, so it makes room for many entries.
_LONGEST_WAIT = 20  # Seconds. A process that holds a lock for longer may be stopped.
_LOG = logging.getLogger("shardfmt")


class Cache:
    """Where to keep what is downloaded, and how much. Local datasets never go through it.

    Args:
        directory: By default `SHARDFMT_CACHE_DIR`, or else the user's cache folder.
        limit: The most bytes to keep. The entries that were used longest ago go first.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, limit: int | str = _LIMIT
    ) -> None:
        directory = directory or os.environ.get("SHARDFMT_CACHE_DIR")
        self._is_private = not directory
        directory = directory or platformdirs.user_cache_dir("shardfmt")
        if "://" in os.fspath(directory):
            raise UsageError("A cache must be a local folder, not a URL.")
        self.directory = Path(os.path.expanduser(directory)).absolute()
        self.limit = options.byte_size("limit", limit)
        self._folder = self.directory / _FOLDER
        self._has_warned = False

    def __repr__(self) -> str:
        return f"Cache({str(self.directory)!r}, limit={self.limit})"

    def _has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.range"

    def _get(self, key: str, check: Check, download: Callable[[], bytes]) -> bytes:
        """The bytes under `key`. Of all who want them at once, one downloads and the rest wait."""
        path = self._path(key)
        if (data := _hit(path, check)) is not None:
            return data
        with ExitStack() as stack:
            try:
                self.directory.mkdir(0o700 if self._is_private else 0o777, True, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
                entry = stack.enter_context(_locked(path))
            except OSError as error:
                self._warn(error)
                return download()
            if (data := _hit(path, check)) is not None:
                return data
            is_kept = False
            try:
                data = download()
                is_kept = self._keep(entry, data)
                return data
            finally:
                if not is_kept:
                    with suppress(OSError):
                        path.unlink()

    def _keep(self, entry: int, data: bytes) -> bool:
        try:
            with self._ledger() as ledger:
                if not self._make_room(ledger, _pages(len(data))):
                    return False
                os.ftruncate(entry, len(data))  # From now on a scan counts it in full.
            return os.pwrite(entry, data, 0) == len(data)
        except OSError as error:
            self._warn(error)
            return False

    def _make_room(self, ledger: int, size: int) -> bool:
        """The ledger is raised before a write and lowered after a delete, so a kill can only
        leave it too high, which the next scan corrects."""
        text = os.pread(ledger, 20, 0)
        used = int(text) if len(text) == 20 and text.isdigit() else self._evict(self.limit)
        disk = shutil.disk_usage(self._folder)
        spare = disk.free - min(disk.total // 20, 5 * 10**9)  # Checkpoints need the disk more.
        overhead = self._folder.stat().st_size + 3 * _PAGE  # The ledger, and folders that grow.
        limit = min(self.limit - overhead, used + spare)
        if used and used + size > limit and (size <= limit or used > limit):
            used = self._evict(int(limit * _KEPT_ON_EVICTION) - size)
        fits = used + size <= limit
        os.pwrite(ledger, b"%020d" % (used + size * fits), 0)
        return fits

    def _evict(self, keep: int) -> int:
        """Delete the oldest entries until `keep` bytes are left, and return how many are."""
        entries = self._entries()
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= keep:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _entries(self) -> list[tuple[float, int, str]]:
        """The time of last use, the size and the path of each file that the cache made."""
        entries = []
        with suppress(FileNotFoundError), os.scandir(self._folder) as listing:
            for file in listing:
                if _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        entries.append((status.st_mtime, _pages(status.st_size), file.path))
        return entries

    def _clear(self) -> None:
        if not self._folder.is_dir():
            return
        try:
            with self._ledger() as ledger:
                os.pwrite(ledger, b"%020d" % self._evict(-1), 0)
        except OSError:  # Without its lock the ledger stays too high, which does no harm.
            self._evict(-1)

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        with _locked(self._folder / "ledger") as ledger:
            yield ledger

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _LOG.warning(
                "Cannot write to the cache in %s: %s. Reading goes on without it.",
                self.directory,
                error.strerror or error,
            )


CacheOption = Cache | str | os.PathLike[str] | bool | None


def chosen_cache(option: CacheOption) -> Cache | None:
    """From a user's `cache=`."""
    if option is None or option is True:
        return Cache(
            limit=options.byte_size(_LIMIT_SETTING, os.environ.get(_LIMIT_SETTING) or _LIMIT)
        )
    if isinstance(option, str | os.PathLike):
        return Cache(option)
    if option is False or isinstance(option, Cache):
        return option or None
    raise UsageError(f"cache must be a Cache, a folder, None or False, not {option!r}.")


def _hit(path: Path, check: Check) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if not check(data):
        return None
    with suppress(OSError):
        os.utime(path)
    activity.current().count(cache_hits=1)
    return data


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        deadline, pause = time.monotonic() + _LONGEST_WAIT, 0.001
        while True:
            with suppress(BlockingIOError):
                _lock(descriptor, path)
                break
            if time.monotonic() > deadline:
                raise TimeoutError("another process holds its lock")
            activity.current().pause(pause)
            pause = min(2 * pause, 0.02)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it to forked children.
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError as error:
        # This disk has no locks, as on some Lustre and NFS mounts. The file was made for nothing.
        if not os.fstat(descriptor).st_size:
            path.unlink(missing_ok=True)
        raise OSError(error.errno, f"its files cannot be locked ({error.strerror})") from None


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
