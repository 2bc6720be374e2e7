"""Replacing a column of text or of chats with its tokens, and the options for that."""

import importlib.util
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.converters.tokens import findings
from shardfmt.converters.tokens.content import Content, Originals, stored_form
from shardfmt.converters.tokens.texts import Texts
from shardfmt.converters.tokens.vocabulary import COLUMN, Vocabulary
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer

Note = Callable[[str, str, int], None]
"""Takes a finding's two texts, and the row of its sample."""

# Manifests hold digests of these names and their values, in this order.
_STORED_FACTS = ("name", "fingerprint", "column", "vocab_size", "eos_id", "pad_id")
_ALWAYS_STORED = (
    *("tokenizer", "text_field", "keep_text", "eos_token", "pad_token"),
    *("chat_field", "chat_template", "train_on"),
)


@dataclass(frozen=True)
class Tokenizing:
    """All that a worker needs to tokenise, without `transformers` or the network."""

    facts: Tokenizer
    vocabulary: Vocabulary
    content: Content
    keep_text: bool

    @property
    def consumed(self) -> list[str]:
        """The fields that the tokens replace."""
        return self.content.consumed

    @property
    def read(self) -> list[str]:
        """All the fields that tokenising looks at."""
        return self.content.read

    @property
    def made_with(self) -> dict[str, Any]:
        """What the manifest records, beside `facts`."""
        return self.content.made_with

    @property
    def identity(self) -> str:
        """A digest of all that decides the tokens. Manifests hold it, so its form is fixed."""
        facts = stored_form(
            "Tokenizer",
            {name: getattr(self.facts, name) for name in _STORED_FACTS},
            split_special_tokens=self.vocabulary.splits_specials or None,
        )
        parts = facts, repr(self.vocabulary.definition), self.content.stored_form
        return digest(f"({', '.join(parts)}, {self.keep_text!r})".encode())

    def apply(
        self, samples: pa.StructArray, originals: Originals = None, note: Note | None = None
    ) -> pa.StructArray:
        """The samples with their tokens. It raises `RecordError` before it notes anything."""
        fields = arrays.split_struct(samples)
        name = self.consumed[0]
        if COLUMN in fields and name != COLUMN:
            raise RecordError(
                f"there is a column {COLUMN!r} already. Leave out the tokeniser to use it as it "
                "is, or rename it."
            )
        if name not in fields and len(samples):
            option = "text" if isinstance(self.content, Texts) else "chat"
            raise RecordError(
                f"{name!r} is missing. Pass --{option}-field ({option}_field=) with one of "
                f"{options.quoted(each for each in fields if each != types.ID)}."
            )
        given = {name: pa.nulls(0)} | fields
        tokens, mask, found = self.content.encode(self.vocabulary, given, originals)
        if self.vocabulary.unknown_id is not None:
            rows = tokens.rows_of(np.flatnonzero(tokens.ids == self.vocabulary.unknown_id))
            found += [(findings.UNKNOWN_TOKEN, row) for row in rows.tolist()]
        dropped = [types.LOSS_MASK, *([] if self.keep_text else self.consumed)]
        fields = {key: values for key, values in fields.items() if key not in dropped}
        fields[COLUMN] = _lists(tokens.lengths, tokens.ids.astype(np.int64))
        if mask is not None:
            fields[types.LOSS_MASK] = _lists(tokens.lengths, mask)
        if note:
            for finding, row in found:
                note(finding.what, finding.advice, row)
        return arrays.join_struct(fields, len(samples))


def _lists(lengths: Array, values: Array) -> pa.Array:
    items = arrays.from_numpy(values)
    return arrays.join_list(pa.list_(items.type), lengths, items, None)


