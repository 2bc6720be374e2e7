"""Numbering the classes that the subfolders of media stand for."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from posixpath import basename, dirname

from shardfmt.converters.formats.media.folder import LABEL, MediaFolder
from shardfmt.converters.formats.media.paths import as_text
from shardfmt.converters.source import Source
from shardfmt.errors import InputError
from shardfmt.format import class_labels
from shardfmt.format.manifest import Manifest, decode_schema
from shardfmt.options import quoted
from shardfmt.wording import counted

_Folder = tuple[str, ...]


def with_labels(splits: Mapping[str, list[Source]]) -> dict[str, list[Source]]:
    """The sources of a whole conversion, with one numbering of classes for all media folders."""
    folders: dict[int, dict[str, _Folder]] = defaultdict(dict)
    for sources in splits.values():
        ours = [source for source in sources if isinstance(source, MediaFolder)]
        for source in ours:
            for folder in {dirname(name) for name in source.names}:
                folders[id(source)][folder] = tuple(filter(None, folder.split("/")))[source.depth :]
        # A shell hands over pets/* as one folder for each class.
        if len(ours) > 1 and not any(any(folders[id(source)].values()) for source in ours):
            for source in ours:
                own_name = source.name.rstrip("/").rpartition("/")[2]
                folders[id(source)] = dict.fromkeys(folders[id(source)], (own_name,))
    by_split = {
        split: {each for source in sources for each in folders[id(source)].values() if each}
        for split, sources in splits.items()
    }
    for split in _unsorted_splits(by_split):
        del by_split[split]
        folders |= {id(source): {} for source in splits[split]}
    classes = _classes(set[_Folder]().union(*by_split.values()))
    names = sorted(set(classes.values()))
    numbers = {name: number for number, name in enumerate(names)}

    def labelled(source: Source) -> Source:
        if not isinstance(source, MediaFolder) or len(names) < 2:
            return source
        labels = {key: numbers[classes[each]] for key, each in folders[id(source)].items() if each}
        if labels and (loose := [name for name in source.names if dirname(name) not in labels]):
            warnings.warn(
                f"{source.name} has {counted(len(loose), 'file')} outside its classes' folders, "
                f"such as {loose[0]!r}, whose {LABEL!r} is null. Move each into its class.",
                stacklevel=2,
            )
        return replace(source, labels=labels, class_labels={LABEL: [*map(as_text, names)]})

    return {split: list(map(labelled, sources)) for split, sources in splits.items()}


def check_append(sources: Sequence[Source], base: Manifest, location: str) -> None:
    """Refuse media whose classes might not get the numbers that they have in a dataset."""
    if LABEL not in decode_schema(base.schema).names:
        return
    theirs = class_labels.of(base).get(LABEL)
    for source in (each for each in sources if isinstance(each, MediaFolder)):
        ours = source.class_labels.get(LABEL)
        if ours is None:  # Files of a single class get no label.
            ours = sorted({basename(dirname(f"{source.name}/{name}")) for name in source.names})
            fits = set(ours).isdisjoint(theirs or ())
        else:
            fits = theirs is not None and class_labels.first_difference(ours, theirs) is None
        if not fits:
            raise InputError(
                f"The classes of {source.name}, {quoted(ours, 5)}, might not "
                f"get the numbers that they have in {location}, whose classes are "
                f"{quoted(theirs, 5) if theirs else 'not named'}.\nConvert the old and the new "
                f"folders in one call, or set {LABEL!r} yourself with --map (map=)."
            )


def _unsorted_splits(by_split: Mapping[str, set[_Folder]]) -> list[str]:
    """Those with only one folder, which is no class of the others, as in test/unknown."""
    known = {folder[0] for own in by_split.values() if len(own) > 1 for folder in own}
    single = {split: min(own)[0] for split, own in by_split.items() if len(own) == 1}
    return [split for split, name in single.items() if known and name not in known]


def _classes(folders: set[_Folder]) -> dict[_Folder, str]:
    """Each folder's class: its own name, with as many of those above it as tell it from others.

    A folder that lies deeper than others belongs to the class above it.
    """
    depth = min(map(len, folders), default=0)
    paths = {folder[:depth] for folder in folders}
    levels = [level for level in range(depth) if len({path[level] for path in paths}) > 1]
    if levels and len({path[levels[-1]] for path in paths}) == len(paths):
        levels = levels[-1:]
    return {folder: "/".join(folder[level] for level in levels) for folder in folders}
