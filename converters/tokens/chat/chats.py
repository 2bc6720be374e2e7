"""A field of chats as tokens, by a chat template."""

import datetime
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.tokens.chat.mask import masked_tokens
from shardfmt.converters.tokens.chat.spans import Renderer
from shardfmt.converters.tokens.chat.template import Template, variables_of
from shardfmt.converters.tokens.chat.turns import Chat, as_written, chat_of
from shardfmt.converters.tokens.content import Encoded, stored_form
from shardfmt.converters.tokens.flat import text_array
from shardfmt.converters.tokens.vocabulary import Vocabulary
from shardfmt.errors import RecordError, UsageError
from shardfmt.format.checksums import digest

_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0]['role'] == 'system' %}
        {{- messages[0]['content'] + '\n\n' }}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {{- '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn['role'] + '\n' }}
    {%- if turn['role'] == 'assistant' %}
        {%- generation %}
        {%- if 'reasoning_content' in turn and turn['reasoning_content'] %}
            {{- '<think>\n' + turn['reasoning_content'] + '\n</think>\n\n' }}
        {%- endif %}
        {{- '' + turn['content'] if 'content' in turn }}
        {%- if 'tool_calls' in turn %}
            {%- for call in turn['tool_calls'] %}
                {%- set function = call['function'] or call %}
                {%- set given = function['arguments'] or {} %}
                {{- '\n' if turn['content'] or not loop.first }}
                {{- '<tool_call>\n{"name": ' + function['name'] | tojson + ', "arguments": ' }}
                {{- (given if given is string else given | tojson) + '}\n</tool_call>' }}
            {%- endfor %}
        {%- endif %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- else %}
        {{- turn['content'] + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

_renderer = functools.lru_cache(maxsize=4)(Renderer)


@dataclass(frozen=True)
class Chats:
    chat_field: str
    train_on: str
    sources: dict[str, str]
    """The templates by name: "default", and perhaps "tool_use"."""
    tokens: tuple[tuple[str, Any], ...]
    specials: tuple[str, ...]
    takes_tools: bool
    pinned: str | None
    today: datetime.datetime = field(repr=False)
    """Not in the identity, or a finished conversion would be out of date at midnight."""

    @classmethod
    def of(cls, name: str, asked: Any, vocabulary: Vocabulary, eos_id: int) -> "Chats":
        given, train_on = asked.chat_template, asked.train_on
        place, sources = _templates(given, vocabulary)
        used = set().union(*(variables_of(source, place) for source in sources.values()))
        tokens = {k: tuple(v) if type(v) is list else str(v) for k, v in vocabulary.tokens.items()}
        eos = vocabulary.text_of(eos_id)
        if eos is None and "eos_token" in used:
            raise UsageError(
                f"{place} writes eos_token, but the end token of {vocabulary.name} has no text. "
                "Pass one that has as --eos-token (eos_token=)."
            )
        tokens |= {"eos_token": eos} if eos else {}
        specials = tuple(dict.fromkeys([*vocabulary.specials(), *([eos] if eos else [])]))
        pinned = os.environ.get("SOURCE_DATE_EPOCH") if "strftime_now" in used else None
        return cls(
            *(name, train_on, sources, tuple(sorted(tokens.items())), specials),
            *("tools" in used, pinned, _today(pinned)),
        )

    @property
    def consumed(self) -> list[str]:
        """The fields that the tokens replace."""
        return [self.chat_field, *(["tools"] if self.takes_tools else [])]

    @property
    def read(self) -> list[str]:
        """The fields that decide the tokens."""
        return [*self.consumed, "system"]

    @property
    def made_with(self) -> dict[str, Any]:
        template = digest(json.dumps(self.sources, sort_keys=True).encode())
        return {"chat_field": self.chat_field, "chat_template": template, "train_on": self.train_on}

    @property
    def stored_form(self) -> str:
        names = "chat_field", "train_on", "sources", "tokens", "specials", "takes_tools", "pinned"
        return stored_form("Chats", {name: getattr(self, name) for name in names})

    def encode(
        self,
        vocabulary: Vocabulary,
        fields: dict[str, pa.Array],
        originals: Sequence[Mapping[str, Any]] | None,
    ) -> Encoded:
        count = len(fields[self.chat_field])

        def column(name: str) -> list[Any]:
            if name not in fields or (name == "tools" and not self.takes_tools):
                return [None] * count
            return as_written(fields[name]) if originals is None else _values(originals, name)

        texts, edges = [], []
        for row, given in enumerate(
            zip(*map(column, (self.chat_field, "tools", "system")), strict=True)
        ):
            try:
                text, its_edges = self._render(chat_of(*given))
            except RecordError as error:
                raise RecordError(f"{self.chat_field!r} {error}", row) from None
            texts.append(text)
            edges.append(its_edges)
        if self.train_on == "all":
            return Encoded(vocabulary.encoder.encode(text_array(texts)), None, [])
        if not texts:
            return Encoded(vocabulary.encoder.encode(text_array([])), np.zeros(0, bool), [])
        return Encoded(*masked_tokens(vocabulary.encoder, texts, edges), [])

    def _render(self, chat: Chat) -> tuple[str, list[int]]:
        name = "tool_use" if chat.tools is not None and "tool_use" in self.sources else "default"
        template = Template(self.sources[name], self.tokens, self.today)
        text, spans = _renderer(template, self.specials, self.train_on != "all").render(chat)
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError:
            raise RecordError("has half of a surrogate pair. Remove it.") from None
        return text, [edge for span in spans for edge in span[:2]]


def _values(records: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    return [record.get(name) for record in records]


def _templates(given: Any, vocabulary: Vocabulary) -> tuple[str, dict[str, str]]:
    """The template's name for messages, and its sources."""
    if given == "chatml":
        return "chatml", {"default": _CHATML}
    place, found = vocabulary.name, vocabulary.chat_template
    if given is not None:
        place, found = os.fspath(given), _read(os.fspath(given))
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if type(each) is dict}
    sources = found if isinstance(found, dict) else {"default": found}
    sources = {k: v for k, v in sources.items() if k in ("default", "tool_use") and v}
    if "default" not in sources:
        raise UsageError(
            f"{place} has no chat template. Pass --chat-template (chat_template=) with a Jinja "
            "file, or chatml."
        )
    return place, sources


def _read(path: str) -> Any:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        raise UsageError(
            f"Cannot read the chat template {path!r:.200}: {cause}.\n"
            "Pass a Jinja file, a JSON file with a 'chat_template', or chatml."
        ) from None


def _today(pinned: str | None) -> datetime.datetime:
    if pinned is None:
        return datetime.datetime.combine(datetime.date.today(), datetime.time())
    try:
        return datetime.datetime.fromtimestamp(int(pinned), datetime.timezone.utc)
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH must be seconds since 1970, not {pinned!r}.") from None
