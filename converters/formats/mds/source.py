"""MDS datasets, as mosaicml-streaming writes them.

A shard is a count, an offset for each sample and one more, a JSON header, and the samples. A
sample is the size of each value whose size varies, and then the values. Numbers are 32 bits.
"""

import functools
import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.arrow.table import TableSource
from shardfmt.converters.formats.format import Folder, Format, Rank
from shardfmt.converters.formats.mds import export, index
from shardfmt.converters.formats.mds.index import MdsShard
from shardfmt.converters.formats.mds.values import FAULTS, Encoding, encoding_named
from shardfmt.converters.formats.records import ChunkMaker, shown
from shardfmt.converters.options import Options
from shardfmt.converters.source import Chunk, File, FileSource, Source, probe
from shardfmt.errors import DeniedError, InputError, NotFoundError, RecordError
from shardfmt.format.casts import conform
from shardfmt.format.shard import MAX_SAMPLE_SIZE, TOO_LARGE
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store

_CHUNK_SIZE = 2**22
_CHUNK_SAMPLES = 2**14
_LARGEST_HEADER = 2**24
_MOST_SNAPPY_SAVES = 32


def _sources(content: Content, options: Options) -> list[Source]:
    listing, folder = content.file, content.folder
    if folder is None:
        raise InputError(
            f"{listing.shown}: MDS is read by its folder or its index.json. Name that."
        )

    def find(shard: MdsShard) -> Source:
        file, codec = _stored_file(folder, shard)
        identity = listing.identity and file.identity and f"{listing.identity} {file.identity}"
        return _MdsShard(replace(file, identity=identity), shard, codec, options.skip_bad_rows)

    found = list(map_ahead(find, index.read_index(listing), folder.is_remote))
    return found or [TableSource(pa.table({}))]


def _stored_file(folder: Store, shard: MdsShard) -> tuple[File, str | None]:
    """A folder that MDS has streamed from may hold a shard decompressed instead."""
    choices = [(shard.zip_data, shard.codec)] if shard.zip_data else []
    for stored, codec in [*choices, (shard.raw_data, None)]:
        try:
            file, _ = probe(folder.child(stored.basename), 1)
        except (NotFoundError, DeniedError):
            continue
        if file.size != stored.bytes:
            raise InputError(
                f"{file.shown} has {file.size:,} bytes, but its index says {stored.bytes:,}.\n"
                "It may be cut short or damaged. Get a whole copy."
            )
        return file, codec
    missing = folder.locate((shard.zip_data or shard.raw_data).basename)
    raise InputError(f"{missing} is in its index, but is missing or may not be read.")


class _Checked:
    """Reads a shard from start to end, and checks it against a hash if its index has one."""

    def __init__(self, stream: BinaryIO, hashes: dict[str, str]) -> None:
        self._stream = stream
        fast, slow = xxhash.algorithms_available, hashlib.algorithms_guaranteed
        names = [name for known in (fast, slow) for name in hashes if name in known]
        name = next((name for name in names if not name.startswith("shake")), None)
        self._expected = hashes[name] if name else None
        self._hash: Any = name and getattr(xxhash if name in fast else hashlib, name)()

    def read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise EOFError("it is shorter than its index says")
        if self._hash:
            self._hash.update(data)
        return data

    def finish(self) -> None:
        if self._stream.read(1):
            raise EOFError("it is longer than its index says")
        if self._hash and self._hash.hexdigest() != self._expected:
            raise EOFError("it does not match the hash in its index")


