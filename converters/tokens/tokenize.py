"""Replacing the fields that hold texts or chats with their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfmt.converters.findings import Finding, Note
from shardfmt.converters.options import Options
from shardfmt.converters.tokens.completions import Completions
from shardfmt.converters.tokens.content import Content, Encoded, Originals, stored_form
from shardfmt.converters.tokens.images import IMAGE_FIELDS, images_of
from shardfmt.converters.tokens.texts import Texts
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Array
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer
from shardfmt.format.token_columns import IMAGES, INPUT_IDS, ids_of, mask_of
from shardfmt.options import quoted

# Manifests hold digests of these names and their values, in this order.
_STORED_FIELDS = ("name", "fingerprint", "column", "vocab_size", "eos_id", "pad_id")
_USUAL_PROMPTS = ("prompt", "instruction", "question")
_USUAL_COMPLETIONS = ["chosen", "rejected"], ["completion"], ["output"], ["response"], ["answer"]

_PRINTED_TURNS = r"^\[\{'(role|content|from)': "
_PRINTED_TEXTS = r"(?s:^\['.*['\"]\]$)"

_PRINTED_LIST = Finding(
    "with a list that Python has printed, which is tokenised as one text",
    "Save the lists as JSONL or Parquet, or parse them with --map (map=).",
)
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
    content: Content
    keep_text: bool
    keeps_images: bool
    """Whether the user's choice of columns has room for the images of chats."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of tokens, one for each of the content's fields."""
        return _columns_for(self.content)

    @property
    def made(self) -> set[str]:
        """All the columns that tokenising may make."""
        images = () if isinstance(self.content, Texts) else (IMAGES,)
        return {*self.columns, *map(mask_of, self.columns), *images}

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
        fields, content = arrays.split_struct(samples), self.content
        self._check_names(fields, is_empty=not len(samples))
        given = dict.fromkeys(content.required, pa.nulls(0)) | fields
        encoded = content.encode(self.vocabulary, given, originals)
        shown = {name: each.shown for name, each in zip(content.fields, encoded, strict=True)}
        images = images_of(shown, fields, self.keeps_images)
        dropped = [*map(mask_of, self.columns), *([] if self.keep_text else self.consumed)]
        fields = {key: values for key, values in fields.items() if key not in dropped}
        fields |= images.columns
        found = [*images.findings, *self._printed_lists(given)]
        for column, each in zip(self.columns, encoded, strict=True):
            fields |= _as_columns(column, each)
            found += each.findings + [(_UNKNOWN_TOKEN, row) for row in self._unknown_rows(each)]
        if self.vocabulary.encoder.has_misled and len(samples):
            found.append((_WRONG_SHORTCUT, 0))
        if note:
            for finding, row in found:
                note(finding, row)
        return arrays.join_struct(fields, len(samples))

    def _check_names(self, fields: dict[str, pa.Array], is_empty: bool) -> None:
        required = self.content.required
        for column in self.columns:
            if column in fields and column not in required:
                raise RecordError(
                    f"there is a column {column!r} already. Leave out the tokeniser to use it as "
                    "it is. To tokenise anew, drop it with --columns (columns=) or --map (map=)."
                )
        for name, option in required.items():
            if name not in fields and not is_empty:
                raise RecordError(
                    f"{name!r} is missing. Pass --{option.replace('_', '-')} ({option}=) with one "
                    f"of {quoted(each for each in fields if each != types.ID)}."
                    + _likely_meant(name, fields)
                )

    def _printed_lists(self, fields: dict[str, pa.Array]) -> Iterator[tuple[Finding, int]]:
        """The texts that Python has printed, as pandas does with the lists in a CSV file."""
        takes_lists = isinstance(self.content, Texts) and len(self.content.fields) > 1
        pattern = f"{_PRINTED_TURNS}|{_PRINTED_TEXTS}" if takes_lists else _PRINTED_TURNS
        for name in self.content.required:
            if types.is_text(fields[name].type):
                is_printed = arrays.to_numpy(pc.match_substring_regex(fields[name], pattern))
                yield from ((_PRINTED_LIST, row) for row in np.flatnonzero(is_printed).tolist())

    def _unknown_rows(self, encoded: Encoded) -> list[int]:
        """The samples that have the tokeniser's unknown token."""
        if self.vocabulary.unknown_id is None:
            return []
        tokens = encoded.tokens
        rows = tokens.rows_of(np.flatnonzero(tokens.ids == self.vocabulary.unknown_id))
        if encoded.counts is not None:
            rows = encoded.counts.cumsum().searchsorted(rows, "right")
        return list(rows.tolist())


