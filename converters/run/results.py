"""What a task leaves behind: one file of sections, which can be read and checked apart."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.converters.run.tally import Count
from shardfmt.format.arrays import offsets_of
from shardfmt.format.checksums import checksum
from shardfmt.format.manifest import Shard, decode_schema
from shardfmt.format.shard import EncodedShard
from shardfmt.format.tables import decode_table, encode_table
from shardfmt.storage.store import Store
from shardfmt.write.leases import result_file

_ENTRY = np.dtype([("start", "<u8"), ("size", "<u8"), ("checksum", "<u8")])


class Written(msgspec.Struct, frozen=True):
    """An `EncodedShard`, compressed."""

    entry: Shard
    runs: bytes
    blocks: bytes
    lengths: bytes | None
    null_items: set[str]

    @classmethod
    def of(cls, shard: EncodedShard) -> "Written":
        lengths = encode_table(shard.lengths) if shard.lengths else None
        return cls(shard.entry, encode_table(shard.runs), shard.blocks, lengths, shard.null_items)

    def decoded(self) -> EncodedShard:
        lengths = decode_table(self.lengths) if self.lengths else {}
        return EncodedShard(
            self.entry, decode_table(self.runs), self.blocks, lengths, self.null_items
        )


class Contribution(msgspec.Struct):
    """What a unit adds to one dataset."""

    schema: bytes
    """That of the samples as they were given to the writer."""
    logical: bytes
    """The schema of a dataset of these shards alone."""
    shards: list[Written]
    counts: list[Count]
    trained: int | None
    """How many of its tokens have a label, if that is known."""
    bad_rows: str | None = None
    """A file beside the result."""

    @property
    def kind(self) -> pa.StructType:
        return pa.struct(decode_schema(self.schema))


class Result(msgspec.Struct):
    """What became of one unit."""

    contributions: dict[str, Contribution]
    """By split."""
    content: bytes
    """The digests of the unit's stretches of the input files."""
    columns: set[str]
    """Those that its records had before any were selected."""
    mapped: set[str] = set()
    """Those in which `map` has changed a value."""
    cuts: list[int] = []
    """Between each two lie the records that it left to one slice."""
    piece_lengths: list[int] = []
    """If there are slices, how many records each of its pieces has."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


def read_result(folder: Store, task: str) -> Result:
    return msgspec.msgpack.decode(read_sections(folder, task, 0, 1), type=Result)


def write_sections(folder: Store, task: str, sections: Sequence[bytes]) -> None:
    """Store a task's result. Two runs of a task may differ, so only the first one's is kept."""
    table = np.zeros(len(sections), _ENTRY)
    table["size"] = list(map(len, sections))
    table["start"] = table.nbytes + offsets_of(table["size"].astype(np.int64))[:-1]
    table["checksum"] = np.fromiter(map(checksum, sections), np.uint64)
    folder.create(result_file(task), b"".join([table.tobytes(), *sections]))


def read_sections(folder: Store, task: str, first: int, stop: int) -> bytes:
    """Read and check some adjacent sections of a task's result, and join them."""
    name, size = result_file(task), (stop - first) * _ENTRY.itemsize

    def read() -> bytes:
        head = folder.read(name, first * _ENTRY.itemsize, size)
        table = np.frombuffer(head, _ENTRY).tolist() if len(head) == size else []
        start, total = table[0][0] if table else 0, sum(entry[1] for entry in table)
        data = folder.read(name, start, total) if start + total < 2**40 else b""
        if not table or any(checksum(data[a - start : a - start + n]) != c for a, n, c in table):
            raise folder.damage(name, "does not match its checksum")
        return data

    return folder.rereading(name, read)