@dataclass(frozen=True)
class _MdsShard(FileSource):
    """It is read in one piece, since its compression and its hash cover the whole file."""

    shard: MdsShard
    codec: str | None
    skip_bad_rows: bool

    @property
    def size(self) -> int:
        return self.shard.raw_data.bytes

    def read(self) -> Iterator[Chunk]:
        with self._open() as stream:
            offsets, first = self._offsets(stream), 0
            while first < self.shard.samples:
                ends = offsets[first : first + _CHUNK_SAMPLES + 1].astype(np.int64)
                ends = ends[: max(2, np.searchsorted(ends, ends[0] + _CHUNK_SIZE))]
                if ends[-1] - ends[0] > MAX_SAMPLE_SIZE:
                    raise InputError(f"{self._place(first, 0)}: {TOO_LARGE}")
                data = stream.read(int(ends[-1] - ends[0]))
                samples = [data[low:high] for low, high in pairwise((ends - ends[0]).tolist())]
                yield from self._chunks(samples, first, int(ends[-1]) / self.size)
                first += len(samples)
            stream.finish()

    @contextmanager
    def _open(self) -> Iterator[_Checked]:
        is_snappy = self.codec == "snappy"  # It has no streaming form here.
        with Content(self.file, None, None if is_snappy else self.codec).open() as (stream, _):
            if is_snappy:
                if self.size > _MOST_SNAPPY_SAVES * self.file.size:
                    raise EOFError("it is too small for the size that its index states")
                stream = io.BytesIO(pa.decompress(stream.read(), self.size, "snappy", asbytes=True))
            yield _Checked(stream, self.shard.raw_data.hashes)

    def _offsets(self, stream: _Checked) -> Any:
        count = self.shard.samples
        if struct.unpack("<I", stream.read(4)) != (count,):
            raise EOFError("it does not hold as many samples as its index says")
        offsets = np.frombuffer(stream.read(4 * (count + 1)), "<u4")
        header = int(offsets[0]) - 4 * (count + 2)
        is_in_order = offsets[-1] == self.size and not (offsets[1:] < offsets[:-1]).any()
        if not is_in_order or not 0 <= header <= _LARGEST_HEADER:
            raise EOFError("its samples' offsets do not fit its size")
        stream.read(header)
        return offsets

    def _chunks(self, samples: list[bytes], first: int, done: float) -> Iterator[Chunk]:
        named = zip(self.shard.column_names, self.shard.column_encodings, strict=True)
        columns = {name: found for name, text in named if (found := encoding_named(text))}
        sizes = struct.Struct(f"<{self.shard.column_sizes.count(None)}I")
        place = functools.partial(self._place, first)
        maker = ChunkMaker(
            place, lambda row: shown(samples[row][:10_000]), self.skip_bad_rows, done
        )
        for chunk in maker.parse(samples, functools.partial(_record, columns, sizes)):
            kind = pa.struct({f.name: columns[f.name].kind or f.type for f in chunk.records.type})
            yield replace(chunk, records=conform(chunk.records, kind), originals=None)

    def _place(self, first: int, row: int) -> str:
        return f"{self.name}, sample {first + row + 1}"


def _record(columns: dict[str, Encoding], head: struct.Struct, data: bytes) -> dict[str, Any]:
    if len(data) < head.size:
        raise RecordError("it is too short for its columns. Get a sound copy.")
    record, sizes, start = {}, iter(head.unpack_from(data)), head.size
    for name, encoding in columns.items():
        stop = start + (next(sizes) if encoding.size is None else encoding.size)
        try:
            record[name] = encoding.decode(data[start:stop])
        except FAULTS as error:
            raise RecordError(
                f"{name!r} does not follow its encoding ({error!s:.200}). MDSWriter stores a "
                "bytes value unchecked, whatever the encoding. Write the dataset again."
            ) from None
        start = stop
    if start != len(data):
        raise RecordError("its values' sizes do not add up to its own. Get a sound copy.")
    return record


MDS = Format(
    _sources,
    rank=Rank.DATASETS,
    recognises=index.is_mds_file,
    folder=Folder(
        "an MDS dataset",
        index.INDEX_FILE,
        index.find_indexes,
        re.compile(r"index\.json|shard\.\d+\.mds(\.\w+)?"),
    ),
    write=export.write,
)
