"""The names of the files with which writers and `gc` stay out of each other's way.

They exist only while work is under way, or after it was killed. Readers do not need them.
"""

import re
from dataclasses import dataclass

from shardfmt.format.checksums import digest
from shardfmt.storage.local import DRAFT_PATTERN

CLAIMS, PARTS, SWEEPS = "pending/claims", "pending/parts", "pending/sweeps"
CONVERSIONS = "pending/conversions"
PATTERN = (
    r"pending/(claims|parts|sweeps|conversions)/[0-9a-f]{16}[0-9a-z/-]*"
    rf"(\.(json|jsonl|member|lease|done|error)|{DRAFT_PATTERN})?"
)

_GROUP = re.compile(r"([0-9a-f]{16})-[0-9a-f]{16}-(\d+)")


@dataclass(frozen=True)
class PartGroup:
    """The parts that make one version together."""

    version: str | None
    attempt: str
    parts: int
    purpose: str = ""
    """Tells apart the groups of one attempt that have the same name, or none."""

    @property
    def folder(self) -> str:
        return f"{_short(self.version)}-{_short(self.attempt + self.purpose)}-{self.parts}"

    def record(self, part: int) -> str:
        """A finished part's own manifest."""
        return f"{PARTS}/{self.folder}/{part}.json"


def parts_of(folder: str, version: str | None) -> int | None:
    """The number of parts of this folder's group, if it writes `version` (None for any)."""
    match = _GROUP.fullmatch(folder)
    return int(match[2]) if match and (version is None or match[1] == _short(version)) else None


def _short(text: str | None) -> str:
    return digest(ascii(text).encode())[:16]
