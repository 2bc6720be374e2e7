"""A record's turns, in OpenAI's or ShareGPT's form, as the chat that a template expects."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from shardfmt import options
from shardfmt.errors import RecordError

Turn = dict[str, Any]

USUAL_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model"], "assistant"),
    **dict.fromkeys(["bot", "chatbot", "ai"], "assistant"),
    "system": "system",
    "tool": "tool",
}
"""The roles that all templates know, by the names that data gives them."""
SIMILAR_ROLES = {
    "developer": "system",
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
    **dict.fromkeys(["tool_response", "ipython", "environment"], "tool"),
}
"""Roles that some templates know, each with the one that the others have for it."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OTHER_TEXT_KEYS = {
    **dict.fromkeys(["refusal", "tool_responses"], "text"),
    **dict.fromkeys(["thought", "tool_plan", "reasoning_details", "thinking_blocks"], "reasoning"),
    "function_calls": "call",
    **dict.fromkeys(["functions", "tools"], "tool"),
    "documents": "document",
}
"""Keys of a turn that only some templates write, with the kind of passage that each holds."""

_PLAIN = ("user", "assistant")
_OTHER_ARGUMENT_KEYS = ("parameters", "args", "input")
_CALLERS = ("function_call", "tool_call")
_MEDIA = ("image", "image_url", "video")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_SPEAKERS = USUAL_ROLES | SIMILAR_ROLES | dict.fromkeys(_CALLERS, "assistant")
_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "a boolean"}
_NAMES |= {int: "a number", float: "a number", type(None): "missing or null"}


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None = None
    documents: list[Any] | None = None


def turns_of(given: Any) -> list[Turn]:
    """Raises `RecordError`, with a message that follows the chat field's name."""
    given = parsed(given)
    if not isinstance(given, list) or not given:
        found = "empty" if given == [] else _name(given)
        fix = "Fix the record"
        if isinstance(given, str):
            fix += ", or if all are plain texts, pass the field as --text-field (text_field=)"
        raise RecordError(f"is {found}, but a list of turns was expected. {fix}.")
    turns = []
    for number, turn in enumerate(given, 1):
        try:
            turns += _with_results_apart(_turn(turn))
        except RecordError as error:
            raise RecordError(f"has a bad turn {number}: {error}. Fix the record.") from None
    return turns


def role_of(turn: Turn) -> str | None:
    """One of "system", "user", "assistant" and "tool", whatever the turn calls it."""
    role = turn["role"]
    return _SPEAKERS.get(role) or _SPEAKERS.get(str(role).lower())


def is_reply(turn: Turn) -> bool:
    role = turn["role"]
    return role == "assistant" or (role != "user" and role_of(turn) == "assistant")


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool call that has the name and the arguments."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    return call | changes if function is call else call | {"function": function | changes}


def calls_of(functions: Any) -> list[dict[str, Any]]:
    """One function with its arguments, or a list of them, as OpenAI's tool calls."""
    functions = functions if type(functions) is list else [functions]
    return [{"type": "function", "function": function} for function in functions]


