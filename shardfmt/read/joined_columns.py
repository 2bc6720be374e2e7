"""What a join knows without reading samples: which belong together, and its lists' lengths."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardfmt.format import class_labels
from shardfmt.format.arrays import Array, Ints, offsets_of
from shardfmt.format.checksums import digest
from shardfmt.format.combine import common_declared, common_tokenizer
from shardfmt.format.manifest import Lengths, Manifest
from shardfmt.read.reader import Reader
from shardfmt.read.selection import Selection


@dataclass(frozen=True)
class Pairing:
    """How a selection lines up with a dataset that has just its samples: in order, one to one."""

    ours: Selection
    theirs: Selection

    def of(self, indices: Ints) -> tuple[Ints, Ints]:
        """The places in `indices` of the selected samples, and their positions in the other."""
        places = np.flatnonzero(self.ours.contains(indices))
        return places, self.theirs.positions(self.ours.before(indices[places]))


class JoinedLengths(Lengths, frozen=True):
    """A manifest's entry of lengths, made up for a join.

    Its digests name no files, but are equal where two columns have equal lengths.
    """

    first_sample: int


class JoinedColumns:
    """The columns of `first`, and the `added` ones of `second`.

    Without a `pairing`, a sample has the same stored position in both. With one, the samples that
    are not selected have no added values. They count as nulls, but for the `mirrors`.

    Attributes:
        mirrors: For each added list that is as long as one of `first` in all selected samples, the
            name of that one. In the other samples it counts as equally many zeros, because a
            layout pairs a column with its tokens only if their lengths agree in all stored samples.
    """

    def __init__(
        self, first: Reader, second: Reader, added: tuple[str, ...], pairing: Pairing | None
    ) -> None:
        self._first, self._second = first.without_tables(), second.without_tables()
        self.added, self.pairing = added, pairing
        self._lists = {name: each for name, each in second.manifest.lists.items() if name in added}
        self.mirrors = self._find_mirrors(pairing) if pairing else {}
        fields = [*first.schema, *map(second.schema.field, added)]
        self._fields = {
            "schema": pa.schema(fields, first.schema.metadata).serialize().to_pybytes(),
            **self._about_tokens(),
            **self._about_lists(),
        }

    def manifest_led_by(self, leader: Reader) -> Manifest:
        first, second = (class_labels.of(each.manifest) for each in (self._first, self._second))
        classes = {**first, **{name: second[name] for name in self.added if name in second}}
        notes = leader.manifest.made_with | ({class_labels.KEY: classes} if classes else {})
        return replace(leader.manifest, made_with=notes, **self._fields)

    def lengths(self, column: str, rows: range) -> Array:
        """The lengths of a column's lists in some stored samples."""
        if column not in self.added:
            return _lengths_of(self._first, column, rows)
        if column in self.mirrors:
            return _lengths_of(self._first, self.mirrors[column], rows)
        return self._added_lengths(column, rows)

    def _added_lengths(self, column: str, rows: range) -> Array:
        if self.pairing is None:
            return _lengths_of(self._second, column, rows)
        places, positions = self.pairing.of(np.arange(rows.start, rows.stop))
        lengths = np.zeros(len(rows), np.min_scalar_type(self._second.longest(column)))
        if len(places):
            theirs = _lengths_of(self._second, column, range(positions[0], positions[-1] + 1))
            lengths[places] = theirs[positions - positions[0]]
        return lengths

    def _find_mirrors(self, pairing: Pairing) -> dict[str, str]:
        ours = self._first.manifest.lists
        # Tokens go before a mask that only some samples have.
        candidates = sorted(
            (n for n in ours if n not in self._first.large_columns),
            key=lambda name: -ours[name].tokens,
        )
        alike = {n: candidates for n in self._lists if _may_vary(self._second.schema.field(n).type)}
        for part, rows in _parts(self._first):
            is_paired = pairing.ours.flags(rows.start, rows.stop)
            for column in [column for column, names in alike.items() if names]:
                theirs = self._added_lengths(column, rows)[is_paired]
                alike[column] = [
                    name
                    for name in alike[column]
                    if np.array_equal(self._first.lengths_in(part, name)[is_paired], theirs)
                ]
        return {column: names[0] for column, names in alike.items() if names}

    def _about_tokens(self) -> dict[str, Any]:
        """What `second` says of its tokens counts only if some of them are added."""
        manifests = {self._first.store.location: self._first.manifest}
        place, theirs = f"the joined {self._second.store.location}", self._second.manifest
        if tokenizer := theirs.tokenizer:
            if kept := tuple(name for name in tokenizer.token_columns if name in self.added):
                tokenizer = replace(tokenizer, column=kept[0], columns=kept)
                manifests[place] = replace(theirs, tokenizer=tokenizer)
        elif self._lists:
            manifests[place] = theirs
        return {"tokenizer": common_tokenizer(manifests), "declared": common_declared(manifests)}

    def _about_lists(self) -> dict[str, Any]:
        lists, parts = dict(self._first.manifest.lists), []
        measured = dict.fromkeys(self._lists.keys() - self.mirrors.keys(), 0)
        for part, rows in _parts(self._first):
            names = dict(part.columns)
            known = {_name(self._first.lengths_in(part, n)): names[n] for n in names if measured}
            for column in measured:
                lengths = self._added_lengths(column, rows)
                measured[column] += int(lengths.sum(dtype=np.int64))
                if lengths.any():
                    names[column] = known.get(name := _name(lengths), name)
            names |= {column: names[n] for column, n in self.mirrors.items() if n in names}
            parts.append(JoinedLengths(part.samples, names, rows.start))
        for column, each in self._lists.items():
            if column in self.mirrors:
                lists[column] = replace(lists[self.mirrors[column]], null_items=each.null_items)
            else:
                lists[column] = replace(each, tokens=measured[column])
        return {"lists": lists, "lengths": parts}


def _may_vary(kind: pa.DataType) -> bool:
    return not pa.types.is_fixed_size_list(kind)


def _parts(reader: Reader) -> list[tuple[Lengths, range]]:
    """The stretches of samples whose lengths are stored together."""
    parts = reader.manifest.lengths
    firsts = offsets_of(np.array([part.samples for part in parts], np.int64)).tolist()
    return list(zip(parts, map(range, firsts, firsts[1:]), strict=True))


def _lengths_of(reader: Reader, column: str, rows: range) -> Array:
    return np.concatenate(
        [
            reader.lengths_in(part, column)[max(0, rows.start - own.start) : rows.stop - own.start]
            for part, own in _parts(reader)
            if own.start < rows.stop and rows.start < own.stop
        ]
    )


def _name(lengths: Array) -> str:
    return digest(lengths.astype(np.uint32).tobytes())
