"""Checked ranges of a dataset's files, from its store or from the cache."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import zstandard

from shardfmt.errors import NotFoundError
from shardfmt.format.checksums import checksum, digest
from shardfmt.format.manifest import digest_of
from shardfmt.storage import activity
from shardfmt.storage.ahead import SMALL_IN_FLIGHT, map_ahead
from shardfmt.storage.cache import Cache, Piece
from shardfmt.storage.store import Store

_SHORT_GAP = 4 * 1024  # Such as the header between two values.
_LONG_GAP = 32 * 1024
_LARGEST_REQUEST = 4 * 2**20
_COUNTED_AT_ONCE = 2**20


class Range(NamedTuple):
    """Some bytes of a file, and their checksum."""

    file: str
    offset: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Files:
    """A dataset's files. No byte leaves here unchecked."""

    store: Store
    cache: Cache | None

    def whole(self, file: str) -> bytes:
        piece = Piece.of(file, 0, None, lambda data: digest(data) == digest_of(file))
        download = partial(self.store.read_checked, file, piece.check)
        return self.cache._get(piece.key, piece.check, download) if self.cache else download()

    def read(self, wanted: Range, at_hand: bytes | None = None) -> bytes:
        """The checked bytes of a range. If `at_hand` matches its checksum, no request is made."""

        def download(_: object) -> list[bytes]:
            if at_hand is not None and checksum(at_hand) == wanted.checksum:
                return [at_hand]
            return self._request([wanted])

        return (self.cache._get_all([_piece(wanted)], download) if self.cache else download([]))[0]

    def read_each(self, ranges: Iterable[Range]) -> Generator[bytes, None, None]:
        """`read` for each range. A remote store is asked for many at a time, neighbours as one."""
        return self._read_remote(ranges) if self.store.is_remote else self._read_local(list(ranges))

    def read_small(self, ranges: Iterable[Range]) -> list[bytes]:
        """Like `read_each` for tiny ranges, where reading across a gap beats a request."""
        groups = list(neighbours(ranges, _LONG_GAP))
        read = partial(self.read_together, gap=_LONG_GAP)
        on_threads = self.store.is_remote and len(groups) > 1
        found = map_ahead(read, groups, on_threads, in_flight=SMALL_IN_FLIGHT)
        return [data for group in found for data in group]

    def read_together(self, group: Sequence[Range], gap: int = _SHORT_GAP) -> list[bytes]:
        """Read neighbouring ranges in one request, unless the cache has some in the middle."""

        def download(missing: Iterable[int]) -> list[bytes]:
            requests = neighbours((group[number] for number in missing), gap)
            return [data for request in requests for data in self._request(request)]

        if self.cache is None:
            return download(range(len(group)))
        return self.cache._get_all(list(map(_piece, group)), download)

    def cached(self, group: Sequence[Range]) -> list[bytes] | None:
        """Neighbours from the cache, if it has them all. It counts no hits."""
        held = self.cache._held(list(map(_piece, group))) if self.cache else [None]
        found = [data for data in held if data is not None]
        return found if len(found) == len(held) else None

    @contextmanager
    def decoding(self, file: str) -> Iterator[None]:
        """Report a failure to decode as damage: bytes can match their checksum and be wrong."""
        try:
            yield
        except (pa.ArrowException, zstandard.ZstdError, LookupError, OSError, ValueError) as error:
            raise self.store.damage(file, f"does not follow the format ({error})") from None

    def _read_remote(self, ranges: Iterable[Range]) -> Generator[bytes, None, None]:
        groups = map_ahead(self.read_together, neighbours(ranges), True, in_flight=SMALL_IN_FLIGHT)
        with closing(groups):
            for group in groups:
                yield from group

    def _read_local(self, ranges: Sequence[Range]) -> Generator[bytes, None, None]:
        """Each read empties the CPU's cache, so little else is done between two of them."""
        count, uncounted = activity.current().count, 0
        with closing(self.store.read_ranges([each[:3] for each in ranges])) as found:
            for left, each in zip(reversed(range(len(ranges))), ranges, strict=True):
                try:
                    data = next(found)
                except NotFoundError:
                    raise self.store.damage(each.file, "is missing") from None
                if (uncounted := uncounted + len(data)) >= _COUNTED_AT_ONCE or not left:
                    count(bytes_fetched=uncounted)
                    uncounted = 0
                yield data if checksum(data) == each.checksum else self.read(each)

    def _request(self, group: Sequence[Range]) -> list[bytes]:
        start, end = group[0].offset, group[-1].offset + group[-1].size
        parts: list[bytes] = []

        def check(data: bytes) -> bool:
            parts[:] = (data[at - start : at - start + size] for _, at, size, _ in group)
            return list(map(checksum, parts)) == [each.checksum for each in group]

        self.store.read_checked(group[0].file, check, start, end - start)
        return parts


def neighbours(ranges: Iterable[Range], gap: int = _SHORT_GAP) -> Iterator[list[Range]]:
    """Ranges that follow each other in one file, at most `gap` bytes apart."""
    group: list[Range] = []
    for each in ranges:
        if group and not (
            each.file == group[0].file
            and 0 <= each.offset - group[-1].offset - group[-1].size <= gap
            and each.offset + each.size - group[0].offset <= _LARGEST_REQUEST
        ):
            yield group
            group = []
        group.append(each)
    if group:
        yield group


def _piece(wanted: Range) -> Piece:
    file, offset, size, expected = wanted
    return Piece.of(file, offset, size, lambda data: checksum(data) == expected)
