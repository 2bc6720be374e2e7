"""What `version`, `append` and `overwrite` ask for together."""

from dataclasses import dataclass

from shardfmt.errors import UsageError
from shardfmt.format.versions import version_name


@dataclass(frozen=True)
class Intent:
    """What the user wants done to the folder."""

    version: str | None
    append: bool
    overwrite: bool

    @classmethod
    def of(cls, version: str | int | None, append: bool, overwrite: bool) -> "Intent":
        name = None if version is None else version_name(version)
        if name is not None and name.startswith("@"):
            raise UsageError(f"A version cannot be named {name!r}: @ marks a version's number.")
        if append and overwrite and name is None:
            raise UsageError(
                "Pass append to add to the dataset or overwrite to replace it, not both."
            )
        return cls(name, bool(append), bool(overwrite))

    @property
    def adds(self) -> bool:
        """Whether the versions that are there stay."""
        return self.append or self.version is not None

    @property
    def has_rounds(self) -> bool:
        """Whether the same call, made again after its commit, makes another version."""
        return self.overwrite or (self.append and self.version is None)
