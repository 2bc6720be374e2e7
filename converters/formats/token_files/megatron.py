"""Megatron's indexed datasets: tokens end to end in a .bin file, and their index in an .idx file.

The index is a header and then, in little-endian arrays: each sequence's length in tokens (int32),
each sequence's offset in bytes (int64), the first sequence of each document and then the number of
sequences (int64), and, only in multimodal data, each sequence's mode (int8).
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.token_files import samples
from shardfmt.converters.options import Options
from shardfmt.converters.source import Chunk, File, FileSource, Piece, even_ranges
from shardfmt.errors import InputError
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints

SIGNATURE, OLD_SIGNATURE = b"MMIDIDX\0\0", b"TNTIDX\0\0"

_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_DOCUMENTS_AT_ONCE = 2**16
_GET_A_COPY = "One of them may be cut short or damaged. Get a whole copy of both."

_OTHER_MODES = Finding(
    "with a sequence that is not text, by its mode",
    "Pack and Pad would train on its numbers as tokens. Tell them apart by 'sequence_modes'.",
)
_NO_END = Finding(
    "without the declared end token at the end",
    "Check --eos-token (eos_token=). It is only recorded, and is not added to the tokens.",
)


@dataclass(frozen=True)
class _Index:
    """An .idx file, read a range at a time."""

    file: File
    token_type: np.dtype[Any]
    sequences: int
    bounds: int
    """The entries in its table of documents."""

    @classmethod
    def of(cls, file: File) -> "_Index":
        header = file.store.read("", 0, _HEADER.size)
        if header.startswith(OLD_SIGNATURE):
            raise InputError(
                f"{file.shown} is an index of Megatron's older kind, 'lazy' or 'cached'. "
                "Preprocess the corpus again with --dataset-impl mmap."
            )
        if len(header) < _HEADER.size or not header.startswith(SIGNATURE):
            raise InputError(f"{file.shown} does not start as a Megatron index does.")
        _, version, code, sequences, bounds = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise InputError(
                f"{file.shown} has version {version} and the type code {code}, but Megatron "
                "writes version 1 and the codes 1 to 8. It may be damaged, or come from a fork."
            )
        index = cls(file, np.dtype(_TYPES[code]), sequences, bounds)
        if file.size not in (index.modes_start, index.modes_start + sequences):
            raise InputError(
                f"{file.shown} has {file.size:,} bytes, but its header calls for "
                f"{index.modes_start:,}.\nIt may be cut short or damaged. Get a whole copy."
            )
        return index

    @property
    def modes_start(self) -> int:
        return _HEADER.size + 12 * self.sequences + 8 * self.bounds

    def lengths(self, numbers: range) -> Ints:
        return self._read(_HEADER.size, "<i4", numbers)

    def offsets(self, numbers: range) -> Ints:
        return self._read(_HEADER.size + 4 * self.sequences, "<i8", numbers)

    def first_sequences(self, documents: range) -> Ints:
        return self._read(_HEADER.size + 12 * self.sequences, "<i8", documents)

    def modes(self, numbers: range) -> Ints | None:
        has_modes = self.file.size > self.modes_start
        return self._read(self.modes_start, "i1", numbers) if has_modes else None

    def _read(self, start: int, kind: str, numbers: range) -> Ints:
        size = np.dtype(kind).itemsize
        data = self.file.store.read("", start + size * numbers.start, size * len(numbers))
        if len(data) < size * len(numbers):
            raise InputError(f"{self.file.shown} changed while it was being read. Run again.")
        return np.frombuffer(data, kind).astype(np.int64)


@dataclass(frozen=True)
class MegatronFile(FileSource):
    """A Megatron corpus. Each document becomes a sample, with its sequences joined.

    A writer that never ends a document leaves sequences after the last one. Megatron trains on
    those too, so each is a sample.
    """

    index: _Index
    listed: int
    """The documents that the index lists."""
    unlisted: range
    """The sequences after them."""
    documents: range
    """The samples to read."""
    is_named_by_index: bool
    eos_id: int | None

    @classmethod
    def of(
        cls, data: File, listing: File, options: Options, is_named_by_index: bool
    ) -> "MegatronFile":
        index = _sized(_Index.of(listing), data)
        listed, first, end = max(0, index.bounds - 1), 0, 0
        if index.bounds:
            first, end = (int(index.first_sequences(range(n, n + 1))[0]) for n in (0, listed))
        if first or not 0 <= end <= index.sequences:
            raise _damaged(listing, "its documents do not match its sequences")
        unlisted = range(end, index.sequences)
        documents = range(listed + len(unlisted))
        return cls(
            data, index, listed, unlisted, documents, is_named_by_index, options.declared_tokens[0]
        )

    @property
    def identity(self) -> str | None:
        data, index = self.file.identity, self.index.file.identity
        return data and index and f"{data} {index}"

    def split(self, count: int) -> list[Piece]:
        return [replace(self, documents=each) for each in even_ranges(len(self.documents), count)]

    def read(self) -> Iterator[Chunk]:
        if not self.documents:
            none = np.zeros(0, np.int64)
            yield self._chunk(self.documents, none, none, None, none)
        for start in self.documents[::_DOCUMENTS_AT_ONCE]:
            yield from self._read(
                range(start, min(start + _DOCUMENTS_AT_ONCE, self.documents.stop))
            )

    def _read(self, documents: range) -> Iterator[Chunk]:
        bounds = self._bounds(documents)
        sequences = range(bounds[0], bounds[-1])
        lengths, offsets = self._sequences(sequences)
        modes, bounds = self.index.modes(sequences), bounds - bounds[0]
        ends = arrays.offsets_of(lengths)[bounds]
        if (sizes := np.diff(ends)).max() > samples.MOST_TOKENS:
            raise InputError(
                f"{self._place(documents[int(sizes.argmax())])} has {sizes.max():,} tokens, but a "
                f"sample may have {samples.MOST_TOKENS:,}. To cut the file at its end tokens "
                "instead, move the index away, and pass --token-type and --eos-token."
            )
        cuts = np.flatnonzero(np.diff(ends[:-1] // samples.CHUNK_TOKENS)) + 1
        with self.file.open() as stream:
            stream.seek(int(offsets[0]))
            for start, stop in pairwise([0, *cuts.tolist(), len(documents)]):
                own = slice(bounds[start], bounds[stop])
                size = int(offsets[own.stop] - offsets[own.start])
                if len(data := stream.read(size)) < size:
                    raise InputError(f"{self.name} changed while it was being read. Run again.")
                yield self._chunk(
                    documents[start:stop],
                    np.diff(bounds[start : stop + 1]),
                    lengths[own],
                    None if modes is None else modes[own],
                    np.frombuffer(data, self.index.token_type),
                )

    def _bounds(self, documents: range) -> Ints:
        """Each document's first sequence, and then the one after the last."""
        numbers = np.arange(documents.start, documents.stop + 1)
        bounds = numbers - self.listed + self.unlisted.start
        if listed := range(documents.start, min(documents.stop + 1, self.listed)):
            bounds[: len(listed)] = self.index.first_sequences(listed)
        if bounds[0] < 0 or bounds[-1] > self.index.sequences or (bounds[1:] < bounds[:-1]).any():
            raise _damaged(self.index.file, "its documents are out of order")
        return bounds

    def _sequences(self, numbers: range) -> tuple[Ints, Ints]:
        """Their lengths, and their offsets with one more. Each must start where the last ends."""
        lengths = self.index.lengths(numbers)
        with_next = range(numbers.start, min(numbers.stop + 1, self.index.sequences))
        offsets = np.append(self.index.offsets(with_next), self.file.size)[: len(numbers) + 1]
        is_wrong = (np.diff(offsets) != lengths * self.index.token_type.itemsize) | (lengths < 0)
        is_wrong |= (offsets[:-1] < 0) | (offsets[1:] > self.file.size)
        if is_wrong.any():
            wrong = numbers[int(is_wrong.argmax())]
            raise _damaged(
                self.index.file, f"sequence {wrong:,} does not end where the next starts"
            )
        return lengths, offsets

    def _chunk(
        self, documents: range, counts: Ints, lengths: Ints, modes: Ints | None, tokens: Array
    ) -> Chunk:
        """`counts` has each document's sequences, and `lengths` each sequence's tokens."""

        def place(row: int) -> str:
            return self._place(documents.start + row)

        firsts, starts = arrays.offsets_of(counts), arrays.offsets_of(lengths)
        ends, text, findings = starts[firsts], tokens, []
        if modes is not None and modes.any():
            rows = np.unique(np.searchsorted(firsts, np.flatnonzero(modes), "right") - 1)
            findings.append(Found(_OTHER_MODES, place(int(rows[0])), len(rows)))
            if tokens.dtype.kind != "f":  # An image's bytes make any integer.
                text = np.where(modes.repeat(lengths), 0, tokens)
        if self.eos_id is not None:
            filled = np.flatnonzero(np.diff(ends))
            if len(rows := filled[tokens[ends[filled + 1] - 1] != self.eos_id]):
                findings.append(Found(_NO_END, place(int(rows[0])), len(rows)))
        samples.check_tokens(
            text,
            lambda number: place(int(np.searchsorted(ends, number, "right")) - 1),
            f"The file may be damaged, or its vocabulary too large for {tokens.dtype.name}.",
        )
        fields = {samples.COLUMN: samples.lists(np.diff(ends), tokens)}
        fields |= _sequence_columns(counts, lengths, modes)
        done = (documents.stop - self.documents.start) / max(1, len(self.documents))
        return Chunk(arrays.join_struct(fields, len(documents)), place, done, findings=findings)

    def _place(self, document: int) -> str:
        return f"{self.name}, document {document:,}"


