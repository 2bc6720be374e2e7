"""A dataset's manifest, and the names of its files."""

import base64
import functools
from typing import Annotated, Any, NamedTuple

import msgspec
import pyarrow as pa

from shardfmt.errors import DamageError, StorageError
from shardfmt.format import types
from shardfmt.format.checksums import digest
from shardfmt.format.compression import COMPRESSIONS, ZSTD

FORMAT = 3
"""What is written. Formats 1 and 2 are still read, and their shards may be part of a version."""
_FORMATS = (1, 2, FORMAT)

FILE_PATTERN = (
    r"shards/[0-9a-f]{32}\.arrows(\.zst)?|large/[0-9a-f]{32}\.arrows"
    r"|index/[0-9a-f]{32}\.(index|blocks)"
)

# Files are named by digest alone, so a manifest cannot point outside its dataset.
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_FAULTS = (LookupError, TypeError, ValueError, OSError, msgspec.ValidationError, pa.ArrowException)
_OPTIONAL_KEYS = ("declared", "blocks", "earlier")
_HEAD = b'{"checksum":"%s",\n'
_HEAD_SIZE = len(_HEAD % bytes(32))


def shard_file(name: str, compression: str = ZSTD) -> str:
    return f"shards/{name}.arrows.zst" if compression == ZSTD else f"shards/{name}.arrows"


def large_file(name: str) -> str:
    return f"large/{name}.arrows"


def blocks_file(name: str) -> str:
    return f"index/{name}.blocks"


def index_file(name: str) -> str:
    return f"index/{name}.index"


def digest_of(file: str) -> str:
    return file.rpartition("/")[2].partition(".")[0]


def manifest_file(number: int) -> str:
    return f"versions/{number:06d}.json"


class File(NamedTuple):
    """A file of a dataset, by its path from the dataset's folder."""

    path: str
    size: int


class Sized(msgspec.Struct, frozen=True):
    """A file of large values or of block tables, as a manifest lists it."""

    name: Digest
    size: Count


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shard's entry in a manifest."""

    name: Digest
    content: Digest
    size: Count
    samples: Count
    runs: Count
    schema: bytes
    index_size: Count
    index_checksum: int
    """These two are of its block table."""
    format: int = 1
    """1 or 3: format 2 changed nothing in shards."""
    compression: str = ZSTD
    large: dict[str, Sized] = {}
    """The file of each column that has its large values apart."""

    @property
    def file(self) -> str:
        return shard_file(self.name, self.compression)

    def files(self) -> list[File]:
        """The shard itself, and then its files of large values."""
        large = (File(large_file(each.name), each.size) for each in self.large.values())
        return [File(self.file, self.size), *large]


class Lengths(msgspec.Struct, frozen=True):
    """The index files with the lengths of some consecutive samples, by column."""

    samples: Count
    columns: dict[str, Digest]


class ListColumn(msgspec.Struct, frozen=True):
    """The sizes of a column of number lists, and whether any list holds a null."""

    tokens: Count
    longest: Count
    null_items: bool


