"""A prompt with one completion or several, as tokens of which only the completion's are trained.

Each completion gives a whole sequence, which starts with the prompt. It is tokenised in one piece,
so its ids are those that the model would get for the same text from anywhere else.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.options import Options, one_or_list
from shardfmt.converters.tokens import prompts
from shardfmt.converters.tokens.chat.mask import masked_tokens
from shardfmt.converters.tokens.chat.turns import Turn
from shardfmt.converters.tokens.content import Encoded, Originals, records_of, stored_form
from shardfmt.converters.tokens.flat import Tokens
from shardfmt.converters.tokens.prompts import Record
from shardfmt.converters.tokens.texts import Frame
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import RecordError
from shardfmt.format import arrays
from shardfmt.format.arrays import Flags, Ints

if TYPE_CHECKING:
    from shardfmt.converters.tokens.chat.chats import Chats

_Read = TypeVar("_Read")

_FOR_TEMPLATES = ("system", "tools")
_BESIDE_INSTRUCTIONS = ("input", "context")

_EMPTY_COMPLETION = Finding(
    "with an empty completion",
    "It teaches the model to stop at once. Leave such records out with --filter (filter=).",
)
_REPEATED_PROMPT = Finding(
    "with a completion that repeats its prompt",
    "The model then sees the prompt twice. If it should not, cut it off with --map (map=).",
)
_JSON_AS_TURNS = Finding(
    "with a completion of JSON text that was read as further turns", prompts.TO_KEEP_JSON
)
_IN_ALPACAS_PROMPT = Finding("written in Alpaca's prompt, not by a chat template")


@dataclass(frozen=True)
class Completions:
    """The `Content` that tokenises a prompt together with each of its completions."""

    prompt_fields: tuple[str, ...]
    fields: tuple[str, ...]
    """The completions."""
    frame: Frame
    trains_on_all: bool
    chats: "Chats | None"
    """What writes the records that have turns; None if there is no chat template."""
    has_chosen_template: bool
    """Whether the user has named a chat template. Plain texts then become turns too."""

    @classmethod
    def of(cls, options: Options, vocabulary: Vocabulary, eos_id: int) -> "Completions":
        prompt, fields = options.prompt_field or (), options.completion_field or ()
        is_chosen, chats = options.chat_template is not None, None
        is_needed = is_chosen or options.chat_template_kwargs is not None
        if is_needed or vocabulary.chat_template:
            from shardfmt.converters.tokens.chat.chats import Chats  # It imports jinja2.

            chats = Chats.of(fields, options, vocabulary, eos_id)
        frame = Frame.of(options, vocabulary, eos_id)
        return cls(prompt, fields, frame, options.train_on == "all", chats, is_chosen)

    @property
    def required(self) -> dict[str, str]:
        prompt = dict.fromkeys(self.prompt_fields, "prompt_field")
        return prompt | dict.fromkeys(self.fields, "completion_field")

    @property
    def consumed(self) -> list[str]:
        extras = prompts.ALPACA_EXTRAS if self._is_alpaca else ()
        return [*self.prompt_fields, *extras, *(self.chats.consumed if self.chats else self.fields)]

    @property
    def read(self) -> list[str]:
        beside = [*_FOR_TEMPLATES, *self._forgotten, *(self.chats.read if self.chats else ())]
        return list(dict.fromkeys([*self.consumed, *beside]))

    @property
    def made_with(self) -> dict[str, Any]:
        return {
            "prompt_field": one_or_list(self.prompt_fields),
            "completion_field": one_or_list(self.fields),
            "chat_template": self.chats.template_digest if self.chats else None,
            "train_on": "all" if self.trains_on_all else "assistant",
        }

    @property
    def stored_form(self) -> str:
        frame, chats = self.frame, self.chats and self.chats.stored_form
        always = self.made_with | {"before": frame.before, "after": frame.after, "chats": chats}
        always["texts_as_turns"] = self.has_chosen_template
        return stored_form("Completions", always, add_bos=frame.add_bos, add_eos=frame.add_eos)

    @property
    def _is_alpaca(self) -> bool:
        return (self.prompt_fields, self.fields) == prompts.ALPACA

    @property
    def _forgotten(self) -> list[str]:
        """The fields that usually belong to this prompt, though the options do not name them."""
        if self.prompt_fields != ("instruction",):
            return []
        return [name for name in _BESIDE_INSTRUCTIONS if name not in self.consumed]

    def encode(
        self, vocabulary: Vocabulary, columns: dict[str, pa.Array], originals: Originals
    ) -> list[Encoded]:
        records = records_of(columns, self.read, originals)
        is_chat = np.array(list(map(self._is_chat, records)), bool)
        groups: list[tuple[list[int], list[Encoded]]] = []
        for encode, chosen in ((self._as_texts, ~is_chat), (self._as_chats, is_chat)):
            rows = np.flatnonzero(chosen).tolist()
            try:
                # Without any record, an empty group of texts gives the columns.
                if rows or not (len(records) or groups):
                    groups.append((rows, encode(vocabulary, [records[row] for row in rows])))
            except RecordError as error:
                raise RecordError(str(error), rows[error.row]) from None
        fields = [
            _in_order([(rows, encoded[number]) for rows, encoded in groups])
            for number in range(len(self.fields))
        ]
        for name in self._forgotten:
            fields[0].findings.extend((_not_in_prompt(name), row) for row in _having(records, name))
        return fields

    def _is_chat(self, record: Record) -> bool:
        """A completion's text is never parsed to decide this, as a model may well write JSON."""
        return (
            self.has_chosen_template
            or any(prompts.holds_turns(record.get(name)) for name in self.prompt_fields)
            or any(isinstance(record.get(name), list | dict) for name in self.fields)
        )

    def _as_chats(self, vocabulary: Vocabulary, records: Sequence[Record]) -> list[Encoded]:
        doubtful: list[bool] = []

        def whole_chats(record: Record) -> list[tuple[Record, int]]:
            prompt = self._prompt_turns(record)
            rest = {name: record[name] for name in record if name not in self.required}
            chats = {name: prompts.joined(prompt, record, name) for name in self.fields}
            doubtful.append(any(prompts.may_be_text(prompt, record, name) for name in self.fields))
            return [(rest | {name: turns}, count) for name, (turns, count) in chats.items()]

        by_field = zip(*_each(whole_chats, records), strict=True)
        if self.chats is None:
            raise RecordError(
                f"the prompt or completion is turns, but {vocabulary.name} has no chat template. "
                "Pass --chat-template (chat_template=) with a Jinja file, or chatml."
            )
        fields = [
            self.chats.encode_field(vocabulary, name, chats)
            for name, chats in zip(self.fields, by_field, strict=True)
        ]
        fields[0].findings.extend((_JSON_AS_TURNS, row) for row, so in enumerate(doubtful) if so)
        return fields

    def _prompt_turns(self, record: Record) -> list[Turn]:
        if self._is_alpaca:
            return prompts.alpaca_turns(record)
        return prompts.prompt_turns(record, self.prompt_fields)

    def _as_texts(self, vocabulary: Vocabulary, records: Sequence[Record]) -> list[Encoded]:
        if self._is_alpaca:
            asked = _each(prompts.alpaca_text, records)
            found = [(_IN_ALPACAS_PROMPT, row) for row in range(len(records))]
        else:
            asked = _each(lambda record: prompts.prompt_text(record, self.prompt_fields), records)
            found = []
        for name in _FOR_TEMPLATES:
            if name not in self.required and not (self._is_alpaca and name == "system"):
                found += [(_needs_template(name), row) for row in _having(records, name)]
        sequences, starts = [], []
        for name in self.fields:
            answers = _each(functools.partial(prompts.text_of, name=name), records)
            found += [(_EMPTY_COMPLETION, row) for row, text in enumerate(answers) if not text]
            found += [(_REPEATED_PROMPT, row) for row in _repeating(asked, answers)]
            texts = [prompt + answer for prompt, answer in zip(asked, answers, strict=True)]
            edges = [[len(prompt), len(text)] for prompt, text in zip(asked, texts, strict=True)]
            tokens, mask = masked_tokens(vocabulary.encoder, texts, edges)
            sequences.append(tokens)
            starts.append(_first_marked(tokens.lengths, mask))
        shared = _shared_start(sequences, starts)
        fields = [
            self._framed(tokens, own, shared) for tokens, own in zip(sequences, starts, strict=True)
        ]
        fields[0].findings.extend(found)
        return fields

    def _framed(self, tokens: Tokens, own_start: Ints, start: Ints) -> Encoded:
        """One completion's sequences, trained on from `start`, with one end token after each."""
        mask = (
            None if self.trains_on_all else _places(tokens.lengths) >= start.repeat(tokens.lengths)
        )
        # An end token that closes the prompt is not the completion's.
        is_ended = own_start < tokens.lengths
        if self.frame.after:
            is_ended &= tokens.end_with(self.frame.after[-1])
        return self.frame.around(tokens, mask, is_ended)