def _sequence_columns(counts: Ints, lengths: Ints, modes: Ints | None) -> dict[str, pa.Array]:
    """What joining the sequences would lose. A plain document keeps the id of its tokens alone."""
    if modes is not None:
        return {
            "sequence_lengths": samples.lists(counts, lengths),
            "sequence_modes": samples.lists(counts, modes),
        }
    if not (has_several := counts > 1).any():
        return {}
    theirs = lengths[has_several.repeat(counts)]
    return {"sequence_lengths": samples.lists(counts * has_several, theirs, ~has_several)}


def _sized(index: _Index, data: File) -> _Index:
    """The index, if its sequences fill `data`. Releases differ in which code is which float."""
    start = tokens = 0
    if index.sequences:
        last = range(index.sequences - 1, index.sequences)
        if index.offsets(range(1))[0]:
            raise _damaged(index.file, "its first sequence does not start the data")
        start, tokens = int(index.offsets(last)[0]), int(index.lengths(last)[0])
    kinds = [index.token_type]
    if index.token_type.kind == "f":
        kinds += [np.dtype("<f4"), np.dtype("<f8")]
    for kind in kinds:
        if start + tokens * kind.itemsize == data.size:
            return replace(index, token_type=kind)
    raise InputError(
        f"{data.shown} has {data.size:,} bytes, but {index.file.shown} lists "
        f"{start + tokens * index.token_type.itemsize:,}.\n{_GET_A_COPY}"
    )


def _damaged(index: File, fault: str) -> InputError:
    return InputError(f"{index.shown} is damaged: {fault}.\nGet a whole copy.")
