"""Replacing a column of text or of chats with its tokens."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding, Note
from shardfmt.converters.options import Options
from shardfmt.converters.tokens.content import FieldContent, Originals, stored_form
from shardfmt.converters.tokens.texts import Texts
from shardfmt.converters.tokens.vocabulary import COLUMN, Vocabulary
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer
from shardfmt.options import quoted

# Manifests hold digests of these names and their values, in this order.
_STORED_FIELDS = ("name", "fingerprint", "column", "vocab_size", "eos_id", "pad_id")

_UNKNOWN_TOKEN = Finding(
    "with text that became the tokeniser's unknown token",
    "The model never sees that text. Check with `shardfmt cat --decode`.",
)
_WRONG_SHORTCUT = Finding(
    "tokenised slowly after the fast back end gave other ids than the tokeniser",
    "Earlier texts may have such ids too: uninstall fastokens, and convert again.",
    noun="chunk",
)


@dataclass(frozen=True)
class Tokenizing:
    """All that a worker needs to tokenise, without `transformers` or the network."""

    tokenizer: Tokenizer
    vocabulary: Vocabulary
    content: FieldContent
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
        """What the manifest records, beside `tokenizer`."""
        return self.content.made_with

    @property
    def identity(self) -> str:
        """A digest of all that decides the tokens. Manifests hold it, so its form is fixed."""
        tokenizer = stored_form(
            "Tokenizer",
            {name: getattr(self.tokenizer, name) for name in _STORED_FIELDS},
            split_special_tokens=self.vocabulary.splits_specials or None,
        )
        parts = tokenizer, repr(self.vocabulary.definition), self.content.stored_form
        return digest(f"({', '.join(parts)}, {self.keep_text!r})".encode())

    def apply(
        self, samples: pa.StructArray, originals: Originals = None, note: Note | None = None
    ) -> pa.StructArray:
        """The samples with their tokens. Raises `RecordError`."""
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
                f"{quoted(each for each in fields if each != types.ID)}."
            )
        given = {name: pa.nulls(0)} | fields
        tokens, mask, found = self.content.encode(self.vocabulary, given, originals)
        if self.vocabulary.unknown_id is not None:
            rows = tokens.rows_of(np.flatnonzero(tokens.ids == self.vocabulary.unknown_id))
            found += [(_UNKNOWN_TOKEN, row) for row in rows.tolist()]
        if self.vocabulary.encoder.has_misled and len(samples):
            found.append((_WRONG_SHORTCUT, 0))
        dropped = [types.LOSS_MASK, *([] if self.keep_text else self.consumed)]
        fields = {key: values for key, values in fields.items() if key not in dropped}
        fields[COLUMN] = _lists(tokens.lengths, tokens.ids.astype(np.int64))
        if mask is not None:
            fields[types.LOSS_MASK] = _lists(tokens.lengths, mask)
        if note:
            for finding, row in found:
                note(finding, row)
        return arrays.join_struct(fields, len(samples))


def _lists(lengths: Array, values: Array) -> pa.Array:
    items = arrays.from_numpy(values)
    return arrays.join_list(pa.list_(items.type), lengths, items, None)


def check_token_options(options: Options) -> None:
    """Refuse options that do not go together, without loading anything."""
    for_tokens = (
        *(options.text_field, options.chat_field, options.keep_text or None),
        *(options.eos_token, options.pad_token, options.add_bos, options.add_eos),
    )
    if options.tokenizer is None and any(each is not None for each in for_tokens):
        raise UsageError(
            "The text and chat fields, keep_text and the start, end and pad tokens apply only "
            "when tokenising. Pass --tokenizer (tokenizer=) too, or leave them out."
        )
    if options.text_field is not None and options.chat_field is not None:
        raise UsageError("Pass --text-field (text_field=) or --chat-field (chat_field=), not both.")
    for_chats = options.chat_template, options.chat_template_kwargs, options.train_on
    if options.chat_field is None and for_chats != (None, None, "assistant"):
        raise UsageError(
            "The chat template, its kwargs and train_on apply only to chats. "
            "Pass --chat-field (chat_field=) too, or leave them out."
        )


def load_tokenizing(options: Options) -> Tokenizing | None:
    """Load the tokeniser and the chat template, if the options name a tokeniser."""
    if options.tokenizer is None:
        return None
    if options.chat_field is not None and importlib.util.find_spec("jinja2") is None:
        raise UsageError("Chat templates need jinja2.\nRun `pip install jinja2`.")
    vocabulary = Vocabulary.load(options.tokenizer)
    tokenizer = vocabulary.for_manifest(options.eos_token, options.pad_token)
    content: FieldContent
    if options.chat_field is None:
        name = "text" if options.text_field is None else options.text_field
        content = Texts.of(name, options, vocabulary, tokenizer.eos_id)
    else:
        from shardfmt.converters.tokens.chat.chats import Chats  # It imports jinja2.

        content = Chats.of(options.chat_field, options, vocabulary, tokenizer.eos_id)
    return Tokenizing(tokenizer, vocabulary, content, options.keep_text)
