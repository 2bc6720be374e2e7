"""A field of plain texts as tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.options import Options
from shardfmt.converters.tokens.content import Encoded, Originals, stored_form
from shardfmt.converters.tokens.ends import End, with_ends
from shardfmt.converters.tokens.flat import text_array
from shardfmt.converters.tokens.long_texts import encode_in_pieces
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import RecordError
from shardfmt.format import types
from shardfmt.format.to_python import to_python

_DOUBLED_START = Finding(
    "with the start token twice",
    "The text already starts with it. Pass --add-bos (add_bos=True) to have it just once.",
)
_DOUBLED_END = Finding(
    "with the end token twice",
    "The text already ends with it. Pass --add-eos (add_eos=True) to have it just once.",
)


@dataclass(frozen=True)
class Texts:
    text_field: str
    before: list[int]
    """The tokens to put before each text, of which the last is the start token."""
    after: list[int]
    """The tokens to put after each text, of which the last is the end token."""
    add_bos: bool | None
    add_eos: bool | None

    @classmethod
    def of(cls, text_field: str, options: Options, vocabulary: Vocabulary, eos_id: int) -> "Texts":
        add_bos, add_eos = options.add_bos, options.add_eos
        before, after = vocabulary.frame()
        if add_bos is False:
            before = []
        elif add_bos and not before:
            before = [vocabulary.required_bos_id()]
        if add_eos is False:
            after = []
        elif after[-1:] != [eos_id]:  # BERT and T5 add their end token by themselves.
            after = [*after, eos_id]
        return cls(text_field, before, after, add_bos, add_eos)

    @property
    def consumed(self) -> list[str]:
        return [self.text_field]

    @property
    def read(self) -> list[str]:
        return self.consumed

    @property
    def made_with(self) -> dict[str, Any]:
        return {"text_field": self.text_field}

    @property
    def stored_form(self) -> str:
        always = {"text_field": self.text_field, "before": self.before, "after": self.after}
        return stored_form("_Texts", always, add_bos=self.add_bos, add_eos=self.add_eos)

    def encode(
        self, vocabulary: Vocabulary, fields: dict[str, pa.Array], originals: Originals
    ) -> Encoded:
        tokens = encode_in_pieces(vocabulary.encoder, self._checked(fields[self.text_field]))
        before, after = list(map(End, self.before)), list(map(End, self.after))
        found = []
        for ends, has_already, just_once, doubled in (
            (before, tokens.start_with, self.add_bos, _DOUBLED_START),
            (after, tokens.end_with, self.add_eos, _DOUBLED_END),
        ):
            if ends and just_once:
                ends[-1] = End(ends[-1].token, ~has_already(ends[-1].token))
            elif ends:
                rows = np.flatnonzero(has_already(ends[-1].token))
                found += [(doubled, row) for row in rows.tolist()]
        return Encoded(*with_ends(tokens, None, before, after), found)

    def _checked(self, texts: pa.Array) -> pa.Array:
        if types.is_text(texts.type) and not texts.null_count:
            return texts
        values = to_python(texts)
        for row, value in enumerate(values):
            if fault := _fault(value):
                raise RecordError(f"{self.text_field!r} {fault}", row)
        return text_array(values)


def _fault(value: Any) -> str | None:
    if value is None:
        return "is missing or null. Give the record a text, or remove it."
    if not isinstance(value, str):
        advice = " For chats, pass --chat-field (chat_field=)." if isinstance(value, list) else ""
        return f"is of type {type(value).__name__}, but the tokeniser needs text.{advice}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        return f"has half of a surrogate pair at character {error.start + 1}. Remove it."
    return None
