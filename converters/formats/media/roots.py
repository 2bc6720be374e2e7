"""Finding the folder from which the paths in a manifest's field start."""

import re
from collections.abc import Sequence
from contextlib import suppress
from posixpath import basename

from shardfmt.converters.formats.media.paths import Finder, Paths
from shardfmt.errors import InputError, RecordError
from shardfmt.options import quoted
from shardfmt.storage.store import Store

HUGGING_FACES = re.compile(r"(.+_)?file_names?")
"""The names by which Hugging Face marks a field of paths."""

_USUAL_FOLDERS = ("clips", "images", "audio", "wavs")
_OWN_NAME = re.compile(r"([^\W_]+)(_(file_?name|file_?path|path|file)s?)?", re.IGNORECASE)


class Folders:
    """A manifest's own folder, and those in it that may hold its files."""

    def __init__(self, manifest: str, folder: Store, finder: Finder) -> None:
        self._manifest, self._folder, self._finder = manifest, folder, finder
        stem = basename(manifest).partition(".")[0] or "."
        self._names = (stem, f"{stem}_images", *_USUAL_FOLDERS)

    def has(self, paths: Paths, text: str) -> bool:
        """Whether a text names a file."""
        with suppress(RecordError):
            return self._finder.find(paths.locate(text)) is not None
        return False

    def count(self, paths: Paths, texts: list[str]) -> int:
        return sum(self.has(paths, text) for text in texts)

    def with_files(self, key: str, texts: list[str], keys: Sequence[str] = ()) -> Paths | None:
        """The paths under which most of a field's texts name files. It raises if in doubt.

        The manifest's own folder wins a tie. A subfolder that is named after one of the `keys` is
        that field's, so `image` and `mask` find images/ and masks/.
        """
        own = paths_in(self._folder, key)
        if (own_count := self.count(own, texts)) == len(texts):
            return own if texts else None
        own_names = _named_after(key)
        paths = {n: paths_in(self._folder.child(n), key) for n in (*own_names, *self._names)}
        counts = {name: self.count(paths[name], texts) for name in paths}
        taken = {name for other in keys if other != key for name in _named_after(other)}
        if any(counts[name] for name in own_names):  # Even if it lacks some of its files.
            taken = taken.union(_USUAL_FOLDERS).difference(own_names)
        fitting = [name for name in counts if counts[name]]
        fitting = [name for name in fitting if name not in taken] or fitting
        if (most := max((counts[name] for name in fitting), default=0)) <= own_count:
            return own if own_count else None
        fitting = [name for name in fitting if counts[name] == most]
        if len(set(map(str.casefold, fitting))) > 1:  # Some file systems ignore the case.
            raise InputError(
                f"In {self._manifest}, the names in {key!r} fit files in several folders, "
                f"{quoted(fitting)}. Start each path with its folder."
            )
        return paths[fitting[0]]


def paths_in(folder: Store, key: str) -> Paths:
    """Hugging Face's own rule is that its fields name only files in their folder."""
    return Paths(folder, may_leave=not HUGGING_FACES.fullmatch(key))


def _named_after(key: str) -> tuple[str, ...]:
    """Such as mask/ and masks/ for the field `mask_path`."""
    match = _OWN_NAME.fullmatch(key)
    words = (match[1], match[1].lower(), match[1].title()) if match else ()
    return tuple(word + ending for word in words for ending in ("", "s"))
