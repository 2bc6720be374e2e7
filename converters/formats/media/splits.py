"""Telling splits from the names of folders and manifests, by Hugging Face's words for them."""

import re
from collections.abc import Sequence
from itertools import takewhile

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_PATTERNS = {name: re.compile(rf"(?<![a-z])({words})(?![a-z])") for name, words in _WORDS.items()}


def splits_of(paths: Sequence[Sequence[str]]) -> tuple[int, dict[str, str]]:
    """The level at which paths first differ, and the split that each name there stands for.

    There are splits only if two of the names say so: "train" alone may be a class of vehicles.
    """
    level = shared_levels(paths)
    names = sorted({path[level] for path in paths if len(path) > level})
    usual = {name: _usual_name(name) for name in names}
    found = [split for split in usual.values() if split]
    if len(set(found)) < 2:
        return 0, {}
    # Several of one kind, such as dev-clean and dev-other, keep their own names.
    return level, {
        name: split if split and found.count(split) == 1 else re.sub(r"[^\w.-]", "_", name)
        for name, split in usual.items()
    }


def shared_levels(paths: Sequence[Sequence[str]]) -> int:
    """How many leading parts all the paths have in common."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _usual_name(name: str) -> str | None:
    return next((split for split, words in _PATTERNS.items() if words.search(name.lower())), None)
