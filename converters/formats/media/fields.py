"""Finding out which fields of a manifest name its files."""

import functools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

from shardfmt.converters.formats.media.embed import (
    DURATION,
    FileField,
    is_number,
    records_of,
)
from shardfmt.converters.formats.media.implied import ID_ENDINGS, images_in_chat, with_ending
from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.converters.formats.media.paths import URL, Finder, Paths
from shardfmt.converters.formats.media.roots import HUGGING_FACES, Folders, paths_in
from shardfmt.converters.formats.records import Record
from shardfmt.converters.source import Piece
from shardfmt.errors import InputError
from shardfmt.format.token_columns import IMAGES
from shardfmt.options import quoted
from shardfmt.storage.store import Store

_NEMOS = re.compile(r".+_filepath")
_PATH_WORD = re.compile(r"(^|_)(file_?name|file_?path|path|file)s?\Z", re.IGNORECASE)
_ID_WORD = re.compile(
    r"(?i:(^|[_ ])(id|key|name|file_?name|file|image|img|photo|picture|pic|frame|video"
    r"|audio|clip|utt|wav|sound|recording))\Z|[a-z]I[dD]\Z"
)
_TRIED_PATHS = 20
_TRIED_IDS = 3


class NamesNoFiles(InputError):
    """A file of records is no manifest."""


def records_in(piece: Piece) -> Iterator[Record]:
    return (record for chunk in piece.read() for record in records_of(chunk))


@dataclass
class _Texts:
    """What the texts in one field look like."""

    kinds: Counter[str | None] = field(default_factory=Counter)
    """How many name each kind of media, or none."""
    first: list[str] = field(default_factory=list)
    has_lists: bool = False
    filled: int = 0
    """How many records have any value there."""

    def add(self, value: object) -> None:
        self.filled += bool(value) if isinstance(value, str) else value is not None
        self.has_lists |= isinstance(value, list)
        for text in value if isinstance(value, list) else [value]:
            if type(text) is int and len(self.first) < _TRIED_PATHS:  # It may be an id.
                self.first.append(str(text))
            if not isinstance(text, str | None):
                return
            if text:
                is_on_web = URL.match(text) and not text.startswith("s3")
                self.kinds[None if is_on_web else kind_of(text)] += 1
                if len(self.first) < _TRIED_PATHS:
                    self.first.append(text)

    @property
    def kind(self) -> str | None:
        """That of most of them."""
        return self.kinds.most_common(1)[0][0] if self.kinds else None


def file_fields(name: str, pieces: list[Piece], folder: Store, finder: Finder) -> list[FileField]:
    """The fields that Hugging Face's and NeMo's names mark, or else those that name media.

    If none names a file that exists, a chat's parts or a field of ids may.
    """
    seen: dict[str, _Texts] = defaultdict(_Texts)
    in_chats: dict[str, _Texts] = defaultdict(_Texts)
    rows, first = 0, list[Record]()
    for piece in pieces:
        for record in records_in(piece):
            if (rows := rows + 1) <= _TRIED_PATHS:
                first.append(record)
            for key, value in record.items():
                seen[key].add(value)
                if isinstance(value, list) and (images := images_in_chat(value)):
                    in_chats[key].add(images)
    marked = [key for key in seen if HUGGING_FACES.fullmatch(key) or _NEMOS.fullmatch(key)]
    keys = [key for key in marked if seen[key].kinds] or [key for key in seen if seen[key].kind]
    folders = Folders(name, folder, finder)
    found = {key: folders.with_files(key, seen[key].first, keys) for key in keys}
    for key, paths in found.items():
        if paths and kind_of(key) and folders.has(paths, key):
            raise _no_header(name, key)
    duration = seen.get(DURATION, _Texts())
    are_stored_as_numbers = duration.filled == rows and not duration.kinds
    needs_durations = not are_stored_as_numbers and all(map(is_number, duration.first))
    if any(found.values()):
        _warn_of_lost(name, {k: seen[k].first[0] for k in keys if not found[k] and k not in marked})
        _warn_of_twins(name, {key: paths for key, paths in found.items() if paths}, first)
        keys = [key for key in keys if found[key] or key in marked]
    elif not keys and len(in_chats) == 1 and not {IMAGES, "image"} & {*seen}:
        ((key, texts),) = in_chats.items()
        paths = folders.with_files(key, texts.first) or paths_in(folder, key)
        return [FileField(key, IMAGES, paths.locate, is_list=True, implies=images_in_chat)]
    elif ids := _field_of_ids(name, seen, keys or marked or list(seen), folders):
        return [replace(ids, is_timed=ids.is_timed and needs_durations)]
    elif seen and not keys:
        raise NamesNoFiles(
            f"{name} names no files: none of its fields, {quoted(seen)}, is a text that names "
            "an image, audio or video, with or without the ending. Give the records a field "
            "'file_name' with paths from the manifest's folder, or leave out --format."
        )
    fields: list[FileField] = []
    for key in keys:
        texts, taken = seen[key], {*seen, *(each.column for each in fields)}
        column = _PATH_WORD.sub("", key) or (texts.kind or "file") + "s" * texts.has_lists
        paths = found[key] or paths_in(folder, key)
        column = key if column in taken else column
        fields.append(FileField(key, column, paths.locate, texts.has_lists))
    clips = [each for each in fields if seen[each.name].kind == "audio" and not each.is_list]
    timed = _timed(name, clips) if clips and needs_durations else None
    return [replace(each, is_timed=each is timed) for each in fields]