class Tokenizer(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a manifest notes of the tokeniser that made its tokens."""

    name: str
    fingerprint: Digest
    column: str
    vocab_size: Count
    eos_id: Count
    pad_id: Count
    columns: tuple[str, ...] = ()
    """All the columns of tokens, if there are several. `column` is the first."""

    @property
    def token_columns(self) -> tuple[str, ...]:
        return self.columns or (self.column,)


class Declared(msgspec.Struct, frozen=True):
    """The end and pad tokens that the user stated for data that was tokenised elsewhere."""

    eos_id: Count | None = None
    pad_id: Count | None = None


class Earlier(msgspec.Struct, frozen=True, omit_defaults=True):
    """A version that was appended to. It notes only what the later version cannot show."""

    format: int
    fingerprint: Digest
    shards: Count
    lists: dict[str, ListColumn]
    schema: bytes | None = None
    """None if the version after it has the same."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """One version of a dataset: its schema, and every file that belongs to it.

    `docs/format.md` explains each field.
    """

    format: int = FORMAT
    fingerprint: Digest
    names: dict[str, Count] = {}
    """The number of each named version, up to this one."""
    schema: bytes
    tokenizer: Tokenizer | None = None
    declared: Declared | None = None
    made_with: dict[str, Any] = {}
    lists: dict[str, ListColumn]
    runs: list[Digest]
    blocks: list[Sized] = []
    """The files that, end to end, hold the block tables of the shards of format 3."""
    lengths: list[Lengths]
    earlier: list[Earlier] = []
    """The versions that this one grew from by appends, oldest first."""
    shards: list[Shard]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def stored_size(self) -> int:
        """The bytes of its shards and their large values."""
        return sum(file.size for shard in self.shards for file in shard.files())

    @property
    def eos_id(self) -> int | None:
        """The end token: the tokeniser's, or else the declared one."""
        return (self.tokenizer or self.declared or Declared()).eos_id

    @property
    def pad_id(self) -> int | None:
        """The pad token likewise, or else the end token."""
        pad_id = (self.tokenizer or self.declared or Declared()).pad_id
        return self.eos_id if pad_id is None else pad_id

    def indexes(self) -> list[str]:
        lengths = (name for part in self.lengths for name in part.columns.values())
        return list(dict.fromkeys([*self.runs, *lengths]))

    def index_files(self) -> list[str]:
        blocks = dict.fromkeys(blocks_file(file.name) for file in self.blocks)
        return [*map(index_file, self.indexes()), *blocks]

    def files(self) -> list[str]:
        """Every file that this version needs, but for the manifest."""
        return [
            *(file.path for shard in self.shards for file in shard.files()),
            *self.index_files(),
        ]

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
    joint = functools.reduce(types.unify, map(types.without_references, kinds), pa.struct([]))
    return pa.struct([field for field in joint if field.name != types.ID])


def encode_manifest(manifest: Manifest | None) -> bytes:
    """The manifest's file. None gives the stub that keeps the number of a removed version."""
    if manifest is None:
        return _sealed({"format": 1, "removed": True})
    fields = msgspec.to_builtins(manifest)
    shards = fields.pop("shards")
    fields = {key: value for key, value in fields.items() if value or key not in _OPTIONAL_KEYS}
    # Shards mostly share a few schemas, so each is listed once.
    schemas = {text: n for n, text in enumerate(dict.fromkeys(s["schema"] for s in shards))}
    for shard in shards:
        shard["schema"] = schemas[shard["schema"]]
        if shard.get("compression") == ZSTD:  # msgspec omits only the default's very object.
            del shard["compression"]
        shard["index_checksum"] = f"{shard['index_checksum']:016x}"
    fields |= {"shard_schemas": list(schemas), "shards": shards}
    return _sealed(fields)


def decode_manifest(data: bytes, place: str) -> Manifest | None:
    """The reverse of `encode_manifest`. `place` names the file in errors."""

    def damaged(fault: str) -> DamageError:
        return DamageError.at(place, f"is damaged: {fault}")

    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise damaged("it is not a JSON object") from None
    number = fields.setdefault("format", 1)
    is_known = number in _FORMATS
    unknown = f"has format version {number!r}, but this release of shardfmt reads versions 1 to 3"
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
        _check_shards(manifest)
    except _FAULTS as error:
        raise damaged(f"it does not follow the format ({error!r})") from None
    return manifest


def _check_shards(manifest: Manifest) -> None:
    """Raise `ValueError` unless the shards agree with what the manifest says around them."""
    shards = manifest.shards
    formats = {1, FORMAT} if manifest.format == FORMAT else {1}
    if any(s.format not in formats or s.compression not in COMPRESSIONS for s in shards):
        raise ValueError("a shard has an unknown format or compression")
    if sum(s.index_size for s in shards if s.format == FORMAT) != sum(
        file.size for file in manifest.blocks
    ):
        raise ValueError("its shards and its block tables differ")
    for schema, large in {(s.schema, frozenset(s.large)) for s in shards}:
        columns = {f.name: f.type for f in decode_schema(schema) if types.is_references(f.type)}
        kinds = {name: types.stored_references(types.referenced(columns[name])) for name in large}
        if columns != kinds:
            raise ValueError("a shard's references and its files of large values differ")


def _sealed(fields: dict[str, Any]) -> bytes:
    """`fields` as JSON, one key a line, after a first line with the checksum of the others."""
    lines = [msgspec.json.encode({key: value})[1:-1] for key, value in fields.items()]
    body = b",\n".join(lines) + b"}\n"
    return _HEAD % digest(body).encode() + body
