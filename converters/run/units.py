"""Cutting the input into units, each of which one task converts.

The cuts depend on the sources and on what `map` returns, and never on the workers. So any number
of workers makes the same shards.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from shardfmt.converters.formats.generators import Generated
from shardfmt.converters.rerun.input_hash import Stretch
from shardfmt.converters.source import Inputs, Piece, Source

# A unit ends its last shard, so small units make small shards, and large ones leave cores idle.
_SMALLEST_UNIT, _LARGEST_UNIT, _UNITS = 8 * 2**20, 256 * 2**20, 128

# A unit is divided once `map` has made this many bytes from records that grew this many times.
_SLICE_SIZE, _LEAST_GROWTH = 16 * 2**20, 16


@dataclass(frozen=True)
class Unit:
    """Adjacent pieces of one split's sources. Its records are numbered from 0, across them all."""

    split: str
    pieces: list[tuple[Piece, float]]
    """Each with its size in bytes."""
    starts_mid_source: bool = False
    """If so, naming a record's place may cost a count of all the earlier lines of its file."""
    is_generated: bool = False
    """Whether a user's code makes its records, so that a second reading might give others."""
    stretches: Sequence[Stretch] = ()
    """Its share of hashing the input, which lies about where its pieces do."""
    most_slices: int = 0
    """Into how many slices it may be divided."""
    records: range | None = None
    """A slice converts only these."""

    @property
    def size(self) -> float:
        return sum(size for _, size in self.pieces)

    @property
    def name(self) -> str:
        """That of its first source."""
        return self.pieces[0][0].name

    def place_of(self, record: int) -> str:
        """Where a record came from. It reads the unit again, up to that record."""
        for piece, _ in self.pieces:
            for chunk in piece.read():
                if record < len(chunk.records):
                    return chunk.place(record)
                record -= len(chunk.records)
        return self.name

    def slices(self, cuts: Sequence[int], piece_lengths: Sequence[int]) -> list["Unit"]:
        """A unit for the records between each two cuts, given how many each piece has."""
        firsts = [0, *accumulate(piece_lengths)]
        slices = []
        for start, stop in pairwise(cuts):
            first, last = (bisect.bisect(firsts, record) - 1 for record in (start, stop - 1))
            records = range(start - firsts[first], stop - firsts[first])
            pieces = self.pieces[first : last + 1]
            slices.append(Unit(self.split, pieces, self.starts_mid_source, records=records))
        return slices


class Growth:
    """Decides whether `map` makes so much of a unit's records that several tasks should share them.

    A small file that names large ones is a single unit, and only running `map` can show its true
    size. So the unit's task stops early, and leaves the other records to slices of the unit.

    `map` still runs once for each record. Input that already makes over 64 units is not divided
    further, and neither are a builder's or a stream's units.
    """

    def __init__(self, unit: Unit) -> None:
        self._most_slices = unit.most_slices
        self._size = self._records = 0

    def add(self, records: int, size_before: float, size_after: int) -> None:
        if size_after >= _LEAST_GROWTH * size_before:
            self._size += size_after
            self._records += records

    @property
    def calls_for_slices(self) -> bool:
        return self._most_slices > 1 and self._size >= _SLICE_SIZE

    def cuts(self, start: int, stop: int) -> list[int]:
        """Where to cut the records that are left, if they grow as those so far have."""
        left = stop - start
        wanted = math.ceil(left * self._size / self._records / _SLICE_SIZE)
        count = max(1, min(wanted, left, self._most_slices))
        return sorted({start + left * number // count for number in range(count + 1)})


def cut_units(inputs: Inputs, stretches: Sequence[Stretch], has_map: bool) -> list[Unit]:
    units = [unit for split, sources in inputs.items() for unit in _units_of(split, sources)]
    ends = [len(stretches) * number // len(units) for number in range(len(units) + 1)]
    return [
        replace(
            unit,
            stretches=stretches[start:stop],
            most_slices=_UNITS // len(units) if has_map and not unit.is_generated else 0,
        )
        for unit, (start, stop) in zip(units, pairwise(ends), strict=True)
    ]


def _units_of(split: str, sources: list[Source]) -> list[Unit]:
    target = min(_LARGEST_UNIT, max(_SMALLEST_UNIT, sum(s.size for s in sources) // _UNITS))
    units: list[Unit] = []
    filled = 0.0
    for single in _single_pieces(split, sources, target):
        if units and not single.is_generated and filled + single.size <= target:
            units[-1].pieces.extend(single.pieces)
            filled += single.size
        else:
            units.append(single)
            filled = single.size
    return units


def _single_pieces(split: str, sources: list[Source], target: int) -> Iterator[Unit]:
    """A unit for each piece of at most about `target` bytes, or for each of a builder's units."""
    for source in sources:
        is_generated = isinstance(source, Generated)
        pieces = source.split(source.size if is_generated else max(1, -(-source.size // target)))
        for number, piece in enumerate(pieces):
            starts_mid_source = number > 0 and not is_generated
            yield Unit(split, [(piece, source.size / len(pieces))], starts_mid_source, is_generated)
