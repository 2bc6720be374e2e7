"""Telling whether the input is the one that a dataset was made from, wherever it now lies.

A manifest may hold no time and no path, so it has a digest of the input's bytes, which the units
take as they go. A rerun hashes the input again, unless that is large and older than the manifest.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import xxhash

from shardfmt.converters.formats.generators import Generated
from shardfmt.converters.rerun.code_hash import code_digest
from shardfmt.converters.source import File, Inputs
from shardfmt.errors import StorageError
from shardfmt.format.checksums import digest
from shardfmt.format.history import REVISION
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.remote import RemoteStore

_STRETCH_SIZE = 2**23
_ALWAYS_HASHED = 2**28
_SAMPLED_FILES, _SAMPLE_SIZE = 4, 2**10
_ENDING = re.compile(r"\.([A-Za-z]+)(?:\.(?:gz|zst|bz2|xz))?$")

Stretch = tuple[File, int]
"""A file, and where a stretch of it starts."""


class InputHash:
    """Two digests of the input: a cheap one of its outline, and one of all its bytes."""

    def __init__(
        self, inputs: Inputs, own_paths: Collection[str] = (), revision: int = REVISION
    ) -> None:
        """The last two are those of the conversion that the input is to be compared with."""
        self.files: list[File] = []
        outline = {
            split: [self._add(source, own_paths, revision) for source in sources]
            for split, sources in inputs.items()
        }
        self.outline = code_digest(outline, self._samples())
        self._is_remote = any(file.folder.is_remote for file in self.files)

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        return [(f, start) for f in self.files for start in range(0, f.size, _STRETCH_SIZE)]

    @functools.cached_property
    def content(self) -> str:
        return digest(hash_stretches(self.stretches))

    def has_content(self, content: str, when: float | None) -> bool:
        """Whether the input still has the digest `content`, which was committed at `when`.

        Large input whose files are all older than that commit is not read again.
        """
        if when is not None and sum(file.size for file in self.files) > _ALWAYS_HASHED:
            times = map_ahead(_modified, self.files, self._is_remote)
            if all(time is not None and time < when for time in times):
                return True
        return self.content == content

    def _add(self, source: Any, own_paths: Collection[str], revision: int) -> Any:
        """Returns its outline. Of a file's name, only the ending can decide how it is read."""
        listing = None
        if isinstance(source, Generated):
            files, listing = source.files.compared(own_paths, revision)
        else:
            files = list(_files_in(source))
        self.files += files
        outline = [(file.size, _ENDING.findall(file.shown)) for file in files]
        if embedded := getattr(source, "embedded", None):
            self.files += embedded
            return [outline, _embedded_outline(embedded), getattr(source, "class_labels", None)]
        return (outline or source.identity) if listing is None else outline + listing

    def _samples(self) -> list[bytes]:
        """Enough to tell apart large files of one size, without a request for each."""
        files = self.files[:: len(self.files) // _SAMPLED_FILES + 1]
        return [
            file.store.read("", file.size // 2, min(_SAMPLE_SIZE, file.size - file.size // 2))
            for file in files
        ]


def _embedded_outline(files: Sequence[File]) -> str:
    """A media file's name counts too, as it is stored, and its folder may be its class."""
    return digest("\0".join(f"{file.name!r} {file.size}" for file in files).encode())


def _modified(file: File) -> float | None:
    return file.store.modified("") if file.modified is None else file.modified


def hash_stretches(stretches: Sequence[Stretch]) -> bytes:
    is_remote = any(file.folder.is_remote for file, _ in stretches)
    return b"".join(map_ahead(_hashed, stretches, is_remote))


def _hashed(stretch: Stretch) -> bytes:
    file, start = stretch
    hasher, stop = xxhash.xxh3_128(), min(file.size, start + _STRETCH_SIZE)
    if isinstance(file.folder, RemoteStore):
        reply = file.folder.get(file.name, start, stop - start)
        if file.version and reply.version and reply.version != file.version:
            raise StorageError(f"{file.shown} changed while it was being read. Run again.")
        hasher.update(reply.data)
    else:
        for first in range(start, stop, 2**20):
            hasher.update(file.folder.read(file.name, first, min(2**20, stop - first)))
    return hasher.digest()


def _files_in(value: Any) -> Iterator[File]:
    """Each kind of source keeps its files somewhere among its fields."""
    if isinstance(value, File):
        yield value
    elif dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        yield from {file.shown: file for each in fields for file in _files_in(each)}.values()
