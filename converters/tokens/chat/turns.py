"""A record's turns, in OpenAI's or ShareGPT's form, as the chat that a template expects."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import pyarrow as pa

from shardfmt import options
from shardfmt.errors import RecordError
from shardfmt.format import types
from shardfmt.format.to_python import to_python

Turn = dict[str, Any]

_SPEAKERS = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "function_call": "assistant",
    "system": "system",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "a boolean"}
_NAMES |= {int: "a number", float: "a number", type(None): "missing or null"}


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None = None


def as_written(column: pa.Array) -> list[Any]:
    """A column's values, without the nulls that Arrow gives to the keys that a value lacks."""
    kind = column.type
    return [_without_filling(value, kind) for value in to_python(column)]


def _without_filling(value: Any, kind: pa.DataType) -> Any:
    if value is None or not kind.num_fields:
        return value
    if pa.types.is_struct(kind):
        return {
            key: _without_filling(item, kind[key].type) if type(item) in (dict, list) else item
            for key, item in value.items()
            if item is not None
        }
    if pa.types.is_map(kind):
        return {key: _without_filling(item, kind.item_type) for key, item in value}
    return [_without_filling(v, kind.value_type) for v in value] if types.is_list(kind) else value


def chat_of(turns: Any, tools: Any, system: Any) -> Chat:
    """Raises `RecordError`, with a message that follows the chat field's name."""
    turns, tools = _parsed(turns), _parsed(tools) if tools != "" else None
    if not isinstance(turns, list) or not turns:
        found = "empty" if turns == [] else _name(turns)
        raise RecordError(f"is {found}, but a list of turns was expected. Fix the record.")
    if tools is not None and not (isinstance(tools, list) and all(type(t) is dict for t in tools)):
        raise RecordError("has 'tools' beside it that are not a list of objects. Fix the record.")
    chat = []
    for number, turn in enumerate(turns, 1):
        try:
            chat.append(_turn(turn))
        except RecordError as error:
            raise RecordError(f"has a bad turn {number}: {error}. Fix the record.") from None
    is_sharegpt = turns[0].get("role") is None
    if is_sharegpt and system and isinstance(system, str) and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": system})
    return Chat(chat, tools)


def forms_of(chat: Chat) -> Iterator[Chat]:
    """The chat as it was written, then in forms that stricter templates take.

    The last is the form that most of them take, so its fault is the one to report.
    """
    yield chat
    tried = [chat]
    for changes in product(
        (None, _developer_as_system),
        (None, _arguments_parsed, _arguments_as_text),
        (None, _content_as_text),
    ):
        if (form := _changed(chat, *changes)) not in tried:
            tried.append(form)
            yield form
    yield _changed(chat, _developer_as_system, _arguments_parsed, _content_as_text)


def content_as_parts(turn: Turn) -> Turn:
    content = turn.get("content", "")
    return turn | {"content": [{"type": "text", "text": content}]} if type(content) is str else turn


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _turn(given: Any) -> Turn:
    if not isinstance(given, dict):
        raise RecordError(f"it is {_name(given)}, not an object")
    turn = {key: value for key, value in given.items() if value is not None}
    if "role" not in turn and "from" in turn:
        turn = _from_sharegpt(turn)
    if not isinstance(turn.get("role"), str):
        raise RecordError(
            f"it needs 'role' and 'content', or 'from' and 'value', but has {options.quoted(turn)}"
        )
    if type(turn.get("content")) is not str or len(turn) > 2:
        _complete(turn)
    return turn


def _from_sharegpt(turn: Turn) -> Turn:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    role = _SPEAKERS.get(str(speaker).lower())
    if role is None:
        raise RecordError(f"'from' is {speaker!r:.60}, not one of {options.quoted(_SPEAKERS)}")
    if speaker != "function_call":
        return {"role": role, **({} if value is None else {"content": value}), **turn}
    calls = _parsed(value)
    return {"role": role, "tool_calls": _calls(calls if type(calls) is list else [calls]), **turn}


def _calls(functions: list[Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in functions]


def _complete(turn: Turn) -> None:
    """Check all but the role, and add the other names under which templates look for things."""
    if isinstance(weight := turn.get("weight"), str):
        raise RecordError(f"its weight is the text {weight!r:.60}, not the number 0 or 1")
    if "function_call" in turn and "tool_calls" not in turn:
        turn["tool_calls"] = _calls([turn["function_call"]])
    if reasoning := [turn[key] for key in _REASONING if key in turn]:
        turn.setdefault("thinking", reasoning[0])
        turn["reasoning_content"] = reasoning[0]
    calls = turn.get("tool_calls", [])
    if type(calls) is not list or not all(
        type(call) is dict and "name" in function_of(call) for call in calls
    ):
        raise RecordError("its tool calls are not a list of objects that each name a function")
    content = turn.get("content", "" if calls or reasoning else None)
    if not isinstance(content, str | list):
        raise RecordError(f"its content is {_name(content)}, not text or a list of parts")
    for part in content if isinstance(content, list) else []:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = f"of type {part.get('type')!r:.60}" if isinstance(part, dict) else _name(part)
            raise RecordError(f"a part is {kind}, and only parts with a 'text' can be tokenised")


def _changed(chat: Chat, *changes: Callable[[Turn], Turn] | None) -> Chat:
    turns = chat.turns
    for change in filter(None, changes):
        turns = list(map(change, turns))
    return Chat(turns, chat.tools)


def _developer_as_system(turn: Turn) -> Turn:
    """OpenAI's newer name for the role, which many templates pass over."""
    return turn | {"role": "system"} if turn["role"] == "developer" else turn


def _content_as_text(turn: Turn) -> Turn:
    content = turn.get("content", "")
    text = content if type(content) is str else "".join(part["text"] for part in content)
    return turn | {"content": text}


def _arguments_parsed(turn: Turn) -> Turn:
    """OpenAI gives a call's arguments as JSON text, and many templates need the object."""
    return _with_arguments(turn, _parsed)


def _arguments_as_text(turn: Turn) -> Turn:
    return _with_arguments(turn, _json_text)


def _with_arguments(turn: Turn, change: Callable[[Any], Any]) -> Turn:
    calls = []
    for call in turn.get("tool_calls", []):
        function = function_of(call)
        changed = function | {"arguments": change(function.get("arguments") or {})}
        calls.append(changed if function is call else call | {"function": changed})
    return turn | {"tool_calls": calls} if calls else turn


def _json_text(value: Any) -> Any:
    with suppress(TypeError):  # The template refuses what JSON cannot hold.
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value


def _parsed(value: Any) -> Any:
    """Files of fixed types, such as CSV, hold lists and objects as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), list | dict):
                return parsed
    return value


def _name(value: Any) -> str:
    return _NAMES.get(type(value), f"of type {type(value).__name__}")