def _each(read: Callable[[Record], _Read], records: Sequence[Record]) -> list[_Read]:
    """What `read` gives for each record. An error gets its record's row."""
    found: list[_Read] = []
    try:
        for record in records:
            found.append(read(record))
    except RecordError as error:
        raise RecordError(str(error), len(found)) from None
    return found


def _having(records: Sequence[Record], name: str) -> list[int]:
    return [row for row, record in enumerate(records) if not prompts.is_blank(record.get(name))]


def _repeating(asked: list[str], answers: list[str]) -> list[int]:
    """The rows whose answer goes on from a copy of its prompt. A mere copy may be the answer."""
    pairs = enumerate(zip(asked, answers, strict=True))
    return [row for row, (a, b) in pairs if a.strip() and b.startswith(a) and a != b]


def _places(lengths: Ints) -> Ints:
    """Each token's place in its sequence."""
    return np.arange(lengths.sum()) - arrays.offsets_of(lengths)[:-1].repeat(lengths)


def _first_marked(lengths: Ints, mask: Flags) -> Ints:
    """The place of each sequence's first marked token, or its length if it has none."""
    starts, marked = arrays.offsets_of(lengths)[:-1], np.append(np.flatnonzero(mask), len(mask))
    first: Ints = np.minimum(marked[marked.searchsorted(starts)] - starts, lengths)
    return first


