"""Fields of chats as tokens, by a chat template."""

import datetime
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.options import Options, one_or_list
from shardfmt.converters.tokens.chat.mask import masked_tokens
from shardfmt.converters.tokens.chat.parts import images_in
from shardfmt.converters.tokens.chat.record import FIELDS, Record, read_record
from shardfmt.converters.tokens.chat.renderer import RenderedChat, Renderer
from shardfmt.converters.tokens.chat.sources import find_sources
from shardfmt.converters.tokens.chat.template import Template, variables_of
from shardfmt.converters.tokens.content import Encoded, Originals, records_of, stored_form
from shardfmt.converters.tokens.ends import End, with_ends, without_first
from shardfmt.converters.tokens.flat import Tokens, text_array
from shardfmt.converters.tokens.images import Shown
from shardfmt.converters.tokens.long_texts import encode_in_pieces
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import RecordError, UsageError
from shardfmt.format.arrays import Flags
from shardfmt.format.checksums import digest

_NO_STOP = Finding(
    "with no stop token after the last reply",
    "A model would not learn to stop. Pass --add-eos (add_eos=True) to add a trained end token, "
    "and --eos-token (eos_token=) to choose it.",
)
_DOUBLED_START = Finding(
    "with the start token twice", "The template writes it, so remove it from the first turn."
)
_DOUBLED_END = Finding(
    "with the end token twice", "The template writes it, so remove it from the turns."
)
_NO_SYSTEM = Finding(
    "with a field 'system' that the chat template leaves out",
    "The template refuses a system turn. Put the text in the first turn with --map (map=).",
)
_SPLIT_SPECIALS = Finding(
    "with the template's special tokens split into plain text",
    "The tokeniser has split_special_tokens set. Load it without that to keep them whole.",
)
_NOT_SANITIZED = Finding(
    "with a special token's text in a turn, which became that token",
    "The tokeniser's sanitize_control_tokens is not obeyed. Remove such text with --map (map=).",
)


@functools.lru_cache(maxsize=32)
def _renderer(
    source: str, variables: str, now: datetime.datetime, specials: tuple[str, ...], train_on: str
) -> Renderer:
    return Renderer(Template(source, variables, now), specials, train_on == "all")


