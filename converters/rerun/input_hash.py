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
        self._is_remote = any(file.store.is_remote for file in self.files)

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        return [(f, start) for f in self.files for start in range(0, f.size, _STRETCH_SIZE)]

    @functools.cached_property
    def content(self) -> str:
        hashes = map_ahead(lambda each: hash_stretches([each]), self.stretches, self._is_remote)
        return digest(b"".join(hashes))

    def has_content(self, content: str, when: float | None) -> bool:
        """Whether it has the bytes that it had for a commit at the time `when`."""
        if when is not None and sum(file.size for file in self.files) > _ALWAYS_HASHED:
            times = map_ahead(lambda file: file.store.modified(""), self.files, self._is_remote)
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
        return (outline or source.identity) if listing is None else outline + listing

    def _samples(self) -> list[bytes]:
        """Enough to tell apart large files of one size, without a request for each."""
        files = self.files[:: len(self.files) // _SAMPLED_FILES + 1]
        return [
            file.store.read("", file.size // 2, min(_SAMPLE_SIZE, file.size - file.size // 2))
            for file in files
        ]


def hash_stretches(stretches: Sequence[Stretch]) -> bytes:
    hashes = (_hashed(f, start, min(f.size, start + _STRETCH_SIZE)) for f, start in stretches)
    return b"".join(hashes)


def _hashed(file: File, start: int, stop: int) -> bytes:
    hasher = xxhash.xxh3_128()
    if isinstance(file.store, RemoteStore):
        reply = file.store.get("", start, stop - start)
        if file.identity and reply.version and reply.version not in file.identity:
            raise StorageError(f"{file.shown} changed while it was being read. Run again.")
        hasher.update(reply.data)
    else:
        for first in range(start, stop, 2**20):
            hasher.update(file.store.read("", first, min(2**20, stop - first)))
    return hasher.digest()


def _files_in(value: Any) -> Iterator[File]:
    """Each kind of source keeps its files somewhere among its fields."""
    if isinstance(value, File):
        yield value
    elif dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        yield from {file.shown: file for each in fields for file in _files_in(each)}.values()
