"""Telling whether a version was made from the same input, with the same options and code.

A manifest may hold no time and no path, so it has a digest of the input's bytes, which the units
take as they go. A rerun hashes the input again, unless that is large and older than the manifest.
"""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import xxhash

from shardfmt.converters.formats.generators import Generated
from shardfmt.converters.options import Options
from shardfmt.converters.rerun.code_hash import code_digest
from shardfmt.converters.rerun.settings import settings_of, tokens_asked
from shardfmt.converters.source import File, Inputs
from shardfmt.converters.tokens.tokenize import Tokenizing, TokenOptions
from shardfmt.errors import StorageError
from shardfmt.format.checksums import digest
from shardfmt.format.history import Conversion
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.remote import RemoteStore

_STRETCH_SIZE = 2**23
_ALWAYS_HASHED = 2**28
_SAMPLED_FILES, _SAMPLE_SIZE = 4, 2**10
_ENDING = re.compile(r"\.([A-Za-z]+)(?:\.(?:gz|zst|bz2|xz))?$")

Stretch = tuple[File, int]
"""A file, and where a stretch of it starts."""


class Recipe:
    def __init__(self, inputs: Inputs, options: Options) -> None:
        sources = [source for each in inputs.values() for source in each]
        self._options = options
        given = {n: getattr(options, n) for n in inspect.signature(TokenOptions.of).parameters}
        self._tokens = TokenOptions.of(**given)
        self._files = [file for source in sources for file in _files_of(source)]
        named = [getattr(source, "class_labels", {}) for source in sources]
        self.class_labels = {column: names for each in named for column, names in each.items()}
        self._is_remote = any(file.store.is_remote for file in self._files)
        built = [
            source.identity or code_digest(source.code, source.units)
            for source in sources
            if isinstance(source, Generated)
        ]
        outline = {split: list(map(_outline, each)) for split, each in inputs.items()}
        given = settings_of(options) | {
            "input": code_digest(outline, self._samples()),
            "builder": code_digest(built) if built else None,
        }
        kept = {name: value for name, value in given.items() if value is not None}
        self.settings: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(kept))

    @functools.cached_property
    def tokenizing(self) -> Tokenizing | None:
        return self._tokens.load()

    @functools.cached_property
    def tokens(self) -> str | None:
        return self.tokenizing.identity if self.tokenizing else None

    @functools.cached_property
    def tokens_asked(self) -> str | None:
        return tokens_asked(self._options)

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        return [(f, start) for f in self._files for start in range(0, f.size, _STRETCH_SIZE)]

    @functools.cached_property
    def content(self) -> str:
        hashes = map_ahead(lambda each: hash_stretches([each]), self.stretches, self._is_remote)
        return digest(b"".join(hashes))

    def job(self, tokens: str | None, *more: Any) -> str:
        """The same for calls that can use each other's units, also those of an earlier run."""
        stamps = [file.identity or self.content for file in self._files]
        return code_digest(self.settings, tokens, stamps, more)[:16]

    def differences(self, made: Conversion, when: float | None) -> list[str]:
        """What has changed since a conversion that was committed at the time `when`."""
        ours, theirs = self.settings, made.settings
        changed = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        is_as_asked = self.tokens_asked is not None and self.tokens_asked == made.tokens_asked
        if not is_as_asked and self.tokens != made.tokens:
            changed.append("tokenizer")
        if not changed and not self._is_older_than(when) and self.content != made.content:
            changed.append("input")
        return changed

    def _is_older_than(self, when: float | None) -> bool:
        if when is None or sum(file.size for file in self._files) <= _ALWAYS_HASHED:
            return False
        times = map_ahead(lambda file: file.store.modified(""), self._files, self._is_remote)
        return all((math.inf if time is None else time) < when for time in times)

    def _samples(self) -> list[bytes]:
        """Enough to tell apart large files of one size, without a request for each."""
        files = self._files[:: len(self._files) // _SAMPLED_FILES + 1]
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


def _outline(source: Any) -> Any:
    """A file's ending can decide how it is read. The rest of its name cannot."""
    files = [(file.size, _ENDING.findall(file.shown)) for file in _files_of(source)]
    if isinstance(source, Generated):
        return files + (getattr(source, "files", None) or source.watched).listing
    return files or source.identity


def _files_of(source: Any) -> Iterator[File]:
    """Each kind of source keeps its file somewhere among its fields."""
    if isinstance(source, File):
        yield source
    elif isinstance(source, Generated):
        yield from (getattr(source, "files", None) or source.watched).files
    elif dataclasses.is_dataclass(source):
        found = (
            f for each in dataclasses.fields(source) for f in _files_of(getattr(source, each.name))
        )
        yield from {file.shown: file for file in found}.values()
