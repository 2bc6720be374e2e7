"""`Builder`: a dataset's records, made by a user's code."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class Builder(ABC):
    """A source whose records your own code makes, on as many cores as there are.

    Subclass it, and pass an instance to `convert`, or its file to `shardfmt convert`. `units`
    divides the work, and `generate` makes the records of one unit. Units run in parallel, in any
    process, and their records are stored in the order of the units. Each unit ends a shard, so
    beyond 1,024 units, neighbours are run together. An exception or a `sys.exit` stops the run.

    A local file or folder counts as input if a unit or an attribute names it, alone or in a list,
    tuple, dict or a unit's dataclass. A rerun notices when such input changes, so do not name a log
    that the builder appends to. These do not count:

    - Hidden files in a folder.
    - A folder that holds the working directory, and an attribute's folder that holds the output.
    - Files that appear during the conversion, such as downloads, and a folder that had no files
      before it. They are taken for the builder's own, and may be deleted.
    """

    splits: Sequence[str] = ()
    """Each becomes a subfolder. Without any, the output folder is the dataset."""

    def units(self, split: Any) -> Iterable[Any]:
        """List the units of work of one split: small, picklable values, such as paths.

        They must come in the same order in every process. `split` is the split's name, or None if
        there are no splits. By default, `split` itself is the only unit.
        """
        return [split]

    @abstractmethod
    def generate(self, unit: Any) -> Iterable[Mapping[str, Any]]:
        """Yield the records of one unit, as dicts. It may be called again for the same unit."""
