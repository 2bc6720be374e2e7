"""The local files and folders that a builder names, which count as its input."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfmt.converters.source import File, probe
from shardfmt.errors import StorageError
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store

_MOST_HASHED_BYTES, _MOST_HASHED_FILES = 2**28, 1000
_DEEPEST = 6


@dataclass(frozen=True)
class Watched:
    files: list[File]
    """Those that are compared by content."""
    listing: list[Any]
    """What the folders hold."""

    @classmethod
    def of(cls, units: Any, attributes: Any, out: Store | None) -> "Watched":
        output = Path(out.location).expanduser().resolve() if out and not out.is_remote else None
        # An attribute such as a project's root has logs and checkpoints below it too.
        held = (p for p in _paths_in(attributes) if not _holds(p, output))
        paths = [p for p in dict.fromkeys([*_paths_in(units), *held]) if not _holds(p, Path.cwd())]
        found = [each for path in paths for each in _files_below(path, output)]
        size = sum(facts.st_size for _, _, facts in found)
        is_small = size <= _MOST_HASHED_BYTES and len(found) <= _MOST_HASHED_FILES
        files = []
        for path in [*filter(os.path.isfile, paths), *(path for path, _, _ in found if is_small)]:
            with suppress(StorageError):  # The builder may never read it.
                files.append(probe(LocalStore(path), 0)[0])
        return cls(files, [(name, is_small or (f.st_size, f.st_mtime_ns)) for _, name, f in found])


def _holds(folder: str, path: Path | None) -> bool:
    return path is not None and path.is_relative_to(os.path.realpath(folder))


def _paths_in(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        yield os.fspath(value)
    elif isinstance(value, list | tuple | Mapping) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item, depth + 1)


def _files_below(top: str, output: Path | None) -> Iterator[tuple[str, str, os.stat_result]]:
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
                yield path, os.path.relpath(path, top), os.stat(path)


BuilderFiles = Watched
