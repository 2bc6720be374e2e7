"""What texts and chats have in common, as the two kinds of content that tokens are made from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.flat import Tokens
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.format.arrays import Flags

Originals = Sequence[Mapping[str, Any]] | None
"""The records as Python values, if they ever were.

A template then sees the order of each object's keys, its nulls, and 1 beside 1.5, none of which
Arrow keeps.
"""


class Encoded(NamedTuple):
    tokens: Tokens
    mask: Flags | None
    """Which tokens are trained on; None for all."""
    findings: list[tuple[Finding, int]]
    """Each with its sample's row."""


class FieldContent(Protocol):
    @property
    def consumed(self) -> list[str]:
        """The fields that the tokens replace. The first must be there."""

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
        self, vocabulary: Vocabulary, fields: dict[str, pa.Array], originals: Originals
    ) -> Encoded:
        """Raises `RecordError`."""


def stored_form(name: str, always: dict[str, Any], **when_set: Any) -> str:
    """Settings as text. Manifests hold its digest, by which a rerun knows its own dataset.

    So names and order must never change, and a further setting belongs in `when_set`, where it is
    left out while it is None.
    """
    settings = always | {key: value for key, value in when_set.items() if value is not None}
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"