def _timed(name: str, clips: list[FileField]) -> FileField:
    """The field of audio whose duration a record gets."""
    timed = next((each for each in clips if each.column == "audio"), clips[0])
    if len(clips) > 1 and timed.column != "audio":
        warnings.warn(
            f"{name} names several clips in a row, and {DURATION!r} is that of {timed.name!r}. "
            f"For another's, call that field 'audio', or give the rows a {DURATION!r}.",
            stacklevel=2,
        )
    return timed


def _warn_of_lost(name: str, examples: dict[str, str]) -> None:
    """It is no error, since such a field may only say what a file was once called."""
    for key, example in examples.items():
        warnings.warn(
            f"In {name}, {key!r} stays text, as its files, such as {example!r:.200}, were not "
            "found. If you want them, give their paths from the manifest's folder.",
            stacklevel=2,
        )


def _warn_of_twins(name: str, found: dict[str, Paths], records: list[Record]) -> None:
    """Two fields with the same names, such as an image's and its mask's, often mean two folders."""
    for one, other in combinations(found, 2):
        same = [each[one] == each[other] for each in records if each.get(one) and each.get(other)]
        if found[one].folder.location == found[other].folder.location and 2 * sum(same) > len(same):
            warnings.warn(
                f"In {name}, {one!r} and {other!r} name the same files. If they lie in different "
                "folders, start each path with its folder.",
                stacklevel=2,
            )


def _field_of_ids(
    name: str, seen: dict[str, _Texts], keys: list[str], folders: Folders
) -> FileField | None:
    """The one of `keys` whose texts mostly name files once they get an ending, as in LJSpeech."""

    found: dict[str, tuple[Paths, str]] = {}
    for key in (key for key in keys if not seen[key].has_lists and not seen[key].kind):
        for ending in ID_ENDINGS:
            files = [each + ending for each in seen[key].first[:_TRIED_IDS]]
            paths = folders.with_files(key, files)
            if paths and 2 * folders.count(paths, files) >= len(files):
                found[key] = replace(paths, may_leave=False), ending
                break
    for key, (paths, ending) in found.items():
        if folders.has(paths, key + ending):
            raise _no_header(name, key + ending)
    if not found:
        return None
    key = _only_ids(name, seen, keys, list(found))
    paths, ending = found[key]
    kind = kind_of(ending) or "file"
    column = key if kind in seen else kind
    path_of = functools.partial(with_ending, ending)
    return FileField(key, column, paths.locate, is_timed=kind == "audio", implies=path_of)


def _only_ids(name: str, seen: dict[str, _Texts], keys: list[str], fitting: list[str]) -> str:
    """The field of ids among those of `keys` that fit the files' names. It raises if in doubt.

    Labels and row numbers fit numbered files by chance, so numbers need the name of an id too.
    """
    named = [key for key in keys if _ID_WORD.search(key) and not seen[key].has_lists]
    texts = [key for key in fitting if not all(map(is_number, seen[key].first))]
    likely = texts or named
    if len({tuple(seen[key].first) for key in likely}) == 1 and likely[0] in fitting:
        return likely[0]
    raise InputError(
        f"In {name}, it is not clear which of the fields {quoted(dict.fromkeys(likely + fitting))} "
        "names the files. Call that one 'file_name', and give it the files' names as they are "
        "spelt, with or without the ending."
    )


def _no_header(name: str, file: str) -> InputError:
    return InputError(
        f"{name} seems to have no header, since its first row names the file {file!r}. Name its "
        "columns with --column-names A,B,... (column_names=)."
    )
