"""What a conversion tells its user about the data: each kind once, counted, with an example.

Code that runs in a worker never warns, or a user would hear the same thing from every worker. It
reports a `Finding`, and `convert` ends with one line for each kind:

    3 samples with reasoning that the chat template leaves out, such as a.jsonl, line 7.

A reader lists its findings in `Chunk.findings`. A step, such as tokenising, is given a `Note`.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """One kind of thing that a user should know. Equal findings are counted together.

    A manifest keeps it, so it must hold no path, and no value that differs from row to row.
    """

    what: str
    """Follows the count and the noun, in the singular and the plural alike: "with no reply"."""
    advice: str = ""
    """Whole sentences on what to do. Only a finding that has advice is also given as a warning."""
    noun: str = "sample"
    """What is counted. Its plural ends in an s."""


class Found(NamedTuple):
    """What a reader found at one place."""

    finding: Finding
    place: str
    """It starts with the source's name, as in "a.csv, line 1"."""
    times: int = 1


Note = Callable[[Finding, int], None]
"""Reports a finding about one row of the samples that a step was given."""
