"""Fields of plain texts as tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.options import Options, one_or_list
from shardfmt.converters.tokens.content import Encoded, Originals, stored_form
from shardfmt.converters.tokens.ends import End, with_ends
from shardfmt.converters.tokens.flat import Tokens, text_array
from shardfmt.converters.tokens.long_texts import encode_in_pieces
from shardfmt.converters.tokens.vocabulary import Ends, Vocabulary
from shardfmt.errors import RecordError
from shardfmt.format import arrays, types
from shardfmt.format.arrays import Flags, Ints
from shardfmt.format.from_python import from_values
from shardfmt.format.to_python import to_python

_TARGET_NAMES = ("target", "labels")

_DOUBLED_START = Finding(
    "with the start token twice",
    "The text already starts with it. Pass --add-bos (add_bos=True) to have it just once.",
)
_DOUBLED_END = Finding(
    "with the end token twice",
    "The text already ends with it. Pass --add-eos (add_eos=True) to have it just once.",
)


@dataclass(frozen=True)
class Frame:
    """The special tokens around each plain text."""

    before: list[int]
    """The tokens to put before each text, of which the last is the start token."""
    after: list[int]
    """The tokens to put after each text, of which the last is the end token."""
    add_bos: bool | None
    add_eos: bool | None

    @classmethod
    def of(
        cls, options: Options, vocabulary: Vocabulary, eos_id: int, language: Ends | None = None
    ) -> "Frame":
        """`language` is the tokeniser's frame for one side of a translation."""
        add_bos, add_eos = options.add_bos, options.add_eos
        before, after = language or vocabulary.frame()
        # BERT and T5 add their end token by themselves, and mBART puts a language's code after it.
        has_end = eos_id in (after if language else after[-1:])
        if add_bos is False:
            before = []
        elif add_bos and not before:
            before = [vocabulary.required_bos_id()]
        if add_eos is False:
            after = []
        elif not has_end:
            after = [*after, eos_id]
        return cls(before, after, add_bos, add_eos)

    def around(
        self, tokens: Tokens, mask: Flags | None = None, is_ended: Flags | None = None
    ) -> Encoded:
        """The texts' tokens with ours. Those texts for which `is_ended` get no end token."""
        before, after = list(map(End, self.before)), list(map(End, self.after))
        found = []
        if before:
            is_started = tokens.start_with(self.before[-1])
            if self.add_bos:
                before[-1] = End(self.before[-1], ~is_started)
            else:
                found += [(_DOUBLED_START, row) for row in np.flatnonzero(is_started).tolist()]
        if after and is_ended is None:
            has_end = tokens.end_with(self.after[-1])
            if self.add_eos:
                is_ended = has_end
            else:
                found += [(_DOUBLED_END, row) for row in np.flatnonzero(has_end).tolist()]
        if after and is_ended is not None:
            after[-1] = End(self.after[-1], ~is_ended)
        return Encoded(*with_ends(tokens, mask, before, after), found)


@dataclass(frozen=True)
class Texts:
    """The content of a dataset of texts. Among several fields, one may hold lists of texts."""

    fields: tuple[str, ...]
    frame: Frame
    target: tuple[str, Frame] | None = None
    """The field that holds a translation, and the frame of its language."""

    @classmethod
    def of(cls, options: Options, vocabulary: Vocabulary, eos_id: int) -> "Texts":
        fields = options.text_field or ("text",)
        if len(fields) == 1 or vocabulary.target_frame is None:
            return cls(fields, Frame.of(options, vocabulary, eos_id))
        source = Frame.of(options, vocabulary, eos_id, vocabulary.frame())
        target = Frame.of(options, vocabulary, eos_id, vocabulary.target_frame)
        name = next((name for name in fields if name in _TARGET_NAMES), fields[-1])
        return cls(fields, source, (name, target))

    @property
    def required(self) -> dict[str, str]:
        return dict.fromkeys(self.fields, "text_field")

    @property
    def consumed(self) -> list[str]:
        return list(self.fields)

    @property
    def read(self) -> list[str]:
        return self.consumed

    @property
    def made_with(self) -> dict[str, Any]:
        return {"text_field": one_or_list(self.fields)}

    @property
    def stored_form(self) -> str:
        frame = self.frame
        always = self.made_with | {"before": frame.before, "after": frame.after}
        target = self.target and (self.target[0], self.target[1].before, self.target[1].after)
        return stored_form(
            "_Texts", always, add_bos=frame.add_bos, add_eos=frame.add_eos, target=target
        )

    def encode(
        self, vocabulary: Vocabulary, columns: dict[str, pa.Array], originals: Originals
    ) -> list[Encoded]:
        return [self._field(vocabulary, name, columns[name]) for name in self.fields]

    def _field(self, vocabulary: Vocabulary, name: str, values: pa.Array) -> Encoded:
        frame = self.target[1] if self.target and name == self.target[0] else self.frame
        lists = _split_lists(name, values) if len(self.fields) > 1 else None
        if lists is None:
            return frame.around(_tokens(vocabulary, repr(name), values))
        counts, texts = lists
        rows = np.repeat(np.arange(len(counts)), counts).tolist()
        try:
            encoded = frame.around(_tokens(vocabulary, f"an item of {name!r}", texts))
        except RecordError as error:
            raise RecordError(str(error), rows[error.row]) from None
        found = [(finding, rows[text]) for finding, text in encoded.findings]
        return encoded._replace(findings=found, counts=counts)


def _tokens(vocabulary: Vocabulary, subject: str, texts: pa.Array) -> Tokens:
    """Raises a `RecordError` that names `subject` if a value is no text."""
    if not types.is_text(texts.type) or texts.null_count:
        values = to_python(texts)
        for row, value in enumerate(values):
            check_text(subject, value, row)
        texts = text_array(values)
    return encode_in_pieces(vocabulary.encoder, texts)


def _split_lists(name: str, values: pa.Array) -> tuple[Ints, pa.Array] | None:
    """The lengths of a field's lists, and their items; None if it does not hold lists."""
    if types.is_list(values.type) and not values.null_count:
        return arrays.split_list(values)
    given = [] if types.is_text(values.type) else to_python(values)
    if not given or not isinstance(given[0], list):
        return None
    for row, value in enumerate(given):
        if not isinstance(value, list):
            found = "missing or null" if value is None else "not a list, as it is in other records"
            raise RecordError(f"{name!r} is {found}. Give the record a list of texts.", row)
    return arrays.split_list(from_values(name, given))


def check_text(subject: str, value: Any, row: int) -> None:
    """Raises `RecordError` unless a tokeniser can take the value. The message names `subject`."""
    if fault := _fault(value):
        raise RecordError(f"{subject} {fault}", row)


def _fault(value: Any) -> str | None:
    if value is None:
        return "is missing or null. Give the record a text, or remove it."
    if not isinstance(value, str):
        return f"is of type {type(value).__name__}, but the tokeniser needs text.{_advice(value)}"
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        return f"has half of a surrogate pair at character {error.start + 1}. Remove it."
    return None


def _advice(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):
        return (
            " A field can be a list of texts only beside another --text-field (text_field=), and "
            "in every record. Otherwise join its texts with --map (map=)."
        )
    if isinstance(value, dict) and "text" in value:
        return " Take out its 'text' with --map (map=)."
    if isinstance(value, dict) and "role" not in value:
        return " Take out its texts with --map (map=)."
    return " For chats, pass --chat-field (chat_field=)." if isinstance(value, list | dict) else ""
