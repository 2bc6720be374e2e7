"""The format "media": what a folder's media and metadata, or a named manifest, convert to."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from posixpath import basename, dirname, splitext

from shardfmt.converters.files.content import HEAD_SIZE, Content
from shardfmt.converters.files.folders import data_among, is_note
from shardfmt.converters.files.recognise import format_by_ending, format_of, sources_in, stem_of
from shardfmt.converters.formats.format import Format
from shardfmt.converters.formats.media.fields import NamesNoFiles
from shardfmt.converters.formats.media.folder import CAPTIONS, MediaFolder
from shardfmt.converters.formats.media.kinds import kind_of
from shardfmt.converters.formats.media.manifest import Manifest
from shardfmt.converters.formats.media.paths import Finder, Located
from shardfmt.converters.formats.media.splits import splits_of
from shardfmt.converters.formats.media.tars import DescribedTar
from shardfmt.converters.options import Options
from shardfmt.converters.source import Source, probe
from shardfmt.errors import InputError
from shardfmt.options import quoted
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.local import LocalStore
from shardfmt.storage.store import Store
from shardfmt.wording import counted


def sources_among(folder: Store, names: Sequence[str], options: Options) -> Sequence[Source]:
    """The sources among some files of a folder: tars with metadata, manifests, or bare media."""
    media = [name for name in names if kind_of(name)]
    stems = {splitext(name)[0] for name in media}
    captions = [n for n in names if splitext(n)[0] in stems and splitext(n)[1].lower() in CAPTIONS]
    others = sorted({name for name in names if not is_note(name)}.difference(media, captions))
    if tars := [name for name in others if format_by_ending(name) == "tar"]:
        return _described_tars(folder, tars, others, options)
    finder = Finder()
    if manifests := _manifests(folder, others, finder, options):
        _warn_of_unnamed(folder, media, manifests.values())
        return _in_splits(manifests)
    if not media:
        raise InputError(
            f"{folder.location} holds no images, audio or video, no manifest that names any, and "
            "no tars. Check the path, or leave out --format."
        )
    kind = Counter(map(kind_of, media)).most_common(1)[0][0] or ""
    skipped = others + [name for name in media if kind_of(name) != kind]
    media = [name for name in media if kind_of(name) == kind]
    level, splits = splits_of([name.split("/")[:-1] for name in media])
    by_split: dict[str | None, list[str]] = defaultdict(list)
    for name in media:
        if splits and name.count("/") <= level:
            skipped.append(name)
        else:
            by_split[splits[name.split("/")[level]] if splits else None].append(name)
    if skipped:
        _warn(
            f"Skipped in {folder.location}, as they are not among its samples of {kind}: "
            f"{quoted(sorted(skipped), 5)}."
        )
    return [
        replace(
            _media_folder(folder, kind, its_names, captions, finder, options),
            in_split=split,
            depth=level + 1 if splits else 0,
        )
        for split, its_names in by_split.items()
    ]


def _media_folder(
    folder: Store,
    kind: str,
    names: list[str],
    captions: list[str],
    finder: Finder,
    options: Options,
) -> MediaFolder:
    stems = {splitext(name)[0] for name in names}
    captions = [name for name in captions if splitext(name)[0] in stems]
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for name in captions:
        stem, ending = splitext(name)
        columns[CAPTIONS[ending.lower()]][stem] = name
    files = [finder.find(Located(folder, name)) for name in names + captions]
    found = [file for file in files if file]
    return MediaFolder(folder, kind, names, columns, found, options.encoding, options.skip_bad_rows)


def _manifests(
    folder: Store, names: list[str], finder: Finder, options: Options
) -> dict[str, Manifest]:
    """Hugging Face's metadata files, or else those of the folder's records that name files."""
    tables = [name for name in names if format_by_ending(name) not in (None, "text", "tokens")]
    metadata = [name for name in tables if basename(stem_of(name)).lower() == "metadata"]
    found = {}
    for name in metadata or data_among(folder, tables):
        content = _content(folder, name)
        try:
            (found[name],) = _as_manifests(content, finder, options)
        except NamesNoFiles:
            if metadata:
                raise
    if found and (skipped := sorted(set(tables).difference(found))):
        _warn(f"Skipped in {folder.location}: {quoted(skipped, 5)}. Name a manifest to convert it.")
    return found


def _as_manifests(content: Content, finder: Finder, options: Options) -> list[Manifest]:
    folder = content.folder or LocalStore(".")  # A pipe lies in no folder.
    return [
        Manifest.of(records, folder, finder, options.skip_bad_rows)
        for records in sources_in(content, format_of(content, options), options)
    ]


def _described_tars(
    folder: Store, tars: list[str], names: list[str], options: Options
) -> Sequence[Source]:
    metadata = {stem_of(name): name for name in names if format_by_ending(name) == "parquet"}
    if unpaired := sorted({*map(stem_of, tars)}.symmetric_difference(metadata)):
        lacking = "tar" if unpaired[0] in metadata else "Parquet file"
        raise InputError(
            f"{folder.location} has no {lacking} for {unpaired[0]!r}. Get a whole copy, or to "
            "convert the tars alone, pass --format tar."
        )

    def described(name: str) -> DescribedTar:
        (tar,) = sources_in(_content(folder, name), "tar", options)
        (rows,) = sources_in(_content(folder, metadata[stem_of(name)]), "parquet", options)
        return DescribedTar(tar, rows, options.skip_bad_rows)

    return _in_splits(dict(zip(tars, map_ahead(described, tars, folder.is_remote), strict=True)))


def _content(folder: Store, name: str) -> Content:
    its_folder = folder.child(dirname(name)) if dirname(name) else folder
    return Content.of(*probe(folder.child(name), HEAD_SIZE), its_folder)


def _in_splits(sources: Mapping[str, Manifest | DescribedTar]) -> list[Source]:
    """Each source with the split that its file's name or folder stands for."""
    paths = [stem_of(name).split("/") for name in sources]
    level, splits = splits_of(paths)
    return [
        replace(source, in_split=splits.get(path[min(level, len(path) - 1)]))
        for path, source in zip(paths, sources.values(), strict=True)
    ]


def _warn_of_unnamed(folder: Store, media: list[str], manifests: Collection[Manifest]) -> None:
    named = {file.shown for manifest in manifests for file in manifest.embedded}
    if unnamed := [name for name in media if folder.locate(name) not in named]:
        _warn(
            f"{folder.location} has {counted(len(unnamed), 'file')} of media that no manifest "
            f"names, such as {unnamed[0]!r}. Such files are left out."
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


MEDIA = Format(lambda content, options: _as_manifests(content, Finder(), options))
