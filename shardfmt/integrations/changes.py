"""A trainer loads the loader's state by itself, so the options for that are given beforehand."""

from collections.abc import Iterable
from typing import TypedDict

from shardfmt.read.dataset import Dataset


class Changes(TypedDict):
    """The options of `StreamingDataLoader.load_state_dict`."""

    allow_changes: bool
    earlier: Iterable[Dataset]
