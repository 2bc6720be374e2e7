"""Replacing a column of text or of chats with its tokens."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.converters.tokens.encoder import text_array
from shardfmt.converters.tokens.vocabulary import COLUMN, Vocabulary
from shardfmt.converters.tokens.words import Tokens
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array, Flags
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer
from shardfmt.format.to_python import to_python

if TYPE_CHECKING:
    from shardfmt.converters.tokens.chat.chats import Chats

Originals = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Tokenizing:
    """All that a worker needs to tokenise, without `transformers` or the network."""

    facts: Tokenizer
    vocabulary: Vocabulary
    content: "_Texts | Chats"
    keep_text: bool

    @property
    def made_with(self) -> dict[str, Any]:
        """What the manifest records, beside `facts`."""
        return self.content.made_with

    @property
    def identity(self) -> str:
        """A digest of all that decides the tokens."""
        parts = self.facts, self.vocabulary.definition, self.content, self.keep_text
        return digest(repr(parts).encode())

    def apply(self, samples: pa.StructArray, originals: Originals = None) -> pa.StructArray:
        """Raises `RecordError`.

        `originals` are the same records as Python values, if they were. A template then sees the
        order of each object's keys, its nulls, and 1 beside 1.5, none of which Arrow keeps.
        """
        fields = arrays.split_struct(samples)
        name = self.content.consumed[0]
        if COLUMN in fields and name != COLUMN:
            raise RecordError(
                f"there is a column {COLUMN!r} already. Leave out the tokeniser to use it as it "
                "is, or rename it."
            )
        if name not in fields and len(samples):
            option = "text" if isinstance(self.content, _Texts) else "chat"
            raise RecordError(
                f"{name!r} is missing. Pass --{option}-field ({option}_field=) with one of "
                f"{options.quoted(each for each in fields if each != types.ID)}."
            )
        tokens, mask = self.content.encode(self.vocabulary, {name: pa.nulls(0)} | fields, originals)
        dropped = [types.LOSS_MASK, *([] if self.keep_text else self.content.consumed)]
        fields = {key: values for key, values in fields.items() if key not in dropped}
        fields[COLUMN] = _lists(tokens.lengths, tokens.ids.astype(np.int64))
        if mask is not None:
            fields[types.LOSS_MASK] = _lists(tokens.lengths, mask)
        return arrays.join_struct(fields, len(samples))


def _lists(lengths: Array, values: Array) -> pa.Array:
    items = arrays.from_numpy(values)
    return arrays.join_list(pa.list_(items.type), lengths, items, None)


@dataclass(frozen=True)
class _Texts:
    text_field: str
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, name: str, vocabulary: Vocabulary, facts: Tokenizer) -> "_Texts":
        before, after = vocabulary.frame()
        # BERT and T5 end each text with their end token by themselves.
        return cls(name, before, after if after[-1:] == [facts.eos_id] else [*after, facts.eos_id])

    @property
    def consumed(self) -> list[str]:
        return [self.text_field]

    read = consumed

    @property
    def made_with(self) -> dict[str, Any]:
        return {"text_field": self.text_field}

    def encode(
        self, vocabulary: Vocabulary, fields: dict[str, pa.Array], originals: Originals
    ) -> tuple[Tokens, Flags | None]:
        lengths, ids = vocabulary.encoder.encode(self._checked(fields[self.text_field]))
        ends, frame = lengths.cumsum(), self.before + self.after
        places = np.column_stack([ends - lengths] * len(self.before) + [ends] * len(self.after))
        ids = np.insert(ids.astype(np.uint32), places.ravel(), np.tile(frame, len(lengths)))
        return Tokens(lengths + len(frame), ids), None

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
        advice = " For chats, pass --chat-field (chat_field=)." * isinstance(value, list)
        return f"is of type {type(value).__name__}, but the tokeniser needs text.{advice}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        return f"has half of a surrogate pair at character {error.start + 1}. Remove it."
    return None


@dataclass(frozen=True)
class TokenOptions:
    """`convert`'s options for tokenising. They are checked at once, and loaded when needed."""

    tokenizer: Any
    text_field: str | None
    keep_text: bool
    eos_token: str | int | None
    pad_token: str | int | None
    chat_field: str | None
    chat_template: str | os.PathLike[str] | None
    train_on: str

    @classmethod
    def of(
        cls,
        *,
        tokenizer: Any = None,
        text_field: str | None = None,
        keep_text: bool = False,
        eos_token: str | int | None = None,
        pad_token: str | int | None = None,
        chat_field: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        train_on: str = "assistant",
    ) -> "TokenOptions":
        options.choice("train_on", train_on, ["assistant", "all"])
        fields = {text_field, chat_field}
        if tokenizer is None and (keep_text or fields | {eos_token, pad_token} != {None}):
            raise UsageError(
                "The text and chat fields, keep_text and the end and pad tokens apply only when "
                "tokenising. Pass --tokenizer (tokenizer=) too, or leave them out."
            )
        if text_field is not None and chat_field is not None:
            raise UsageError(
                "Pass --text-field (text_field=) or --chat-field (chat_field=), not both."
            )
        if chat_field is None and (chat_template is not None or train_on != "assistant"):
            raise UsageError(
                "The chat template and train_on apply only to chats. "
                "Pass --chat-field (chat_field=) too, or leave them out."
            )
        return cls(
            *(tokenizer, text_field, keep_text, eos_token, pad_token),
            *(chat_field, chat_template, train_on),
        )

    def load(self) -> Tokenizing | None:
        if self.tokenizer is None:
            return None
        if self.chat_field is not None and importlib.util.find_spec("jinja2") is None:
            raise UsageError("Chat templates need jinja2.\nRun `pip install jinja2`.")
        vocabulary = Vocabulary.load(self.tokenizer)
        facts = vocabulary.facts(self.eos_token, self.pad_token)
        if self.chat_field is None:
            name = "text" if self.text_field is None else self.text_field
            return Tokenizing(facts, vocabulary, _Texts.of(name, vocabulary, facts), self.keep_text)
        from shardfmt.converters.tokens.chat.chats import Chats

        chats = Chats.of(self.chat_field, self.chat_template, self.train_on, vocabulary, facts)
        return Tokenizing(facts, vocabulary, chats, self.keep_text)
