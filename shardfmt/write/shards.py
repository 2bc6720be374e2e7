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
from shardfmt.format.shard import EncodedShard, ShardEncoder
from shardfmt.format.types import unify
from shardfmt.storage.store import Draft
from shardfmt.storage.upload import Uploads
from shardfmt.write.target import Target

SHARD_SIZE = "128MiB"
_LARGEST_SHARD = 2**31  # With one more sample, it still fits in one S3 request.

# Samples are narrowed and cut into blocks in chunks of this size, however they arrived.
_CHUNK_SIZE = 4 * 2**20


def shard_size_of(value: int | str) -> int:
    """From a user's argument."""
    if (size := options.byte_size("shard_size", value)) > _LARGEST_SHARD:
        raise UsageError(f"shard_size is {value!r}, but may be at most 2GiB.")
    return size


class ShardWriter:
    """Writes shards to a store, holding one chunk in memory, and reports each to `on_shard`.

    A shard's schema comes before its data, so a chunk that needs a wider one starts a new shard.
    """

    def __init__(
        self, target: Target, shard_size: int, on_shard: Callable[[EncodedShard], None]
    ) -> None:
        self.kind = pa.struct([])
        """The type of the samples as they were given."""
        self.uploads = Uploads()
        self._drafts: list[Draft] = []
        self._stored_kind, self._has_samples = pa.struct([]), False
        self._target, self._shard_size, self._on_shard = target, shard_size, on_shard
        self._chunk: list[pa.StructArray] = []
        self._chunk_size = 0
        self._open: tuple[ShardEncoder, Draft] | None = None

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
                self._open[1].discard()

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
        samples = pa.concat_arrays([conform(piece, kind) for piece in self._chunk])
        self._chunk, self._chunk_size = [], 0
        block_size = min(shard.BLOCK_SIZE, self._shard_size)
        for start, stop in pairwise(_even_cuts(arrays.value_sizes(samples), block_size)):
            if self._open is None:
                draft = self._target.draft()
                self._drafts.append(draft)
                self._open = ShardEncoder(kind, draft.write), draft
            self._open[0].add_block(samples[start:stop])
            if self._open[0].raw_size >= self._shard_size:
                self._end_shard()

    def _end_shard(self) -> None:
        if self._open:
            encoder, draft = self._open
            encoded = encoder.finish()
            self.uploads.add(self._target.publish(draft, encoded.entry.file))
            self._open = None
            self._on_shard(encoded)


def _even_cuts(sizes: arrays.Ints, target: int) -> list[int]:
    """Where to cut samples of these sizes into blocks of about `target` bytes."""
    ends = arrays.offsets_of(sizes)
    blocks = max(1, round(ends[-1] / target))
    return [
        int(cut)
        for cut in np.unique(np.searchsorted(ends, np.arange(blocks + 1) * ends[-1] // blocks))
    ]
