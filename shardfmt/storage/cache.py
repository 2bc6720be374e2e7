"""A bounded cache of downloaded bytes, shared by any number of processes.

Nothing in it is trusted: every read is checked by the caller's checksum, so a file that a kill
left half-written is just a miss. Locks are `flock`s, which end with the process that holds them.

Blocks are too small for a file each. So an entry stands for 2 MiB of a remote file, and has holes
where nothing has been downloaded yet. A hole fails its checksum like any other miss.
"""

import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import platformdirs
import xxhash

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.storage import activity
from shardfmt.storage.store import Check

_LIMIT, _LIMIT_SETTING = "100GB", "SHARDFMT_CACHE_LIMIT"
_FOLDER = "shardfmt-ranges-1"
_ENTRY = re.compile(r"[0-9a-f]{32}(\.range|-\d+\.lock)")
_ENTRY_SPAN = 2**21
_PAGE = 4096
_KEPT_ON_EVICTION = 0.9  # Evicting takes a scan of the folder, so it makes room for many entries.
_LONGEST_WAIT = 20  # Seconds. A process that holds a lock for longer may be stopped.
_LOG = logging.getLogger("shardfmt")


class Piece(NamedTuple):
    """Some bytes of an entry, or without a `size` all of them, and their check."""

    key: str
    start: int
    size: int | None
    check: Check

    @classmethod
    def of(cls, file: str, offset: int, size: int | None, check: Check) -> "Piece":
        """Files are named by their content, so the key is right for any copy of any dataset."""
        entry, start = divmod(offset, _ENTRY_SPAN)
        name = f"{file} {'whole' if size is None else entry}"
        return cls(xxhash.xxh3_128_hexdigest(name.encode()), start, size, check)


class Cache:
    """A folder on a local disk that keeps what is downloaded from remote datasets.

    Pass one as `cache=` to choose its place or size. Any number of processes and datasets can share
    it, and it needs no clean-up. Local datasets never go through it.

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
        self._is_keeping = True
        """Whether the last download was kept. If not, there is no point in fetching far ahead."""

    def __repr__(self) -> str:
        return f"Cache({str(self.directory)!r}, limit={self.limit})"

    def _held(self, pieces: Sequence[Piece]) -> list[bytes | None]:
        """Each piece's bytes, or None where it is missing."""
        entries = groupby(pieces, lambda piece: piece.key)
        return [data for key, own in entries for data in _read(self._path(key), list(own))]

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}.range"

    def _get(self, key: str, check: Check, download: Callable[[], bytes]) -> bytes:
        """The bytes under `key`. Of all who want them at once, one downloads and the rest wait."""
        return self._get_all([Piece(key, 0, None, check)], lambda _: [download()])[0]

    def _get_all(
        self,
        pieces: Sequence[Piece],
        download: Callable[[list[int]], list[bytes]],
    ) -> list[bytes]:
        """The same for several pieces. `download` is given the numbers of the missing ones."""
        found: dict[int, bytes] = {}

        def look() -> list[int]:
            wanted = [number for number in range(len(pieces)) if number not in found]
            held = zip(wanted, self._held([pieces[number] for number in wanted]), strict=True)
            found.update((number, data) for number, data in held if data is not None)
            return [number for number in wanted if number not in found]

        if missing := look():
            with self._turn(pieces[missing[0]]) as can_write:
                if missing := look():
                    found.update(zip(missing, download(missing), strict=True))
                    new = [(pieces[number], found[number]) for number in missing]
                    self._is_keeping = can_write and self._keep(new)
        if hits := len(pieces) - len(missing):
            activity.current().count(cache_hits=hits)
        return [found[number] for number in range(len(pieces))]

    @contextmanager
    def _turn(self, piece: Piece) -> Iterator[bool]:
        """Wait for whoever is downloading `piece`. It gives whether the cache can be written."""
        path = self._folder / f"{piece.key}-{piece.start}.lock"
        with ExitStack() as stack:
            try:
                self.directory.mkdir(0o700 if self._is_private else 0o777, True, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
                stack.enter_context(_locked(path))
                stack.callback(_remove, path)
                can_write = True
            except OSError as error:
                self._warn(error)
                can_write = False
            yield can_write

    def _keep(self, new: list[tuple[Piece, bytes]]) -> bool:
        writes = [(piece, b"".join(parts)) for piece, parts in _adjacent(new)]
        size = sum(_pages(piece.start % _PAGE + len(data)) for piece, data in writes)
        try:
            with self._ledger() as ledger:  # It stays locked, so that a scan misses no write.
                fits = self._make_room(ledger, size)
                return fits and all(_write(self._path(p.key), p, data) for p, data in writes)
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
                        size = min(_pages(status.st_size), 512 * status.st_blocks)
                        entries.append((status.st_mtime, size, file.path))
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


def _read(path: str, pieces: list[Piece]) -> list[bytes | None]:
    """Some ascending pieces of one entry, in one read; None for each that fails its check."""
    start, last = pieces[0].start, pieces[-1]
    try:
        entry = os.open(path, os.O_RDONLY)
        try:
            stop = os.fstat(entry).st_size if last.size is None else last.start + last.size
            data = os.pread(entry, stop - start, start)
            with suppress(OSError):
                os.utime(entry)
        finally:
            os.close(entry)
    except OSError:
        return [None] * len(pieces)
    parts = (data[p.start - start : p.size and p.start - start + p.size] for p in pieces)
    return [part if p.check(part) else None for p, part in zip(pieces, parts, strict=True)]


def _adjacent(new: list[tuple[Piece, bytes]]) -> list[tuple[Piece, list[bytes]]]:
    """Pieces that follow each other in one entry, as the first of them and the bytes of all."""
    joined: list[tuple[Piece, list[bytes]]] = []
    end = None
    for piece, data in new:
        if (piece.key, piece.start) != end:
            joined.append((piece, []))
        joined[-1][1].append(data)
        end = piece.key, piece.start + len(data)
    return joined


def _write(path: str, piece: Piece, data: bytes) -> bool:
    replace = os.O_TRUNC if piece.size is None else 0
    entry = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | replace, 0o666)
    try:
        return os.pwrite(entry, data, piece.start) == len(data)
    finally:
        os.close(entry)


def _remove(lock: Path) -> None:
    """Those who wait for it find the bytes in the cache, and later ones need no lock."""
    with suppress(OSError):
        lock.unlink()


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