@dataclass(frozen=True)
class TokenOptions:
    """`convert`'s options for tokenising. They are checked at once, and loaded when needed."""

    tokenizer: Any = None
    text_field: str | None = None
    keep_text: bool = False
    eos_token: str | int | None = None
    pad_token: str | int | None = None
    chat_field: str | None = None
    chat_template: str | os.PathLike[str] | None = None
    train_on: str = "assistant"
    add_bos: bool | None = None
    add_eos: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def of(
        cls,
        *,
        text_field: str | Sequence[str] | None = None,
        chat_field: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | str | None = None,
        **others: Any,
    ) -> "TokenOptions":
        """From users' arguments, which are named as the fields are."""
        return cls(
            text_field=_one_field("text", text_field),
            chat_field=_one_field("chat", chat_field),
            chat_template_kwargs=_template_variables(chat_template_kwargs),
            **others,
        )

    def __post_init__(self) -> None:
        options.choice("train_on", self.train_on, ["assistant", "all"])
        for name, value in (("add_bos", self.add_bos), ("add_eos", self.add_eos)):
            if not isinstance(value, bool | None):
                raise UsageError(f"{name} must be True, False or None, not {value!r}.")
        tokens = self.eos_token, self.pad_token, self.add_bos, self.add_eos
        is_set = any(each is not None for each in (self.text_field, self.chat_field, *tokens))
        if self.tokenizer is None and (self.keep_text or is_set):
            raise UsageError(
                "The text and chat fields, keep_text and the start, end and pad tokens apply only "
                "when tokenising. Pass --tokenizer (tokenizer=) too, or leave them out."
            )
        if self.text_field is not None and self.chat_field is not None:
            raise UsageError(
                "Pass --text-field (text_field=) or --chat-field (chat_field=), not both."
            )
        for_chats = self.chat_template, self.chat_template_kwargs, self.train_on
        if self.chat_field is None and for_chats != (None, None, "assistant"):
            raise UsageError(
                "The chat template, its kwargs and train_on apply only to chats. "
                "Pass --chat-field (chat_field=) too, or leave them out."
            )

    def asked(self) -> dict[str, Any]:
        """The options as a manifest holds their digest. Newer ones count only when they are set."""
        newer = {name: value for name, value in vars(self).items() if value is not None}
        return {name: getattr(self, name) for name in _ALWAYS_STORED} | newer

    def load(self) -> Tokenizing | None:
        if self.tokenizer is None:
            return None
        if self.chat_field is not None and importlib.util.find_spec("jinja2") is None:
            raise UsageError("Chat templates need jinja2.\nRun `pip install jinja2`.")
        vocabulary = Vocabulary.load(self.tokenizer)
        facts = vocabulary.facts(self.eos_token, self.pad_token)
        content: Content
        if self.chat_field is None:
            name = "text" if self.text_field is None else self.text_field
            content = Texts.of(name, vocabulary, facts.eos_id, self.add_bos, self.add_eos)
        else:
            from shardfmt.converters.tokens.chat.chats import Chats  # It imports jinja2.

            content = Chats.of(self.chat_field, self, vocabulary, facts.eos_id)
        return Tokenizing(facts, vocabulary, content, self.keep_text)


def _one_field(kind: str, given: str | Sequence[str] | None) -> str | None:
    names = options.names(f"{kind}_field", given) or (None,)
    if len(names) > 1:
        raise UsageError(
            f"--{kind}-field ({kind}_field=) takes one field, but got "
            f"{options.quoted(map(str, names))}. Join them with --map (map=), or convert each."
        )
    return names[0]


def _template_variables(given: Mapping[str, Any] | str | None) -> dict[str, Any] | None:
    """A copy that holds only JSON's values, with its names in order. None if there are none."""
    if given is None:
        return None
    try:
        found = json.loads(given if isinstance(given, str) else json.dumps(given, default=dict))
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, dict) or "messages" in found:
        raise UsageError(
            "--chat-template-kwargs (chat_template_kwargs=) takes a JSON object of variables "
            f"""other than messages, such as {{"enable_thinking": false}}, not {given!r:.200}."""
        )
    return dict(sorted(found.items())) or None
