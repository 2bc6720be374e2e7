"""What texts, chats and completions have in common, as the kinds of content that become tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.flat import Tokens
from shardfmt.converters.tokens.images import Shown
from shardfmt.converters.tokens.nulls import as_written
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.format.arrays import Flags, Ints

Originals = Sequence[Mapping[str, Any]] | None
"""The records as Python values, if they ever were.

A template then sees the order of each object's keys, its nulls, and 1 beside 1.5, none of which
Arrow keeps.
"""


class Encoded(NamedTuple):
    """One field of some samples, as tokens."""

    tokens: Tokens
    mask: Flags | None
    """Which tokens are trained on; None for all."""
    findings: list[tuple[Finding, int]]
    """Each with its sample's row."""
    counts: Ints | None = None
    """For a field of lists, how many of the tokenised texts belong to each sample."""
    shown: Mapping[int, Shown] = {}
    """What the model is shown of each chat, by its sample's row."""


class Content(Protocol):
    """A kind of content that becomes tokens: `Texts`, `Chats` or `Completions`."""

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that each give a column of tokens."""

    @property
    def required(self) -> dict[str, str]:
        """The fields that must be there, each with the option that names it."""

    @property
    def consumed(self) -> list[str]:
        """The fields that the tokens replace."""

    @property
    def read(self) -> list[str]:
        """All the fields that tokenising looks at."""

    @property
    def made_with(self) -> dict[str, Any]:
        """What the manifest records."""

    @property
    def stored_form(self) -> str:
        """All that decides the tokens, as `stored_form` spells it."""

    def encode(
        self, vocabulary: Vocabulary, columns: dict[str, pa.Array], originals: Originals
    ) -> list[Encoded]:
        """Tokenise the samples, with one result for each of `fields`. Raises `RecordError`."""


def records_of(
    columns: dict[str, pa.Array], names: list[str], originals: Originals
) -> Sequence[Mapping[str, Any]]:
    """The samples as Python values, with at least those of these fields that they have."""
    if originals is not None:
        return originals
    names = [name for name in names if name in columns]
    rows: Iterator[Any] = zip(*(as_written(columns[name]) for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def stored_form(name: str, always: dict[str, Any], **when_set: Any) -> str:
    """Settings as text. Manifests hold its digest, by which a rerun knows its own dataset.

    So names and order must never change, and a further setting belongs in `when_set`, where it is
    left out while it is None.
    """
    settings = always | {key: value for key, value in when_set.items() if value is not None}
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"
