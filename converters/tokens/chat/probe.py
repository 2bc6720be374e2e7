"""A stand-in for a chat, with a marker for each text, to show what a template does with it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardfmt.converters.tokens.chat.turns import Chat, Turn, function_of

_MARKER = re.compile(r"Zq(content|parts|call|thought)(\d+)qZ")
_PARAMETERS = {"type": "object", "properties": {"q": {"type": "string", "description": "Text"}}}
_FUNCTION = {"name": "find", "description": "Finds", "parameters": _PARAMETERS}


class TurnShape(NamedTuple):
    role: str
    content: str = "content"
    """One of "content" for a text, "parts", "empty" and "absent"."""
    calls: tuple[bool, ...] = ()
    """For each tool call, whether its arguments are text."""
    has_reasoning: bool = False


class Shape(NamedTuple):
    """What a template's structure may depend on. Chats of one shape share one stand-in."""

    turns: tuple[TurnShape, ...]
    has_tools: bool = False


class Marker(NamedTuple):
    kind: str
    turn: int
    start: int
    stop: int


def shape_of(chat: Chat) -> Shape:
    return Shape(tuple(map(_turn_shape, chat.turns)), bool(chat.tools))


def stand_in(shape: Shape) -> Chat:
    turns: list[Turn] = []
    unanswered: list[str] = []
    for number, each in enumerate(shape.turns):
        turn = _turn(each, number)
        if each.calls:
            unanswered = [call["id"] for call in turn["tool_calls"]]
        elif each.role == "tool":
            turn |= {"name": "find", "tool_call_id": unanswered.pop(0) if unanswered else "0" * 9}
        turns.append(turn)
    return Chat(turns, [{"type": "function", "function": _FUNCTION}] if shape.has_tools else None)


def markers_in(text: str) -> Iterator[Marker]:
    return (Marker(found[1], int(found[2]), *found.span()) for found in _MARKER.finditer(text))


def _turn_shape(turn: Turn) -> TurnShape:
    content = turn.get("content")
    kind = "content" if type(content) is str else "parts"
    if not content:
        kind = "absent" if content is None else "empty" if content == "" else "parts"
    calls = (type(function_of(call).get("arguments")) is str for call in turn.get("tool_calls", ()))
    return TurnShape(turn["role"], kind, tuple(calls), "reasoning_content" in turn)


def _turn(shape: TurnShape, number: int) -> Turn:
    def marker(kind: str) -> str:
        return f"Zq{kind}{number}qZ"

    def call(place: int, is_text: bool) -> dict[str, Any]:
        arguments = f'{{"q": "{marker("call")}"}}' if is_text else {"q": marker("call")}
        function = {"name": "find", "arguments": arguments}
        # Mistral's templates insist on ids of nine characters.
        return {"id": f"{number:05}{place:04}", "type": "function", "function": function}

    contents = {
        "content": marker("content"),
        "parts": [{"type": "text", "text": marker("parts")}],
        "empty": "",
    }
    turn: Turn = {"role": shape.role}
    if shape.content in contents:
        turn["content"] = contents[shape.content]
    if shape.calls:
        turn["tool_calls"] = [call(*each) for each in enumerate(shape.calls)]
    if shape.has_reasoning:
        turn["reasoning_content"] = turn["thinking"] = marker("thought")
    return turn
