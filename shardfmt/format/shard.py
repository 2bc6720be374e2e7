"""The bytes of a shard: one Arrow stream, as it is or as a series of zstd frames."""

import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
import zstandard

from shardfmt.format import arrays, types
from shardfmt.format.block_table import TOKENS as TOKENS
from shardfmt.format.block_table import counted_columns, record_type
from shardfmt.format.checksums import checksum
from shardfmt.format.compression import NONE, RAW_BLOCK_SIZE, Trials, raw_frame
from shardfmt.format.large import END_OF_STREAM, LargeEncoder
from shardfmt.format.manifest import FORMAT, Shard
from shardfmt.format.tables import IndexTable

BLOCK_SIZE = 128 * 1024
RUN_SIZE = 2 * 1024 * 1024
"""Both count bytes before compression, so that no cut depends on the version of zstd."""

MAX_SAMPLE_SIZE = 2**30
TOO_LARGE = "the record is larger than 1 GiB. Split it into several."

LARGE = "large:"
"""Starts the name of a column of the run table that counts the bytes of a column's large values."""

ID_SIZE = types.ID_TYPE.byte_width
MOST_BLOCK_SAMPLES = RAW_BLOCK_SIZE // ID_SIZE
"""More ids would not lie in one piece."""

# Like zstd's level 3, but with tables that stay in the CPU's cache. On blocks of text, that is a
# quarter faster, for 1% more bytes.
_USUAL = zstandard.ZstdCompressionParameters.from_level(3, hash_log=15, chain_log=14, min_match=5)
# At level 3, blocks of tokens come out 4% larger than one whole file would. A lazy search makes
# that up, and takes a small part of the time that tokenising does. A deeper one gains under 1%.
_FOR_TOKENS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_LAZY, hash_log=17, chain_log=16, search_log=3, min_match=4
)


@dataclass
class EncodedShard:
    """What the manifest and the index files need to know about a finished shard."""

    entry: Shard
    runs: IndexTable
    blocks: bytes
    lengths: IndexTable
    null_items: set[str]


@dataclass(frozen=True)
class Staged:
    """Samples whose large values have been written, and which wait to become blocks."""

    samples: pa.StructArray
    counts: dict[str, arrays.Ints]
    """For each column of the run table that counts items or bytes, what each sample adds."""

    def __getitem__(self, rows: slice) -> "Staged":
        return Staged(self.samples[rows], {name: each[rows] for name, each in self.counts.items()})

    @staticmethod
    def joined(parts: "list[Staged]") -> "Staged":
        counts = {name: np.concatenate([p.counts[name] for p in parts]) for name in parts[0].counts}
        return Staged(arrays.concat([part.samples for part in parts]), counts)


