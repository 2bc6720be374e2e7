"""The local files and folders that a builder names, which count as its input.

What a builder itself puts there while it runs, such as its downloads, is no input. The commit notes
those paths in the manifest, and a rerun leaves them out.
"""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardfmt.converters.source import File, probe
from shardfmt.errors import StorageError
from shardfmt.format.checksums import digest
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

_MOST_HASHED_BYTES, _MOST_HASHED_FILES = 2**28, 1000
_DEEPEST = 6


class _Listed(NamedTuple):
    """A file that a builder names, or that lies in a folder that it names."""

    named: str
    path: str
    stat: os.stat_result
    is_in_object: bool
    """Whether only a field of a unit names it, which revision 0 did not look at."""


@dataclass(frozen=True)
class BuilderFiles:
    """The files that a builder names, as they were when the call began."""

    units: Any
    attributes: Any
    output: Path | None
    listed: list[_Listed]

    @classmethod
    def of(cls, units: Any, attributes: Any, out: Store | None) -> "BuilderFiles":
        output = Path(out.location).expanduser().resolve() if out and not out.is_remote else None
        return cls(units, attributes, output, list(_list(units, attributes, output)))

    def compared(self, own_paths: Collection[str], revision: int) -> tuple[list[File], list[Any]]:
        """The files to compare by content, and what the folders hold."""
        listed = [
            each
            for each in self.listed
            if (revision or not each.is_in_object)
            and not (own_paths and any(_key(path) in own_paths for path in _way_to(each)))
        ]
        in_folders = [each for each in listed if each.path != each.named]
        size = sum(each.stat.st_size for each in in_folders)
        is_small = size <= _MOST_HASHED_BYTES and len(in_folders) <= _MOST_HASHED_FILES
        hashed = [each for each in listed if each.path == each.named]
        files = []
        for each in hashed + (in_folders if is_small else []):
            with suppress(StorageError):  # The builder may never read it.
                files.append(probe(LocalStore(each.path), 0)[0])
        return files, [
            (os.path.relpath(path, named), is_small or (stat.st_size, stat.st_mtime_ns))
            for named, path, stat, _ in in_folders
        ]

    def own_paths(self) -> set[str]:
        """A key for each file that has appeared since, or for its topmost folder that had none."""
        old = {path for each in self.listed for path in _way_to(each)}
        return {
            _key(new[0])
            for each in _list(self.units, self.attributes, self.output)
            if (new := [path for path in _way_to(each) if path not in old])
        }


def _list(units: Any, attributes: Any, output: Path | None) -> Iterator[_Listed]:
    # An attribute such as a project's root has logs and checkpoints below it too.
    held = (path for path in _paths_in(attributes) if not _holds(path, output))
    paths = dict.fromkeys([*_paths_in(units), *held], False)
    for path in _paths_in(units, in_objects=True):
        paths.setdefault(path, True)
    for named, is_in_object in paths.items():
        if not _holds(named, Path.cwd()):
            for path in [named] if os.path.isfile(named) else _files_below(named, output):
                with suppress(FileNotFoundError):  # Another rank's download has just been renamed.
                    yield _Listed(named, path, os.stat(path), is_in_object)


def _way_to(file: _Listed) -> list[Path]:
    """From the path that the builder names down to the file."""
    path, depth = Path(file.path), len(Path(file.named).parts)
    return [each for each in (*reversed(path.parents), path) if len(each.parts) >= depth]


def _key(path: Path) -> str:
    return digest(os.fsencode(path))[:12]


def _holds(folder: str, path: Path | None) -> bool:
    return path is not None and path.is_relative_to(os.path.realpath(folder))


def _paths_in(value: Any, in_objects: bool = False, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        yield os.fspath(value)
    elif depth < _DEEPEST:
        if in_objects and dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if isinstance(value, list | tuple | Mapping):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from _paths_in(item, in_objects, depth + 1)


def _files_below(top: str, output: Path | None) -> Iterator[str]:
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        real = Path(folder).resolve()
        if real in seen or (output and real.is_relative_to(output)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(path := os.path.join(folder, name)):
                yield path
