"""WebDataset tars: adjacent files that differ only in their endings make one sample."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

from shardfmt.converters.files.content import Content
from shardfmt.converters.findings import Finding, Found
from shardfmt.converters.formats.format import Format, Rank
from shardfmt.converters.formats.json.values import parse_value
from shardfmt.converters.formats.records import ChunkMaker, shown
from shardfmt.converters.formats.tar import members
from shardfmt.converters.source import Chunk, FileSource
from shardfmt.errors import InputError, RecordError
from shardfmt.format import shard, types

_CHUNK_SIZE = 2**22
_REMEMBERED_KEYS = 10**5
_NAME = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_DATA_FILES = re.compile(r"(jsonl|ndjson|parquet|arrow|csv|tsv)(\.\w+)?")
_PACKED = Finding(
    "of data files, read as a WebDataset with a sample for each file",
    "To convert the records in such an archive, unpack it first.",
    "archive",
)


@dataclass
class _Group:
    """The files of one sample, by ending."""

    key: str
    files: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    fault: str | None = None


@dataclass(frozen=True)
class _Tar(FileSource):
    """It is read in one piece, since only the header before it tells where a member starts."""

    content: Content
    skip_bad_rows: bool

    def read(self) -> Iterator[Chunk]:
        for number, chunk in enumerate(self._read()):
            endings = {*chunk.originals[0]} - {"__key__"} if chunk.originals else set()
            is_packed_data = not number and endings and all(map(_DATA_FILES.fullmatch, endings))
            yield replace(chunk, findings=[Found(_PACKED, self.name)]) if is_packed_data else chunk

    def _read(self) -> Iterator[Chunk]:
        groups: list[_Group] = []
        size = 0
        with self.content.open() as (stream, position):
            for group in self._checked(self._groups(stream)):
                groups.append(group)
                if (size := size + group.size) >= _CHUNK_SIZE:
                    yield from self._chunks(groups, position() / self.size)
                    groups, size = [], 0
        if groups:
            yield from self._chunks(groups, 1)

    def _groups(self, stream: BinaryIO) -> Iterator[_Group]:
        group = None
        for member in members.members(stream):
            is_link = member.islnk() or member.issym()
            if not (match := _NAME.fullmatch(member.name)) or not (member.isreg() or is_link):
                members.pass_over(stream, member)
                continue
            key, ending = match[1], match[2].lower()
            if group is None or group.key != key:
                yield from [group] if group else []
                group = _Group(key)
            group.size += member.size + 512
            if group.size > shard.MAX_SAMPLE_SIZE or len(group.files) >= types.MAX_FIELDS:
                many = len(group.files) >= types.MAX_FIELDS
                fault = types.too_many_columns() if many else shard.TOO_LARGE
                raise InputError(f"{self._place(key)}: {fault}")
            if is_link:
                group.fault = (
                    f"{member.name!r} is a link. Pack with --dereference --hard-dereference."
                )
            elif ending in group.files or ending == "__key__":
                group.fault = f"it has two files that end in {ending!r}. Rename one."
            group.files[ending] = b"" if is_link else members.data_of(stream, member)
        yield from [group] if group else []

    def _checked(self, groups: Iterator[_Group]) -> Iterator[_Group]:
        """Notices a sample whose files lie apart, which would otherwise give several samples."""
        seen: dict[int, int] = {}
        for group in groups:
            key, endings = hash(group.key), hash(frozenset(group.files))
            if seen.get(key, endings) != endings:
                raise InputError(
                    f"{self._place(group.key)}: its files do not lie next to each other. "
                    "Pack the archive again with `tar --sort=name`."
                )
            if len(seen) < _REMEMBERED_KEYS:
                seen[key] = endings
            yield group

    def _chunks(self, groups: list[_Group], done: float) -> Iterator[Chunk]:
        maker = ChunkMaker(
            lambda row: self._place(groups[row].key),
            lambda row: _shown(groups[row]),
            self.skip_bad_rows,
            min(1, done),
        )
        return maker.parse(groups, _record)

    def _place(self, key: str) -> str:
        return f"{self.name}, sample {key!r}"


def _record(group: _Group) -> dict[str, Any]:
    if group.fault:
        raise RecordError(group.fault)
    record: dict[str, Any] = {"__key__": group.key}
    for ending, data in group.files.items():
        try:
            record[ending] = _DECODERS.get(ending.rpartition(".")[2], bytes)(data)
        except UnicodeDecodeError:
            raise RecordError(f"its {ending!r} file is not UTF-8. Save it as UTF-8.") from None
        except RecordError as error:
            raise RecordError(f"in its {ending!r} file, {error}") from None
    return record


def _shown(group: _Group) -> str:
    return "\n".join(
        f"{group.key!a} {e!a}: {shown(data[:1000])}" for e, data in group.files.items()
    )


def _label(data: bytes) -> int | str:
    return int(data) if re.fullmatch(rb"\s*(0|-?[1-9]\d{0,17})\s*", data) else data.decode()


def _array(data: bytes) -> Any:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises errors of many kinds.
        raise RecordError(f"the array cannot be read ({error}). Save it again.") from None
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise RecordError(f"the array holds {array.dtype}, but only plain numbers can be stored.")
    return array.astype(array.dtype.newbyteorder("=")) if array.ndim else array.item()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript"], bytes.decode),
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], _label),
    **dict.fromkeys(["json", "jsn"], parse_value),
    "npy": _array,
}

WEBDATASET = Format(
    lambda content, options: [_Tar(content.file, content.recognised(), options.skip_bad_rows)],
    endings=(".tar", ".tgz"),
    rank=Rank.ARCHIVES,
    recognises=lambda content, suggested: members.is_tar(content.head()),
)
