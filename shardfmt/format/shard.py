"""The bytes of a shard: zstd frames that together hold one Arrow stream, then an index."""

import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
import zstandard

from shardfmt.format import arrays, types
from shardfmt.format.checksums import checksum
from shardfmt.format.manifest import Shard
from shardfmt.format.tables import IndexTable, encode_table

BLOCK_SIZE = 256 * 1024
RUN_SIZE = 2 * 1024 * 1024
"""Both count bytes before compression, so that no cut depends on the version of zstd."""

MAX_SAMPLE_SIZE = 2**30
TOO_LARGE = "the record is larger than 1 GiB. Split it into several."

TOKENS = "tokens:"
"""Starts the name of a column of the run table that counts a list column's items."""

_END_OF_STREAM = struct.pack("<Ii", 0xFFFFFFFF, 0)
_SKIPPABLE_FRAME = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50
# Like zstd's level 3, but with tables that stay in the CPU's cache. On blocks of text, that is a
# quarter faster, for 1% more bytes.
_USUAL = zstandard.ZstdCompressionParameters.from_level(3, hash_log=15, chain_log=14, min_match=5)
# At level 3, blocks of tokens come out 4% larger than one whole file would. Level 7 makes that up,
# decodes faster, and still takes a small part of the time that tokenising does.
_TOKEN_LEVEL = 7
_WORTHWHILE = 0.88  # Float vectors shrink by about 8%, at several times the cost of writing them.
_BLOCKS_BETWEEN_TRIES = 63
_STORED_BLOCK = 2**17


@dataclass
class EncodedShard:
    """What the manifest and the index files need to know about a finished shard."""

    entry: Shard
    runs: IndexTable
    lengths: IndexTable
    null_items: set[str]


class ShardEncoder:
    """Turns blocks of one type into the bytes of a shard, which it hands to `write`."""

    def __init__(self, kind: pa.StructType, write: Callable[[bytes], None]) -> None:
        self.kind = kind
        self.raw_size = 0
        self._write = write
        self._usual = zstandard.ZstdCompressor(compression_params=_USUAL)
        self._for_tokens = zstandard.ZstdCompressor(level=_TOKEN_LEVEL)
        self._schema = pa.schema(kind)
        self._size = self._blocks_to_skip = 0
        self._name, self._content = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._blocks: list[dict[str, int]] = []
        self._runs: list[Counter[str]] = []
        self._run, self._run_checksum = Counter[str](), xxhash.xxh3_64()
        self._lengths: dict[str, list[arrays.Array]] = {
            field.name: [] for field in kind if _has_lengths(field.type)
        }
        self._null_items: set[str] = set()
        self._add_frame(self._schema.serialize())

    def add_block(self, samples: pa.StructArray) -> None:
        if self._run["raw_size"] >= RUN_SIZE and self._run["samples"]:
            self._end_run()
        # Not `from_struct_array`: older pyarrow gives a first slice all of its parent's rows.
        raw = pa.RecordBatch.from_arrays(samples.flatten(), schema=self._schema).serialize()
        token_bytes = self._add_lengths(samples)
        compressor = self._for_tokens if token_bytes * 2 > len(raw) else self._usual
        offset, frame = self._size, self._add_frame(raw, compressor)
        self._blocks.append(
            {
                "offset": offset,
                "size": len(frame),
                "raw_size": len(raw),
                "samples": len(samples),
                "checksum": checksum(frame),
            }
        )
        self._run["samples"] += len(samples)

    def finish(self) -> EncodedShard:
        self._add_frame(_END_OF_STREAM)
        index = encode_table(_table(self._blocks))
        self._add_bytes(_SKIPPABLE_FRAME.pack(_SKIPPABLE_MAGIC, len(index)) + index)
        self._end_run()
        entry = Shard(
            name=self._name.hexdigest(),
            content=self._content.hexdigest(),
            size=self._size,
            samples=sum(run["samples"] for run in self._runs),
            runs=len(self._runs),
            schema=self._schema.serialize().to_pybytes(),
            index_size=len(index),
            index_checksum=checksum(index),
        )
        lengths = {name: np.concatenate(parts) for name, parts in self._lengths.items()}
        return EncodedShard(entry, _table(list(map(dict, self._runs))), lengths, self._null_items)

    def _add_lengths(self, samples: pa.StructArray) -> int:
        """Note the lengths of a block's lists, and return the bytes in those of integers."""
        token_bytes = 0
        for name, parts in self._lengths.items():
            lengths, items = arrays.split_list(samples.field(name))
            parts.append(lengths.astype(np.uint32))
            self._run[TOKENS + name] += len(items)
            if items.null_count:
                self._null_items.add(name)
            if pa.types.is_integer(items.type):
                token_bytes += len(items) * items.type.byte_width
        return token_bytes

    def _compress(self, raw: bytes, compressor: zstandard.ZstdCompressor) -> bytes:
        """A block that hardly shrinks is taken as a sign that the next ones will not either."""
        if self._blocks_to_skip:
            self._blocks_to_skip -= 1
            return _stored_frame(raw)
        frame = compressor.compress(raw)
        if len(frame) > _WORTHWHILE * len(raw) > _STORED_BLOCK:
            self._blocks_to_skip = _BLOCKS_BETWEEN_TRIES
        return frame

    def _add_frame(self, raw: bytes, compressor: zstandard.ZstdCompressor | None = None) -> bytes:
        frame = self._compress(raw, compressor) if compressor else self._usual.compress(raw)
        self._content.update(raw)
        self._run["raw_size"] += len(raw)
        self.raw_size += len(raw)
        self._add_bytes(frame)
        return frame

    def _add_bytes(self, data: bytes) -> None:
        self._write(data)
        self._name.update(data)
        self._run_checksum.update(data)
        self._run["size"] += len(data)
        self._size += len(data)

    def _end_run(self) -> None:
        self._content.update(struct.pack("<q", self._run["raw_size"]))
        self._run["checksum"] = self._run_checksum.intdigest()
        self._runs.append(self._run)
        self._run, self._run_checksum = Counter(), xxhash.xxh3_64()


