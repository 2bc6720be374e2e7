"""The names behind columns of class numbers, and whether several datasets agree on them."""

import warnings
from collections.abc import Container, Mapping
from contextlib import suppress

import msgspec

from shardfmt.format.manifest import Manifest

KEY = "class_labels"
"""Their place in a manifest's `made_with`."""

ClassLabels = Mapping[str, list[str]]
"""For each column of class numbers, the names of the classes from 0 on."""


def of(manifest: Manifest) -> ClassLabels:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(manifest.made_with.get(KEY), dict[str, list[str]])
    return {}


def first_difference(ours: list[str], theirs: list[str]) -> int | None:
    """The first number that stands for two classes. One list may go on beyond the other."""
    return next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)


def common(by_place: Mapping[str, ClassLabels]) -> tuple[ClassLabels, dict[str, str]]:
    """The names for the columns on which all agree, and a warning for each other column.

    It is no error, since two lists may spell the same classes differently.
    """
    longest: dict[str, tuple[str, list[str]]] = {}
    cautions: dict[str, str] = {}
    for place, labels in by_place.items():
        for column, names in labels.items():
            other, known = longest.setdefault(column, (place, names))
            if (number := first_difference(known, names)) is not None:
                cautions[column] = (
                    f"{column!r} numbers its classes in two ways: {number} is {known[number]!r} in "
                    f"{other}, but {names[number]!r} in {place}. Convert all folders of media in "
                    "one call, or give the sources one numbering with --map (map=)."
                )
            elif len(names) > len(known):
                longest[column] = place, names
    return {c: names for c, (_, names) in longest.items() if c not in cautions}, cautions


def note(by_place: Mapping[str, ClassLabels], unknown: Container[str]) -> dict[str, ClassLabels]:
    """What a manifest notes of the classes of all these together. It gives the warnings.

    The `unknown` columns also hold numbers whose meaning nobody has stated, and get no names.
    """
    labels, cautions = common(
        {at: {c: own[c] for c in own if c not in unknown} for at, own in by_place.items()}
    )
    for caution in cautions.values():
        warnings.warn(caution, stacklevel=2)
    return {KEY: labels} if labels else {}