@dataclass(frozen=True)
class Chats:
    """The `Content` that writes each chat with a template, and marks the tokens to train on.

    For each record, `read_record` gathers the turns and the fields beside them. A `Renderer` writes
    them as text and finds the replies, and `masked_tokens` turns those into ids and a mask.
    """

    fields: tuple[str, ...]
    train_on: str
    sources: dict[str, str]
    """The templates by name: "default", and perhaps "tool_use"."""
    used: frozenset[str]
    """The variables that they read."""
    tokens: dict[str, Any]
    """The special tokens' texts by role, such as `eos_token`."""
    specials: tuple[str, ...]
    kwargs: dict[str, Any]
    bos_id: int | None
    eos_id: int
    add_bos: bool | None
    add_eos: bool | None
    pinned: str | None
    today: datetime.datetime
    """Not in the stored form, or a finished conversion would be out of date at midnight."""

    @classmethod
    def of(
        cls, fields: tuple[str, ...], options: Options, vocabulary: Vocabulary, eos_id: int
    ) -> "Chats":
        place, sources = find_sources(options.chat_template, vocabulary)
        used = frozenset().union(*(variables_of(source, place) for source in sources.values()))
        tokens = {k: tuple(v) if type(v) is list else str(v) for k, v in vocabulary.tokens.items()}
        eos = vocabulary.text_of(eos_id)
        if eos is None and "eos_token" in used:
            raise UsageError(
                f"{place} writes eos_token, but the end token of {vocabulary.name} has no text. "
                "Pass one that has as --eos-token (eos_token=)."
            )
        pinned = os.environ.get("SOURCE_DATE_EPOCH") if "strftime_now" in used else None
        return cls(
            fields=fields,
            train_on=options.train_on,
            sources=sources,
            used=used,
            tokens=tokens | ({"eos_token": eos} if eos else {}),
            specials=tuple(dict.fromkeys([*vocabulary.specials(), *([eos] if eos else [])])),
            kwargs=_kwargs(options.chat_template_kwargs),
            bos_id=vocabulary.required_bos_id() if options.add_bos else vocabulary.bos_id(),
            eos_id=eos_id,
            add_bos=options.add_bos,
            add_eos=options.add_eos,
            pinned=pinned,
            today=_today(pinned),
        )

    @property
    def required(self) -> dict[str, str]:
        return dict.fromkeys(self.fields, "chat_field")

    @property
    def consumed(self) -> list[str]:
        return [*self.fields, *(["tools"] if "tools" in self.used else [])]

    @property
    def read(self) -> list[str]:
        return list(dict.fromkeys([*self.fields, *FIELDS]))

    @property
    def template_digest(self) -> str:
        return digest(json.dumps(self.sources, sort_keys=True).encode())

    @property
    def made_with(self) -> dict[str, Any]:
        return {
            "chat_field": one_or_list(self.fields),
            "chat_template": self.template_digest,
            "train_on": self.train_on,
        }

    @property
    def stored_form(self) -> str:
        always = {
            "chat_field": one_or_list(self.fields),
            "train_on": self.train_on,
            "sources": self.sources,
            "tokens": tuple(sorted(self.tokens.items())),
            "specials": self.specials,
            "takes_tools": "tools" in self.used,
            "pinned": self.pinned,
        }
        return stored_form(
            "Chats", always, add_bos=self.add_bos, add_eos=self.add_eos, kwargs=self.kwargs or None
        )

    def encode(
        self, vocabulary: Vocabulary, columns: dict[str, pa.Array], originals: Originals
    ) -> list[Encoded]:
        records = [(record, None) for record in records_of(columns, self.read, originals)]
        return [self.encode_field(vocabulary, name, records) for name in self.fields]

    def encode_field(
        self,
        vocabulary: Vocabulary,
        name: str,
        records: Iterable[tuple[Mapping[str, Any], int | None]],
    ) -> Encoded:
        """Tokenise one field's chats.

        Each record comes with the number of its last turns to train on, or None for all of them.
        """
        # A tokenizer.json names no start token, but shows it by putting it before each text.
        bos = {} if self.bos_id is None else {"bos_token": vocabulary.text_of(self.bos_id)}
        tokens_json = json.dumps(bos | self.tokens)
        chats, shown = [], {}
        for row, (given, completion) in enumerate(records):
            try:
                record = read_record(given, name, self.kwargs, self.used)
                chats.append(self._write(record, tokens_json, completion))
            except RecordError as error:
                raise RecordError(f"{name!r} {error}", row) from None
            shown[row] = Shown(chats[-1].text, images_in(record.chat.turns))
            if vocabulary.splits_specials and self._has_special(chats[-1].text):
                chats[-1].findings.add(_SPLIT_SPECIALS)
            elif vocabulary.sanitizes_chats and self._has_special(repr(record.chat)):
                chats[-1].findings.add(_NOT_SANITIZED)
        texts, mask = [chat.text for chat in chats], None
        if self.train_on == "all":
            tokens = encode_in_pieces(vocabulary.encoder, text_array(texts))
        else:
            edges = [[edge for span in chat.spans for edge in span[:2]] for chat in chats]
            tokens, mask = masked_tokens(vocabulary.encoder, texts, edges)
        tokens, mask = self._with_ends(tokens, mask, chats)
        rows = (row for row, chat in enumerate(chats) if chat.findings)
        found = [(finding, row) for row in rows for finding in _sorted(chats[row].findings)]
        found += self._doubled(vocabulary, tokens, mask)
        return Encoded(tokens, mask, found, shown=shown)

    def _write(self, record: Record, variables_json: str, completion: int | None) -> RenderedChat:
        chat = record.chat
        name = "tool_use" if chat.tools is not None and "tool_use" in self.sources else "default"
        if record.variables:
            variables_json = json.dumps(json.loads(variables_json) | record.variables, default=str)
        source = self.sources[name]
        renderer = _renderer(source, variables_json, self.today, self.specials, self.train_on)
        try:
            written = renderer.render(chat, completion)
        except RecordError:
            if not record.has_added_system:
                raise
            written = renderer.render(chat._replace(turns=chat.turns[1:]), completion)
            written.findings.add(_NO_SYSTEM)
        try:
            written.text.isascii() or written.text.encode()
        except UnicodeEncodeError:
            raise RecordError("has half of a surrogate pair. Remove it.") from None
        written.findings.update(record.findings)
        if written.lacks_stop and self.add_eos is None:
            written.findings.add(_NO_STOP)
        return written

    def _has_special(self, text: str) -> bool:
        return any(token in text for token in self.specials)

    def _with_ends(
        self, tokens: Tokens, mask: Flags | None, chats: list[RenderedChat]
    ) -> tuple[Tokens, Flags | None]:
        before, after = [], []
        if self.bos_id is not None and self.add_bos:
            before.append(End(self.bos_id, ~tokens.start_with(self.bos_id)))
        elif self.bos_id is not None and self.add_bos is False:
            tokens, mask = without_first(tokens, mask, tokens.start_with(self.bos_id))
        if self.add_eos:
            after.append(End(self.eos_id, np.array([chat.lacks_stop for chat in chats], bool)))
        return with_ends(tokens, mask, before, after)

    def _doubled(
        self, vocabulary: Vocabulary, tokens: Tokens, mask: Flags | None
    ) -> Iterator[tuple[Finding, int]]:
        """The chats that start with two start tokens, or have a reply with two end tokens."""
        if self.bos_id is not None:
            twice = tokens.start_with(self.bos_id) & tokens.start_with(self.bos_id, skip=1)
            yield from ((_DOUBLED_START, row) for row in np.flatnonzero(twice).tolist())
        ids, stops = tokens.ids, tokens.lengths.cumsum() - 1
        if mask is not None:
            stops = np.flatnonzero(np.diff(mask, append=False) & mask)
        stops = stops[stops > 0]
        repeats = stops[ids[stops] == ids[stops - 1]].tolist()
        places = [at for at in repeats if vocabulary.text_of(int(ids[at])) in self.specials]
        yield from ((_DOUBLED_END, row) for row in tokens.rows_of(np.array(places)).tolist())


def _sorted(findings: set[Finding]) -> list[Finding]:
    """A set's order differs between processes, and a manifest must not."""
    return sorted(findings, key=lambda finding: finding.what)


def _kwargs(given: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """A copy of the option that holds only JSON's values, with its names in order."""
    try:
        found = json.loads(given if isinstance(given, str) else json.dumps(given, default=dict))
    except (TypeError, ValueError):
        found = False
    if not isinstance(found, dict | None):
        raise UsageError(
            "--chat-template-kwargs (chat_template_kwargs=) takes a JSON object, such as "
            f"""'{{"enable_thinking": false}}', not {given!r:.200}."""
        )
    return dict(sorted((found or {}).items()))


def _today(pinned: str | None) -> datetime.datetime:
    if pinned is None:
        return datetime.datetime.combine(datetime.date.today(), datetime.time())
    try:
        return datetime.datetime.fromtimestamp(int(pinned), datetime.timezone.utc)
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH must be seconds since 1970, not {pinned!r}.") from None