def _likely_meant(missing: str, fields: dict[str, pa.Array]) -> str:
    """Advice for a missing field where no single one of `fields` would be right in its place."""
    if "," in missing:
        return " For several fields, repeat the flag, or in Python give a list."
    for name, values in fields.items():
        inner = [each.name for each in values.type] if pa.types.is_struct(values.type) else []
        if missing.removeprefix(f"{name}.") in inner:
            return f" It lies inside {name!r}: take it out with --map (map=)."
    prompt = next((name for name in _USUAL_PROMPTS if name in fields), None)
    replies = next((names for names in _USUAL_COMPLETIONS if {*names} <= {*fields}), None)
    if missing != "text" or not prompt or not replies:
        return ""
    flags = "".join(f" --completion-field {name}" for name in replies)
    return f" For a prompt and its completion, pass --prompt-field {prompt}{flags} instead."


def _columns_for(content: Content) -> tuple[str, ...]:
    return tuple(map(ids_of, content.fields)) if len(content.fields) > 1 else (INPUT_IDS,)


def _as_columns(name: str, encoded: Encoded) -> dict[str, pa.Array]:
    lengths = encoded.tokens.lengths
    ids = _lists(lengths, arrays.from_numpy(encoded.tokens.ids.astype(np.int64)))
    columns = {name: ids if encoded.counts is None else _lists(encoded.counts, ids)}
    if encoded.mask is not None:
        columns[mask_of(name)] = _lists(lengths, arrays.from_numpy(encoded.mask))
    return columns


def _lists(lengths: Array, items: pa.Array) -> pa.Array:
    return arrays.join_list(pa.list_(items.type), lengths, items, None)


def check_token_options(options: Options) -> None:
    """Refuse options that do not go together, without loading anything."""
    prompt, completion = options.prompt_field, options.completion_field
    kinds = {
        "--text-field (text_field=)": options.text_field,
        "--chat-field (chat_field=)": options.chat_field,
        "--prompt-field (prompt_field=)": prompt,
    }
    for_tokens = *kinds.values(), completion, options.add_bos, options.add_eos
    if options.tokenizer is None and (options.keep_text or set(for_tokens) != {None}):
        raise UsageError(
            "The text, chat, prompt and completion fields, keep_text, add_bos and add_eos apply "
            "only when tokenising. Pass --tokenizer (tokenizer=) too. If the data is tokenised "
            "already, leave them out, and change its tokens with --map (map=) if need be."
        )
    if (prompt is None) != (completion is None):
        raise UsageError(
            "Pass both --prompt-field (prompt_field=) and --completion-field (completion_field=). "
            "To tokenise one alone, pass it as --text-field (text_field=)."
        )
    if both := set(prompt or ()) & set(completion or ()):
        raise UsageError(f"{quoted(sorted(both))} cannot be both a prompt and a completion.")
    if len(given := [name for name, fields in kinds.items() if fields]) > 1:
        raise UsageError(f"Pass {given[0]} or {given[1]}, not both.")
    for_chats = options.chat_template, options.chat_template_kwargs, options.train_on
    if not (options.chat_field or prompt) and for_chats != (None, None, "assistant"):
        raise UsageError(
            "The chat template, its kwargs and train_on apply only to chats and completions. "
            "Pass --chat-field (chat_field=) too, or leave them out."
        )


def load_tokenizing(options: Options) -> Tokenizing | None:
    """Load the tokeniser and the chat template, if the options name a tokeniser."""
    if options.tokenizer is None:
        return None
    vocabulary = Vocabulary.load(options.tokenizer)
    tokenizer = vocabulary.for_manifest(options.eos_token, options.pad_token)
    content = _content(options, vocabulary, tokenizer.eos_id)
    if len(columns := _columns_for(content)) > 1:
        tokenizer = msgspec.structs.replace(tokenizer, column=columns[0], columns=columns)
    keeps_images = options.columns is None or not {*IMAGE_FIELDS}.isdisjoint(options.columns)
    return Tokenizing(tokenizer, vocabulary, content, options.keep_text, keeps_images)


def _content(options: Options, vocabulary: Vocabulary, eos_id: int) -> Content:
    if options.prompt_field:
        return Completions.of(options, vocabulary, eos_id)
    if options.chat_field:
        from shardfmt.converters.tokens.chat.chats import Chats  # It imports jinja2.

        return Chats.of(options.chat_field, options, vocabulary, eos_id)
    return Texts.of(options, vocabulary, eos_id)