def parsed(value: Any) -> Any:
    """The list or object that a JSON text holds, or else the value as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(value), list | dict):
                return found
    return value


def _turn(given: Any) -> Turn:
    if not isinstance(given, dict):
        raise RecordError(f"it is {_name(given)}, not an object")
    if len(given) == 2 and given.get("role") in _PLAIN and type(given.get("content")) is str:
        return given  # Most turns are like this.
    turn = {key: value for key, value in given.items() if value is not None}
    if "role" not in turn and "from" in turn:
        turn = _from_sharegpt(turn)
    if not isinstance(turn.get("role"), str):
        raise RecordError(
            f"it needs 'role' and 'content', or 'from' and 'value', but has {options.quoted(turn)}"
        )
    if turn["role"] in _CALLERS and ("from" in given or _holds_calls(_as_calls(turn))):
        turn = _as_calls(turn)
    if type(turn.get("content")) is list:
        turn["content"] = list(map(_without_absent_media, turn["content"]))
    if type(turn.get("content")) is not str or len(turn) > 2:
        _complete(turn)
    return turn


def _with_results_apart(turn: Turn) -> list[Turn]:
    """Anthropic's tool results are parts of the user's turn, but templates want turns for them."""
    if turn["role"] != "user" or type(parts := turn.get("content")) is not list:
        return [turn]
    results = [part for part in parts if type(part) is dict and part.get("type") == "tool_result"]
    turns = [
        {"role": "tool", "content": part.get("content") or ""}
        | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {})
        for part in results
    ]
    rest = [part for part in parts if part not in results]
    return [*turns, turn | {"content": rest}] if rest or not results else turns


def _as_calls(turn: Turn) -> Turn:
    """A turn whose content is calls, as the assistant's.

    In LLaMA-Factory's data, reasoning may come before the calls, and each may stand between tags.
    """
    turn = turn | {"role": "assistant"}
    content = turn.pop("content", None)
    if isinstance(content, str) and (thought := _THOUGHT.match(content)):
        content = content[thought.end() :]
        if reasoning := thought[1].strip():
            turn["reasoning_content"] = reasoning
    if isinstance(content, str) and content and not _TAGGED_CALL.sub("", content):
        content = list(map(parsed, _TAGGED_CALL.findall(content)))
    return turn | {"tool_calls": calls_of(parsed(content))}


def _holds_calls(turn: Turn) -> bool:
    return all("name" in function_of(call) for call in turn["tool_calls"])


def _without_absent_media(part: Any) -> Any:
    """JSON that was saved from a table has a null image in each text, which Qwen takes for one."""
    if type(part) is not dict or part.get("type") not in ("text", "image", "image_url", "video"):
        return part
    return {key: value for key, value in part.items() if value is not None or key not in _MEDIA}


def _from_sharegpt(turn: Turn) -> Turn:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    name = str(speaker).lower()
    if name not in _SPEAKERS:
        raise RecordError(f"'from' is {speaker!r:.60}, not one of {options.quoted(_SPEAKERS)}")
    role = name if name in _CALLERS else _SPEAKERS[name]
    if value is not None and not turn.get("content"):
        turn["content"] = value
    return {"role": role, **turn}


def _complete(turn: Turn) -> None:
    """Check all but the role, and add the other names under which templates look for things."""
    if "function_call" in turn and not turn.get("tool_calls"):
        turn["tool_calls"] = calls_of(parsed(turn["function_call"]))
    if reasoning := [turn[key] for key in REASONING_KEYS if key in turn]:
        turn["reasoning_content"] = next(filter(None, reasoning), reasoning[0])
        turn["thinking"] = turn.get("thinking") or turn["reasoning_content"]
    if "tool_calls" in turn:
        turn["tool_calls"] = _checked_calls(parsed(turn["tool_calls"]))
    has_more = turn.get("tool_calls") or reasoning or not turn.keys().isdisjoint(OTHER_TEXT_KEYS)
    content = turn.get("content", "" if has_more else None)
    if not isinstance(content, str | list | dict | int | float):
        raise RecordError(f"its content is {_name(content)}, not text or a list of parts")


def _checked_calls(calls: Any) -> list[dict[str, Any]]:
    if type(calls) is not list or not all(
        type(call) is dict and "name" in function_of(call) for call in calls
    ):
        raise RecordError("its tool calls are not a list of objects that each name a function")
    return list(map(_with_usual_arguments, calls))


def _with_usual_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments under their usual key. JSON text is encoded once, and has its letters unescaped."""
    function = function_of(call)
    given = arguments = function.get("arguments")
    if given is None:
        arguments = next(filter(None, map(function.get, _OTHER_ARGUMENT_KEYS)), None)
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str) and arguments.startswith('"'):
            arguments = json.loads(arguments)
    if arguments == "":  # OpenAI's API gives that for no arguments, which is not JSON.
        arguments = "{}"
    elif isinstance(arguments, str) and "\\u" in arguments and parsed(arguments) is not arguments:
        arguments = json.dumps(parsed(arguments), ensure_ascii=False)
    return call if arguments is given else with_function(call, {"arguments": arguments})


def _name(value: Any) -> str:
    return _NAMES.get(type(value), f"of type {type(value).__name__}")