def decode(data: bytes, raw_size: int, schema: bytes | None) -> pa.Table:
    """The blocks of a run or of one block. `schema` is the shard's, unless `data` starts with it.

    It takes few calls into Arrow, since each hands the GIL to the training loop and back.
    """
    table = pa.ipc.open_stream(_decompressed(data, raw_size, schema or b"")).read_all()
    table.validate()
    return table


def _decompressed(data: bytes, raw_size: int, head: bytes) -> pa.Buffer:
    if len(data) < _WORTHWHILE * raw_size:
        data = _stored_frame(head) + data if head else data
        return pa.decompress(data, len(head) + raw_size, codec="zstd")
    # Copying such data behind its head would take as long as decompressing it.
    raw = pa.allocate_buffer(len(head) + raw_size)
    view = memoryview(raw).cast("B")
    view[: len(head)] = head
    frames = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    if frames.readinto(view[len(head) :]) != raw_size or frames.read(1):
        raise ValueError("it does not have the size that its index says")
    return raw


def _stored_frame(raw: bytes) -> bytes:
    """A zstd frame of raw blocks (RFC 8878): a 128 KiB window, and the content size in 8 bytes."""
    view = memoryview(raw)
    parts: list[bytes | memoryview] = [struct.pack("<IBBQ", 0xFD2FB528, 0xC0, 0x38, len(view))]
    for start in range(0, len(view), _STORED_BLOCK):
        block, is_last = view[start : start + _STORED_BLOCK], start + _STORED_BLOCK >= len(view)
        parts += (len(block) << 3 | is_last).to_bytes(3, "little"), block
    return b"".join(parts)


def _has_lengths(kind: pa.DataType) -> bool:
    # A list of nulls may turn out to be a list of numbers in another shard.
    return types.is_list(kind) and (types.is_number_list(kind) or kind.value_type == pa.null())


def _table(rows: list[dict[str, int]]) -> IndexTable:
    return {name: np.array([row[name] for row in rows], np.uint64) for name in rows[0]}