def _shared_start(sequences: list[Tokens], starts: list[Ints]) -> Ints:
    """Where the completions of each prompt start, which is the same token for them all.

    The last characters of a prompt may share a token with one completion but not with another. A
    loss that compares the two must then score those characters in both.
    """
    shared: Ints = np.min(starts, axis=0)
    for other in sequences[1:]:
        ours, theirs = (
            each.ids[_places(each.lengths) < shared.repeat(each.lengths)]
            for each in (sequences[0], other)
        )
        shared = _first_marked(shared, ours != theirs)
    return shared


def _in_order(groups: list[tuple[list[int], Encoded]]) -> Encoded:
    """One field of all the samples, from that of the groups which have these rows."""
    if len(groups) == 1:
        return groups[0][1]
    parts = [encoded for _, encoded in groups]
    rows = np.concatenate([rows for rows, _ in groups])
    lengths, ids = map(np.concatenate, zip(*(part.tokens for part in parts), strict=True))
    order = np.argsort(rows.repeat(lengths), kind="stable")
    masks = [part.mask for part in parts if part.mask is not None]
    return Encoded(
        Tokens(lengths[np.argsort(rows)], ids[order]),
        np.concatenate(masks)[order] if masks else None,
        [(finding, rows[row]) for rows, part in groups for finding, row in part.findings],
        shown={rows[row]: chat for rows, part in groups for row, chat in part.shown.items()},
    )


def _not_in_prompt(name: str) -> Finding:
    return Finding(
        f"with a field {name!r} that the prompt leaves out",
        f"If the model should see it, pass --prompt-field (prompt_field=) for {name!r} too.",
    )


def _needs_template(name: str) -> Finding:
    return Finding(
        f"with a field {name!r} that a plain prompt leaves out",
        "If the model should see it, pass a --chat-template (chat_template=).",
    )
