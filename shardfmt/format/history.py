"""What a manifest notes of the calls of `convert` that made its version."""

from typing import Any

import msgspec

from shardfmt.format.manifest import Digest, Manifest, digest_of

KEY = "conversions"
"""In `made_with`: one for the first samples and one for each append; null for other writers."""

BAD_ROWS_PATTERN = r"[0-9a-f]{32}\.bad-rows\.jsonl"

REVISION = 1
"""Goes up when the same call comes to give other samples, or to be compared more closely."""


class Counted(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of a conversion's account: `count` of `noun` `what`, such as the one at `place`."""

    noun: str
    count: int
    what: str = ""
    """Empty for records that were left out, whose noun says why."""
    advice: str = ""
    source: int | None = None
    """The number of the source whose name `place` follows. The name itself may be a path."""
    place: str = ""


class Conversion(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a manifest notes of one call of `convert`.

    It holds no time and no path, so that equal input gives equal manifests.
    """

    settings: dict[str, Any]
    """The options that were given, and digests of code and of the input's outline."""
    content: Digest
    """Of every byte of the input's files."""
    tokens: Digest | None = None
    """Of all that decided the tokens."""
    tokens_asked: Digest | None = None
    """Of the tokeniser's options and files, which can be compared without loading it."""
    dropped: dict[str, int] = {}
    bad_rows: str | None = None
    """The file that they are in."""
    splits: tuple[str, ...] = ()
    """All that the call made, if this dataset is one of them."""
    revision: int = 0
    """That of the release that made it. Release 0.1.0 wrote none of the fields from here on."""
    code: dict[str, Digest] = {}
    """For each digest of code in `settings`, one of all that the first leaves out."""
    own_paths: tuple[str, ...] = ()
    """Short digests of the paths that a builder filled while it ran, and which are no input."""
    trained: int | None = None
    """How many of the tokens that it added have a label, if that is known."""
    findings: tuple[Counted, ...] = ()


def bad_rows_file(name: str) -> str:
    return f"{name}.bad-rows.jsonl"


def conversions(manifest: Manifest) -> list[Conversion | None]:
    try:
        return msgspec.convert(manifest.made_with[KEY], list[Conversion | None]) or [None]
    except (KeyError, msgspec.ValidationError):
        return [None]


def appended(base: Manifest, added: Manifest) -> dict[str, Any]:
    """What to note in `made_with` when `added` is appended to `base`."""
    both = conversions(base) + conversions(added)
    return {KEY: msgspec.to_builtins(both)} if any(both) else {}


def digests(manifest: Manifest) -> set[str]:
    """The digests of the files of bad rows that belong to this version."""
    return {digest_of(each.bad_rows) for each in conversions(manifest) if each and each.bad_rows}
