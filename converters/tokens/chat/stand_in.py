"""A stand-in for a chat: the same turns, with a numbered marker for each passage.

A passage is one thing that the model should see: a text, some reasoning, or a call's arguments.
Markers can be found in a template's output without doubt, which a reply such as "4" cannot. And
chats of one shape have equal stand-ins, so what is learnt from one holds for them all.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardfmt.converters.tokens.chat.parts import has_parts, is_image, read_part
from shardfmt.converters.tokens.chat.turns import (
    OTHER_TEXT_KEYS,
    REASONING_KEYS,
    Chat,
    Turn,
    function_of,
    is_reply,
    parsed,
    with_function,
)

MIRRORED_KEYS = {"role", "content", "tool_calls", "name", "tool_call_id", *REASONING_KEYS}
"""The keys of a turn that every stand-in has in some form."""

# Digits pass through any filter unchanged, and can stand for a number too.
_MARKER = re.compile(r"73918(\d{6})82647")
_FIRST_MARKER = 73918_000000_82647
_THINK_TAGS = re.compile(r"(</?think>)")
_PARAMETERS = {"type": "object", "properties": {"q": {"type": "string", "description": "Text"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS},
    }
]
_DOCUMENTS = [{"title": "Title", "text": "Text"}]


class Passage(NamedTuple):
    """One thing in a chat that the model should see."""

    kind: str
    """One of "text", "reasoning", "call", "tool" and "document"."""
    turn: int
    """The number of its turn; 0 for the tools and documents beside the turns."""
    value: Any
    """A text, or a list or object of which all the texts should be seen."""


class Marker(NamedTuple):
    """Where the marker of one passage lies in a template's text."""

    number: int
    start: int
    stop: int


