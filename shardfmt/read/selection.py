"""`Selection`: a set of a dataset's samples, in at most about one bit a sample."""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardfmt.format.arrays import Array, Flags, Ints, offsets_of

_SHIFT = 10
PAGE = 1 << _SHIFT
"""The samples of a page. Saved states hold digests that depend on it."""

_PAGE_BYTES = PAGE // 8
_EMPTY, _FULL, _FIRST_MIXED = range(3)
_UNIFORM = np.repeat(np.array([[0], [255]], np.uint8), _PAGE_BYTES, axis=1)
_PAGES_AT_ONCE = 4096
_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@dataclass(frozen=True, eq=False)
class Selection:
    """Stored positions, as a bitmap that is cut into pages.

    All full pages share one line of bits, and so do all empty ones. So a range, or a billion
    samples but for a few, takes 4 MB. A set has only one form, whichever way it was made.
    """

    lines: Array
    """For each page up to the last that holds a sample, its line of `bits`."""
    bits: Array
    """An empty line, a full one, and then one for each other page."""

    @classmethod
    def first(cls, count: int) -> "Selection":
        """The positions below `count`."""
        lines = np.full(count // PAGE + 1, _FULL, np.int32)
        return _tidy(lines, np.array([count // PAGE]), _packed(np.arange(PAGE) < count % PAGE))

    @classmethod
    def of_positions(cls, positions: Ints) -> "Selection":
        pages, line = np.unique(positions >> _SHIFT, return_inverse=True)
        bits, within = np.zeros((len(pages), _PAGE_BYTES), np.uint8), positions & (PAGE - 1)
        np.bitwise_or.at(bits, (line, within >> 3), (1 << (within & 7)).astype(np.uint8))
        return _tidy(np.full(pages.max(initial=-1) + 1, _EMPTY, np.int32), pages, bits)

    @classmethod
    def of_flags(cls, parts: Iterable[Flags]) -> "Selection":
        """From a flag for each sample, in parts of any sizes."""
        packed, rest = [], np.zeros(0, bool)
        for part in parts:
            flags = np.concatenate([rest, part])
            whole = len(flags) - len(flags) % PAGE
            packed.append(_packed(flags[:whole]))
            rest = flags[whole:]
        bits = np.concatenate([*packed, _packed(np.pad(rest, (0, PAGE - len(rest))))])
        packed.clear()
        return _tidy(np.zeros(len(bits), np.int32), np.arange(len(bits)), bits)

    @property
    def count(self) -> int:
        return int(self._before[-1])

    @functools.cached_property
    def digest(self) -> str:
        """A name for the set. It does not depend on how many samples the dataset has."""
        hashed = hashlib.blake2b(b"%d " % len(self.lines), digest_size=16)
        hashed.update(np.minimum(self.lines, _FIRST_MIXED).astype(np.uint8).data)
        hashed.update(self.bits.data)
        return hashed.hexdigest()

    def contains(self, indices: Ints) -> Flags:
        places = self._lines_of(indices >> _SHIFT).astype(np.int64)
        places <<= _SHIFT
        places |= indices & (PAGE - 1)
        octets = self.bits.ravel().take(places >> 3)
        found: Flags = (octets >> (places.astype(np.uint8) & 7) & 1).view(bool)
        return found

    def flags(self, start: int, stop: int) -> Flags:
        """`contains` for a range of positions, which is many times as fast."""
        first = start >> _SHIFT
        flags = self._unpacked(np.arange(first, -(-stop // PAGE))).ravel()
        return flags[start - first * PAGE : stop - first * PAGE]

    def before(self, indices: Ints) -> Ints:
        """How many selected samples lie before each of these stored positions."""
        pages = np.minimum(indices >> _SHIFT, len(self.lines))
        counts: Ints = self._before[pages]
        for some, distinct, line in _by_page(pages):
            flags = self._unpacked(distinct)
            earlier = flags.cumsum(axis=1, dtype=np.int16) - flags
            counts[some] += earlier[line, indices[some] & (PAGE - 1)]
        return counts

    def positions(self, numbers: Ints) -> Ints:
        """The stored positions of the selected samples with these numbers, counted from 0."""
        pages = self._before.searchsorted(numbers, side="right") - 1
        found: Ints = pages << _SHIFT
        for some, distinct, line in _by_page(pages):
            firsts = offsets_of(self._before[distinct + 1] - self._before[distinct])
            nth = firsts[line] + numbers[some] - self._before[pages[some]]
            found[some] += np.flatnonzero(self._unpacked(distinct))[nth] & (PAGE - 1)
        return found

    def __and__(self, other: "Selection") -> "Selection":
        return self._common(other._lines_of(np.arange(len(self.lines))), other.bits)

    def __sub__(self, other: "Selection") -> "Selection":
        return self._common(other._lines_of(np.arange(len(self.lines))), ~other.bits)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lines, self.bits)

    @functools.cached_property
    def _before(self) -> Ints:
        """The samples before each page, and then their total."""
        starts = range(0, len(self.bits), _PAGES_AT_ONCE)
        parts = (_ONES_IN_BYTE[self.bits[start : start + _PAGES_AT_ONCE]] for start in starts)
        ones = np.concatenate([part.sum(axis=1, dtype=np.int16) for part in parts])
        return offsets_of(ones[self.lines])

    @functools.cached_property
    def _padded_lines(self) -> Array:
        """`lines`, and an empty one that stands for all further pages."""
        return np.pad(self.lines, (0, 1), constant_values=_EMPTY)

    def _lines_of(self, pages: Ints) -> Array:
        lines: Array = self._padded_lines.take(pages, mode="clip")
        return lines

    def _unpacked(self, pages: Ints) -> Flags:
        return np.unpackbits(self.bits[self._lines_of(pages)], axis=1, bitorder="little").view(bool)

    def _common(self, lines: Array, bits: Array) -> "Selection":
        """Our samples that are also in `bits`, of which `lines` has a line for each page."""
        is_full = (bits.min(axis=1) == 255)[lines] & (self.lines == _FULL)
        is_empty = (bits.max(axis=1) == 0)[lines] | (self.lines == _EMPTY)
        pages = np.flatnonzero(~(is_full | is_empty))
        common = self.bits[self.lines[pages]]
        common &= bits[lines[pages]]
        return _tidy(np.where(is_full, _FULL, _EMPTY).astype(np.int32), pages, common)


def _packed(flags: Flags) -> Array:
    return np.packbits(flags, bitorder="little").reshape(-1, _PAGE_BYTES)


def _tidy(lines: Array, pages: Ints, bits: Array) -> Selection:
    """The one form of a set. `bits` are those of `pages`, and `lines` tells of the other pages."""
    is_full, is_empty = bits.min(axis=1) == 255, bits.max(axis=1) == 0
    is_mixed = ~(is_full | is_empty)
    lines[pages[is_full]], lines[pages[is_empty]] = _FULL, _EMPTY
    lines[pages[is_mixed]] = _FIRST_MIXED + np.arange(is_mixed.sum())
    used = len(lines) - int((lines[::-1] != _EMPTY).argmax()) if lines.any() else 0
    return Selection(lines[:used], np.concatenate([_UNIFORM, bits[is_mixed]]))


def _by_page(pages: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Places in `pages`, their distinct pages, and which of those each has; a few MB at a time."""
    order = np.argsort(pages, kind="stable")
    is_first = np.diff(pages[order], prepend=-1) != 0
    for some in np.split(order, np.flatnonzero(is_first)[_PAGES_AT_ONCE::_PAGES_AT_ONCE]):
        yield some, *np.unique(pages[some], return_inverse=True)
