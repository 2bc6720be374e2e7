"""The bytes of a file of large values: an Arrow stream, any value of which can be read alone."""

import struct
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from shardfmt.format import arrays, types
from shardfmt.format.checksums import checksum
from shardfmt.format.compression import WORTHWHILE, ZSTD, Trials
from shardfmt.format.manifest import Sized

END_OF_STREAM = struct.pack("<Ii", 0xFFFFFFFF, 0)

_PLACE = np.dtype([("offset", "u8"), ("size", "u8"), ("checksum", "u8"), ("bare", "?")])
_GROUP_SIZE = 2**19
_ZSTD_LEVEL = 3
_WITHOUT_THREADS = pa.ipc.IpcReadOptions(use_threads=False)
_LARGEST_FILE = 2**40


class LargeEncoder:
    """Hands one column's large values to `write`, and gives the references for their blocks.

    Values of bytes that are not compressed share record batches, and a reference covers just the
    value, which is then *bare*: one read gives the user's `bytes`. Any other value is a record
    batch of its own.
    """

    def __init__(
        self, field: pa.Field, least: int, compression: str, write: Callable[[bytes], None]
    ) -> None:
        """Values of fewer than `least` bytes stay in their blocks."""
        self.raw_size = 0
        self.content = xxhash.xxh3_128()
        """Of the values before compression."""
        self._schema, self._least, self._write = pa.schema([field]), least, write
        self._is_bytes = types.is_bytes(field.type)
        self._trials = Trials() if compression == ZSTD else None
        self._name, self._size = xxhash.xxh3_128(), 0
        self._add_bytes(self._schema.serialize())

    def add(self, values: pa.Array) -> tuple[pa.Array, arrays.Ints]:
        """The references to `values`, and how many bytes of each lie apart."""
        sizes = arrays.value_sizes(values)
        is_apart = (sizes >= self._least) & ~arrays.null_mask(values)
        apart = values if is_apart.all() else values.filter(arrays.from_numpy(is_apart))
        groups = pairwise(arrays.even_cuts(sizes[is_apart], _GROUP_SIZE))
        places = np.zeros(len(values), _PLACE)
        places[is_apart] = np.array(
            [place for start, stop in groups for place in self._add_group(apart[start:stop])],
            _PLACE,
        )
        inline = values.take(arrays.from_numpy(np.flatnonzero(~is_apart)))
        sizes = sizes * is_apart
        self.raw_size += int(sizes.sum())
        fields = {name: places[name] for name in _PLACE.names or ()}
        fields["raw_size"] = sizes.astype(np.uint32)
        kind = types.stored_references(values.type)
        return arrays.join_references(kind, fields, ~is_apart, inline), sizes

    def finish(self) -> Sized:
        self._add_bytes(END_OF_STREAM)
        return Sized(self._name.hexdigest(), self._size)

    def _add_group(self, values: pa.Array) -> list[tuple[int, int, int, bool]]:
        """Write some values, all compressed or none, and return the place of each."""
        singles = (self._batch(values[row : row + 1]) for row in range(len(values)))
        batches = [self._batch(values)] if self._is_bytes else list(singles)
        messages = [batch.serialize() for batch in batches]
        for message in messages:
            self.content.update(message)
        raw_size = sum(map(len, messages))
        if self._trials and self._trials.should_try(raw_size):
            compressed = list(map(_compressed, singles if self._is_bytes else batches))
            self._trials.note(raw_size, size := sum(map(len, compressed)))
            if size <= WORTHWHILE * raw_size:
                return list(map(self._add_message, compressed))
        if self._is_bytes:
            return self._add_bare(messages[0], arrays.byte_lengths(values))
        return list(map(self._add_message, messages))

    def _batch(self, values: pa.Array) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([values], schema=self._schema)

    def _add_message(self, message: pa.Buffer) -> tuple[int, int, int, bool]:
        return self._add_bytes(message), len(message), checksum(message), False

    def _add_bare(self, message: pa.Buffer, sizes: arrays.Ints) -> list[tuple[int, int, int, bool]]:
        data = pa.ipc.read_record_batch(message, self._schema).column(0).buffers()[-1]
        edges = (arrays.offsets_of(sizes) + (data.address - message.address)).tolist()
        offset = self._add_bytes(message)
        return [(offset + a, b - a, checksum(message[a:b]), True) for a, b in pairwise(edges)]

    def _add_bytes(self, data: pa.Buffer) -> int:
        """Returns where they start."""
        self._write(data)
        self._name.update(data)
        self._size += len(data)
        return self._size - len(data)


def check_references(column: pa.Array) -> None:
    """Raise `ValueError` if one of them refers to a place that no file could have."""
    if arrays.to_numpy(column.storage.field("offset")).max(initial=0) > _LARGEST_FILE:
        raise ValueError("a reference lies outside its file")


def decode_values(messages: Sequence[bytes], schema: pa.Schema) -> pa.Array:
    """The values of some references that are not bare. `schema` has just their column."""
    stream = b"".join([schema.serialize(), *messages])
    table = pa.ipc.open_stream(stream, options=_WITHOUT_THREADS).read_all()
    table.validate()
    if len(table) != len(messages):
        raise ValueError("a reference does not lead to one value")
    return arrays.concat(table.column(0).chunks)


def _compressed(batch: pa.RecordBatch) -> pa.Buffer:
    """The batch's message with compressed buffers, which only Arrow's stream writer can make."""
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", _ZSTD_LEVEL), use_threads=False)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=options) as stream:
        stream.write_batch(batch)
    return sink.getvalue()[len(batch.schema.serialize()) : -len(END_OF_STREAM)]
