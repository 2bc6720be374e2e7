"""`Builder`: a dataset's records, made by a user's code."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class Builder(ABC):
    """Subclass it, and pass an instance to `convert`, or its file to `shardfmt convert`.

    Units run in parallel, in any process, and their records are stored in the order of the units.
    """

    splits: Sequence[str] = ()
    """Each becomes a subfolder. Without any, the output folder is the dataset."""

    def units(self, split: Any) -> Iterable[Any]:
        """Small, picklable values, such as paths, in the same order in every process.

        `split` is a name, or None if there are no splits. By default it is the only unit.
        """
        return [split]

    @abstractmethod
    def generate(self, unit: Any) -> Iterable[Mapping[str, Any]]:
        """The records of one unit. It may be called again for the same unit."""