class ShardEncoder:
    """Turns samples of one type into the bytes of a shard, which it hands to `write`.

    `stage` writes the large values of any number of samples. The caller then cuts what is left
    into blocks, and passes those to `add_block` in order. The type's last field must be the id.
    """

    def __init__(
        self,
        kind: pa.StructType,
        compression: str,
        write: Callable[[bytes], None],
        large: Mapping[str, LargeEncoder],
    ) -> None:
        self._compression, self._write, self._large = compression, write, large
        self._usual = zstandard.ZstdCompressor(compression_params=_USUAL)
        self._for_tokens = zstandard.ZstdCompressor(compression_params=_FOR_TOKENS)
        self._trials = Trials()
        self._schema = pa.schema(
            field.with_type(types.stored_references(field.type)) if field.name in large else field
            for field in kind
        )
        self._head = self._schema.serialize().to_pybytes()
        self._size = self._raw_size = 0
        self._name, self._content = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._blocks: list[dict[str, int]] = []
        self._runs: list[Counter[str]] = []
        self._run, self._run_checksum = Counter[str](), xxhash.xxh3_64()
        self._lengths: dict[str, list[arrays.Array]] = {name: [] for name in counted_columns(kind)}
        self._token_widths = {
            TOKENS + name: kind[name].type.value_type.byte_width
            for name in self._lengths
            if pa.types.is_integer(kind[name].type.value_type)
        }
        self._null_items: set[str] = set()
        self._add_message(self._head)

    @property
    def raw_size(self) -> int:
        """The bytes so far before compression, with the large values."""
        return self._raw_size + sum(each.raw_size for each in self._large.values())

    def stage(self, samples: pa.StructArray) -> Staged:
        fields, counts = arrays.split_struct(samples), {}
        for name, parts in self._lengths.items():
            counts[TOKENS + name], items = arrays.split_list(fields[name])
            parts.append(counts[TOKENS + name].astype(np.uint32))
            if items.null_count:
                self._null_items.add(name)
        for name, encoder in self._large.items():
            fields[name], counts[LARGE + name] = encoder.add(fields[name])
        return Staged(arrays.join_struct(fields, len(samples)), counts)

    def add_block(self, block: Staged) -> None:
        if self._run["raw_size"] >= RUN_SIZE and self._run["samples"]:
            self._end_run()
        *columns, ids = block.samples.flatten()
        # Arrow would write some bytes past a slice's end, and the ids must end the block.
        id_bytes = ids.buffers()[1].slice(ids.offset * ID_SIZE, len(ids) * ID_SIZE)
        columns.append(pa.Array.from_buffers(ids.type, len(ids), [None, id_bytes]))
        raw = self._message(columns)
        self._content.update(self._message(map(_without_places, columns)) if self._large else raw)
        counts = {name: int(each.sum()) for name, each in block.counts.items()}
        stored = raw if self._compression == NONE else self._frames(raw, len(id_bytes), counts)
        self._blocks.append(
            {
                "offset": self._size,
                "checksum": checksum(stored),
                "ids_checksum": checksum(id_bytes),
                "size": len(stored),
                "raw_size": len(raw),
                "samples": len(ids),
                "run": len(self._runs),
                **counts,
            }
        )
        self._add_bytes(stored, len(raw))
        self._run.update(counts, samples=len(ids), blocks=1)

    def finish(self) -> EncodedShard:
        self._add_message(END_OF_STREAM)
        self._end_run()
        for encoder in self._large.values():
            self._content.update(encoder.content.digest())
        record = record_type(self._head)
        rows = [tuple(block[name] for name in record.names or ()) for block in self._blocks]
        blocks, first = np.array(rows, record), 0
        for run in self._runs:
            run["blocks_checksum"] = checksum(blocks[first : first + run["blocks"]].tobytes())
            first += run["blocks"]
        entry = Shard(
            name=self._name.hexdigest(),
            content=self._content.hexdigest(),
            size=self._size,
            samples=sum(run["samples"] for run in self._runs),
            runs=len(self._runs),
            schema=self._head,
            index_size=blocks.nbytes,
            index_checksum=checksum(blocks.tobytes()),
            format=FORMAT,
            compression=self._compression,
            large={name: encoder.finish() for name, encoder in self._large.items()},
        )
        runs = {key: np.array([run[key] for run in self._runs], np.uint64) for key in self._runs[0]}
        lengths = {name: np.concatenate(parts) for name, parts in self._lengths.items()}
        return EncodedShard(entry, runs, blocks.tobytes(), lengths, self._null_items)

    def _message(self, columns: "list[pa.Array] | map[pa.Array]") -> pa.Buffer:
        # Not `from_struct_array`: older pyarrow gives a first slice all of its parent's rows.
        return pa.RecordBatch.from_arrays(list(columns), schema=self._schema).serialize()

    def _frames(self, raw: pa.Buffer, ids_size: int, counts: Mapping[str, int]) -> bytes:
        """A block under zstd. Its ids are left as they are, so that they can be read alone."""
        view = memoryview(raw).cast("B")
        body, ids = view[:-ids_size], raw_frame(view[-ids_size:])
        if not self._trials.should_try(len(raw)):
            return b"".join([*raw_frame(body), *ids])
        token_bytes = sum(counts[name] * width for name, width in self._token_widths.items())
        compressor = self._for_tokens if token_bytes * 2 > len(raw) else self._usual
        frames = b"".join([compressor.compress(body), *ids])
        self._trials.note(len(raw), len(frames))
        return frames

    def _add_message(self, raw: bytes) -> None:
        self._content.update(raw)
        self._add_bytes(raw if self._compression == NONE else self._usual.compress(raw), len(raw))

    def _add_bytes(self, data: bytes, raw_size: int) -> None:
        self._write(data)
        self._name.update(data)
        self._run_checksum.update(data)
        self._run.update(size=len(data), raw_size=raw_size)
        self._size += len(data)
        self._raw_size += raw_size

    def _end_run(self) -> None:
        self._content.update(struct.pack("<q", self._run["raw_size"]))
        self._run["checksum"] = self._run_checksum.intdigest()
        self._runs.append(self._run)
        self._run, self._run_checksum = Counter(), xxhash.xxh3_64()


def _without_places(column: pa.Array) -> pa.Array:
    """A column as the fingerprint sees it. Where a large value lies depends on compression."""
    if not types.is_references(column.type):
        return column
    is_inline, inline = arrays.split_references(column)
    return arrays.join_references(column.type, {}, is_inline, inline)


def decode(parts: Sequence[bytes], compression: str, raw_size: int, schema: bytes) -> pa.Table:
    """The blocks in some stored parts of a shard. `schema` is empty if the parts start with it.

    It takes few calls into Arrow, since each hands the GIL to the training loop and back.
    """
    if compression == NONE:
        raw = pa.py_buffer(b"".join([schema, *parts]))
    else:
        frames = b"".join([*(raw_frame(schema) if schema else ()), *parts])
        raw = pa.decompress(frames, len(schema) + raw_size, "zstd")  # It fails on any other size.
    table = pa.ipc.open_stream(raw).read_all()
    table.validate()
    return table
