"""A dataset's manifest, and the names of its files."""

import base64
import functools
from typing import Annotated, Any

import msgspec
import pyarrow as pa

from shardfmt.errors import DamageError, StorageError
from shardfmt.format import types
from shardfmt.format.checksums import digest

FORMAT = 1
MASKED_FORMAT = 2
"""The same with a loss mask, which a reader of format 1 would ignore and train on everything."""

FILE_PATTERN = r"shards/[0-9a-f]{32}\.arrows\.zst|index/[0-9a-f]{32}\.index"

# Files are named by digest alone, so a manifest cannot point outside its dataset.
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_FAULTS = (LookupError, TypeError, ValueError, OSError, msgspec.ValidationError, pa.ArrowException)
_HEAD = b'{"checksum":"%s",\n'
_HEAD_SIZE = len(_HEAD % bytes(32))


def shard_file(name: str) -> str:
    return f"shards/{name}.arrows.zst"


def index_file(name: str) -> str:
    return f"index/{name}.index"


def digest_of(file: str) -> str:
    return file.rpartition("/")[2].partition(".")[0]


def manifest_file(number: int) -> str:
    return f"versions/{number:06d}.json"


class Shard(msgspec.Struct, frozen=True):
    name: Digest
    content: Digest
    size: Count
    samples: Count
    runs: Count
    schema: bytes
    index_size: Count
    index_checksum: int

    @property
    def file(self) -> str:
        return shard_file(self.name)


class Lengths(msgspec.Struct, frozen=True):
    """The index files with the lengths of some consecutive samples, by column."""

    samples: Count
    columns: dict[str, Digest]


class ListColumn(msgspec.Struct, frozen=True):
    """The sizes of a column of number lists, and whether any list holds a null."""

    tokens: Count
    longest: Count
    null_items: bool


class Tokenizer(msgspec.Struct, frozen=True):
    name: str
    fingerprint: Digest
    column: str
    vocab_size: Count
    eos_id: Count
    pad_id: Count


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    fingerprint: Digest
    names: dict[str, Count] = {}
    """The number of each named version, up to this one."""
    schema: bytes
    tokenizer: Tokenizer | None = None
    made_with: dict[str, Any] = {}
    lists: dict[str, ListColumn]
    runs: list[Digest]
    lengths: list[Lengths]
    shards: list[Shard]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def format(self) -> int:
        return MASKED_FORMAT if types.LOSS_MASK in self.lists else FORMAT

    def indexes(self) -> list[str]:
        lengths = (name for part in self.lengths for name in part.columns.values())
        return list(dict.fromkeys([*self.runs, *lengths]))

    def files(self) -> list[str]:
        """Every file that this version needs, but for the manifest."""
        return [*(shard.file for shard in self.shards), *map(index_file, self.indexes())]

    def same_lengths(self, a: str, b: str) -> bool:
        """Whether two list columns are equally long in every sample."""
        return all(part.columns.get(a) == part.columns.get(b) for part in self.lengths)


def fingerprint(schema: bytes, shards: list[Shard]) -> str:
    return digest(schema + b"".join(bytes.fromhex(shard.content) for shard in shards))


def decode_schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def stored_type(shards: list[Shard]) -> pa.StructType:
    """A type that holds the samples of all these shards, without their ids."""
    kinds = (pa.struct(decode_schema(schema)) for schema in dict.fromkeys(s.schema for s in shards))
    joint = functools.reduce(types.unify, kinds, pa.struct([]))
    return pa.struct([field for field in joint if field.name != types.ID])


def encode_manifest(manifest: Manifest | None) -> bytes:
    """The manifest's file. None gives the stub that keeps the number of a removed version."""
    if manifest is None:
        return _sealed({"format": FORMAT, "removed": True})
    fields = msgspec.to_builtins(manifest)
    shards = fields.pop("shards")
    # Shards mostly share a few schemas, so each is listed once.
    schemas = {text: n for n, text in enumerate(dict.fromkeys(s["schema"] for s in shards))}
    for shard in shards:
        shard["schema"] = schemas[shard["schema"]]
        shard["index_checksum"] = f"{shard['index_checksum']:016x}"
    fields |= {"shard_schemas": list(schemas), "shards": shards}
    return _sealed({"format": manifest.format, **fields})


def decode_manifest(data: bytes, place: str) -> Manifest | None:
    """The reverse of `encode_manifest`. `place` names the file in errors."""

    def damaged(fault: str) -> DamageError:
        return DamageError.at(place, f"is damaged: {fault}")

    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise damaged("it is not a JSON object") from None
    number = fields.get("format", FORMAT)
    is_known = number in (FORMAT, MASKED_FORMAT)
    unknown = f"has format version {number!r}, but this release of shardfmt reads versions 1 and 2"
    if data[:_HEAD_SIZE] != _HEAD % digest(data[_HEAD_SIZE:]).encode():
        raise damaged("it does not match its checksum" + (f", and {unknown}" * (not is_known)))
    if not is_known:
        raise StorageError(f"{place} {unknown}.\nUpgrade shardfmt.")
    if fields.get("removed"):
        return None
    try:
        schemas = [base64.b64decode(text) for text in fields["shard_schemas"]]
        for shard in fields["shards"]:
            shard["schema"] = schemas[shard["schema"]]
            shard["index_checksum"] = int(shard["index_checksum"], 16)
        manifest = msgspec.convert(fields, Manifest)
        kind = pa.struct(decode_schema(manifest.schema))
        if types.unify(kind, stored_type(manifest.shards), exact=False) != kind:
            raise ValueError("its columns cannot hold what its shards do")
        if {*manifest.lists} != {f.name for f in kind if types.is_number_list(f.type)}:
            raise ValueError("its lists are not its columns of number lists")
        # A sample's id takes 16 bytes, and zstd makes at most 2**15 of one.
        if any(s.index_size > s.size or s.samples > s.size * 2**11 for s in manifest.shards):
            raise ValueError("a shard lists more than its size allows")
        if sum(part.samples for part in manifest.lengths) != manifest.samples:
            raise ValueError("its shards and its lengths cover different samples")
    except _FAULTS as error:
        raise damaged(f"it does not follow the format ({error!r})") from None
    return manifest


def _sealed(fields: dict[str, Any]) -> bytes:
    """`fields` as JSON, one key a line, after a first line with the checksum of the others."""
    lines = [msgspec.json.encode({key: value})[1:-1] for key, value in fields.items()]
    body = b",\n".join(lines) + b"}\n"
    return _HEAD % digest(body).encode() + body
