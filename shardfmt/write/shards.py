"""Cutting a stream of samples into blocks and shards, by their content alone."""

import functools
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, shard
from shardfmt.format.casts import conform, narrowest
from shardfmt.format.compression import COMPRESSIONS, ZSTD
from shardfmt.format.large import LargeEncoder
from shardfmt.format.shard import EncodedShard, ShardEncoder, Staged
from shardfmt.format.types import ID, unify
from shardfmt.storage.store import Draft
from shardfmt.storage.upload import Uploads
from shardfmt.write.shaping import LargeColumns, block_size, block_weights
from shardfmt.write.target import Target

SHARD_SIZE = "128MiB"
_LARGEST_SHARD = 2**31  # With one more sample, it still fits in one S3 request.

# Samples are narrowed and cut into blocks in chunks of this size, however they arrived.
_CHUNK_SIZE = 4 * 2**20


def shard_size_of(value: int | str) -> int:
    """Check a user's `shard_size`, and return it in bytes."""
    if (size := options.byte_size("shard_size", value)) > _LARGEST_SHARD:
        raise UsageError(f"shard_size is {value!r}, but may be at most 2GiB.")
    return size


def compression_of(value: str) -> str:
    """Check a user's `compression`."""
    return options.choice("compression", value, COMPRESSIONS)


class ShardWriter:
    """Writes shards to a store, holding one chunk in memory, and reports each to `on_shard`.

    A shard's schema comes before its data, so a chunk that needs a wider one starts a new shard.
    So does one that shows a column's values to be large.
    """

    def __init__(
        self,
        target: Target,
        shard_size: int,
        on_shard: Callable[[EncodedShard], None],
        compression: str = ZSTD,
    ) -> None:
        self.kind = pa.struct([])
        """The type of the samples as they were given."""
        self.uploads = Uploads()
        self._drafts: list[Draft] = []
        self._stored_kind, self._has_samples = pa.struct([]), False
        self._target, self._shard_size, self._on_shard = target, shard_size, on_shard
        self._chunk: list[pa.StructArray] = []
        self._chunk_size = 0
        self._compression, self._large_columns = compression, LargeColumns()
        self._open: _OpenShard | None = None

    def add(self, samples: pa.StructArray) -> None:
        """Take samples, whose memory the caller may then reuse."""
        sizes = arrays.value_sizes(samples)
        if sizes.max(initial=0) > shard.MAX_SAMPLE_SIZE:
            raise RecordError(shard.TOO_LARGE, int(sizes.argmax()))
        # An empty batch's types come from no value, so they count only until there is a sample.
        if len(samples) and not self._has_samples:
            self.kind, self._has_samples = pa.struct([]), True
        if len(samples) or not self._has_samples:
            self.kind = unify(self.kind, samples.type, exact=False)
        ends, start = arrays.offsets_of(sizes), 0
        while start < len(samples):
            room = _CHUNK_SIZE - self._chunk_size
            stop = min(len(samples), int(np.searchsorted(ends, ends[start] + room)))
            self._chunk_size += int(ends[stop] - ends[start])
            if self._chunk_size >= _CHUNK_SIZE:
                self._chunk.append(samples[start:stop])
                self._write_chunk()
            else:  # These have to wait, so they are copied.
                self._chunk.append(pa.concat_arrays([samples[start:stop]]))
            start = stop

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.finish()
        finally:
            if self._open:
                for draft in self._open.drafts:
                    draft.discard()

    def finish(self) -> None:
        if self._chunk:
            self._write_chunk()
        self._end_shard()

    def abort(self) -> None:
        for draft in self._drafts:
            draft.discard()

    def _write_chunk(self) -> None:
        kind = functools.reduce(unify, map(narrowest, self._chunk), self._stored_kind)
        if kind != self._stored_kind:
            self._end_shard()
            self._stored_kind = kind
        ids_last = pa.struct(sorted(kind, key=lambda field: field.name == ID))
        samples = pa.concat_arrays([conform(piece, ids_last) for piece in self._chunk])
        self._chunk, self._chunk_size = [], 0
        large = self._large_columns.add(samples)
        if self._open and not large.keys() <= self._open.large.keys():
            self._end_shard()
        sizes, start = arrays.value_sizes(samples), 0
        cuts = np.array(arrays.even_cuts(sizes, min(shard.BLOCK_SIZE, self._shard_size)))
        ends = arrays.offsets_of(sizes)
        while start < len(samples):
            self._open = self._open or _OpenShard(ids_last, large, self._compression, self._draft)
            room = max(1, self._shard_size - self._open.raw_size)
            stop = int(cuts[min(len(cuts) - 1, ends[cuts].searchsorted(ends[start] + room))])
            self._open.add(samples[start:stop])
            if stop < len(samples) or self._open.raw_size >= self._shard_size:
                self._end_shard()
            start = stop

    def _draft(self) -> Draft:
        self._drafts.append(self._target.draft())
        return self._drafts[-1]

    def _end_shard(self) -> None:
        if self._open:
            encoded = self._open.finish()
            for draft, file in zip(self._open.drafts, encoded.entry.files(), strict=True):
                self.uploads.add(self._target.publish(draft, file.path))
            self._open, self._large_columns = None, LargeColumns()
            self._on_shard(encoded)


class _OpenShard:
    """A shard that is being written, with its files of large values.

    A chunk with large values leaves only a few references, so those wait until they fill a block.
    """

    def __init__(
        self,
        kind: pa.StructType,
        large: dict[str, int],
        compression: str,
        new_draft: Callable[[], Draft],
    ) -> None:
        """`large` has the columns to set apart, each with the size of its smallest large value."""
        self.drafts = [new_draft() for _ in range(1 + len(large))]
        self.large = {
            name: LargeEncoder(kind[name], least, compression, draft.write)
            for (name, least), draft in zip(large.items(), self.drafts[1:], strict=True)
        }
        self._encoder = ShardEncoder(kind, compression, self.drafts[0].write, self.large)
        self._waiting: list[Staged] = []
        self._weights: list[arrays.Ints] = []

    @property
    def raw_size(self) -> int:
        return self._encoder.raw_size + self._waiting_size

    def add(self, samples: pa.StructArray) -> None:
        self._waiting.append(self._encoder.stage(samples))
        self._weights.append(block_weights(self._waiting[-1]))
        if self._waiting_size >= shard.BLOCK_SIZE:
            self._write_blocks()

    def finish(self) -> EncodedShard:
        if self._waiting:
            self._write_blocks()
        return self._encoder.finish()

    @property
    def _waiting_size(self) -> int:
        return sum(int(each.sum()) for each in self._weights)

    def _write_blocks(self) -> None:
        staged, weights = Staged.joined(self._waiting), np.concatenate(self._weights)
        self._waiting, self._weights = [], []
        for start, stop in pairwise(arrays.even_cuts(weights, block_size(staged.samples))):
            self._encoder.add_block(staged[start:stop])