class StandIn:
    """A chat with markers, and the passages that they stand for.

    With `keeps_values` a marker is added to each text, and all else stays as it is. That suits a
    template which looks at values, but then no two chats have equal stand-ins.
    """

    def __init__(self, chat: Chat, *, keeps_values: bool = False) -> None:
        self.passages: list[Passage] = []
        """By their markers' numbers."""
        self.unmarked: list[Passage] = []
        """The passages that have no marker, and can only be searched for."""
        if chat.tools:
            self.unmarked.append(Passage("tool", 0, chat.tools))
        if chat.documents:
            self.unmarked.append(Passage("document", 0, chat.documents))
        self._keeps_values = keeps_values
        self._ids: dict[str, str] = {}
        turns = [self._turn(number, turn) for number, turn in enumerate(chat.turns)]
        if keeps_values:
            self.chat = chat._replace(turns=turns)
        else:
            self.chat = Chat(turns, chat.tools and TOOLS, chat.documents and _DOCUMENTS)

    def markers_in(self, text: str) -> Iterator[Marker]:
        found = (Marker(int(each[1]), *each.span()) for each in _MARKER.finditer(text))
        return (marker for marker in found if marker.number < len(self.passages))

    def turn_of(self, marker: Marker) -> int:
        return self.passages[marker.number].turn

    def _turn(self, number: int, turn: Turn) -> Turn:
        content = turn.get("content")
        if len(turn) == 2 and type(content) is str:
            return {"role": turn["role"], "content": self._text(number, content, turn)}
        marked = dict(turn) if self._keeps_values else {"role": turn["role"]}
        if content is not None:
            marked["content"] = self._content(number, turn)
        for key in filter(turn.__contains__, REASONING_KEYS):
            if key != "reasoning_content" and turn[key] == turn["reasoning_content"]:
                marked[key] = marked["reasoning_content"]
            else:
                marked[key] = self._value("reasoning", number, turn[key])
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._call(number, call) for call in turn["tool_calls"]]
        for key in filter(turn.__contains__, OTHER_TEXT_KEYS):
            self.unmarked.append(Passage(OTHER_TEXT_KEYS[key], number, turn[key]))
        return marked | self._names(turn, "tool_call_id")

    def _content(self, number: int, turn: Turn) -> Any:
        content = turn["content"]
        if type(content) is str:
            return self._text(number, content, turn)
        if has_parts(turn):
            return [self._part(number, part, turn) for part in content]
        if isinstance(content, int | float):
            return int(self._marker("text", number, content))
        return self._value("text", number, content)

    def _text(self, number: int, text: str, turn: Turn) -> str:
        """Many templates cut a reply at its think tags, so the stand-in has them too."""
        if not (is_reply(turn) and "</think>" in text):
            return self._marked("text", number, text)
        *thoughts, answer = _THINK_TAGS.split(text)
        thoughts[::2] = [self._marked("reasoning", number, each) for each in thoughts[::2]]
        return "".join(thoughts) + self._marked("text", number, answer)

    def _part(self, number: int, part: Any, turn: Turn) -> Any:
        if type(part) is str:
            return self._text(number, part, turn)
        if (found := read_part(part)) is None:
            return _without_image(part) if is_image(part) and not self._keeps_values else part
        kind, key = found
        if kind == "text" and type(part[key]) is str:
            return part | {key: self._text(number, part[key], turn)}
        return part | {key: self._kept(kind, number, part[key])}

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        given = function.get("arguments")
        self.unmarked.append(Passage("call", number, [function["name"], given]))
        if self._keeps_values:
            changes = {"arguments": self._kept("call", number, given)} if given else {}
            return with_function(call, changes)
        marker = self._marker("call", number, "")
        arguments: Any = {"q": marker}
        if type(given) is str:
            arguments = marker if parsed(given) is given else json.dumps(arguments)
        marked = {"name": "find", "arguments": arguments}
        if function is not call:
            marked = {"function": marked}
        return {key: call[key] for key in call.keys() & {"type"}} | marked | self._names(call, "id")

    def _names(self, given: dict[str, Any], id_key: str) -> dict[str, str]:
        """Plain ones in place of the name and the id that a turn or a call has."""
        names = {"name": "find"} if "name" in given else {}
        if id_key in given:  # Mistral's templates insist on nine characters.
            names[id_key] = self._ids.setdefault(str(given[id_key]), f"{len(self._ids):09}")
        return {} if self._keeps_values else names

    def _value(self, kind: str, number: int, value: Any) -> Any:
        if not isinstance(value, list | dict):
            return self._in_place(kind, number, value)
        if self._keeps_values:
            self.unmarked.append(Passage(kind, number, value))
            return self._kept(kind, number, value)
        if not value:
            return value
        marked = {"q": self._marker(kind, number, value)}
        return [marked] if type(value) is list else marked

    def _kept(self, kind: str, number: int, value: Any) -> Any:
        """The value with markers in place. An object that has no text gets one."""
        count, marked = len(self.passages), self._in_place(kind, number, value)
        if type(marked) is dict and len(self.passages) == count:
            marked["q"] = self._marker(kind, number, "")
        return marked

    def _in_place(self, kind: str, number: int, value: Any) -> Any:
        """The value with its own structure, and a marker for each text in it."""
        if type(value) is list:
            return [self._in_place(kind, number, item) for item in value]
        if type(value) is dict:
            return {
                key: item if key == "type" else self._in_place(kind, number, item)
                for key, item in value.items()
            }
        if type(value) is not str:
            return value
        if kind == "call" and (inner := parsed(value)) is not value:
            return json.dumps(self._in_place(kind, number, inner), ensure_ascii=False)
        return self._marked(kind, number, value)

    def _marked(self, kind: str, number: int, text: str) -> str:
        if not text or text.isspace():
            return text
        marker = self._marker(kind, number, text)
        return text.rstrip() + marker if self._keeps_values else marker

    def _marker(self, kind: str, number: int, value: Any) -> str:
        marker = str(_FIRST_MARKER + len(self.passages) * 10**5)
        self.passages.append(Passage(kind, number, value))
        return marker


def _without_image(part: dict[str, Any]) -> dict[str, Any]:
    """An image's part with the same keys, but the same values whatever the image."""
    return {
        key: value if key == "type" else _without_image(value) if type(value) is dict else ""
        for key, value in part.items()
    }
