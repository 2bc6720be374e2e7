"""Other ways to spell the same chat. Templates differ in which of them they can write."""

import json
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from shardfmt.converters.tokens.chat.parts import has_parts, is_image, media_in, read_part
from shardfmt.converters.tokens.chat.turns import (
    SIMILAR_ROLES,
    USUAL_ROLES,
    Chat,
    Turn,
    calls_of,
    function_of,
    parsed,
    with_function,
)

Change = Callable[[Turn], Turn] | None


class Form(NamedTuple):
    """A change to each side of a chat's turns. None leaves that side as the record has it."""

    content: Change = None
    arguments: Change = None
    roles: Change = None
    images: Change = None

    def of(self, chat: Chat) -> Chat:
        """The chat in this form, with its turns in the same order."""
        for change in filter(None, self):
            chat = chat._replace(turns=list(map(change, chat.turns)))
        return chat


def all_forms(has_images: bool) -> Iterator[Form]:
    """The forms to try for a chat, in order of preference."""
    for images, roles, content, arguments in product(
        (None, _bare_images) if has_images else (None,),
        (_usual_roles, _similar_roles, None),
        (None, _content_as_text, _content_as_parts, _content_as_one_part),
        (_arguments_parsed, _arguments_as_text),
    ):
        yield Form(content, arguments, roles, images)


def plainest_form() -> Form:
    """The form that most templates take, and whose faults are thus the record's own."""
    return Form(_content_as_text, _arguments_parsed, _similar_roles)


def _usual_roles(turn: Turn) -> Turn:
    return _with_role(turn, USUAL_ROLES)


def _similar_roles(turn: Turn) -> Turn:
    return _with_role(_usual_roles(turn), SIMILAR_ROLES)


def _with_role(turn: Turn, roles: dict[str, str]) -> Turn:
    role = roles.get(turn["role"].lower(), turn["role"])
    return turn if role == turn["role"] else turn | {"role": role}


def _content_as_text(turn: Turn) -> Turn:
    """Parts are joined, but reasoning and calls among them move to their usual keys."""
    if media_in(turn):
        return turn
    if not has_parts(turn):
        return turn | {"content": _json_text(turn.get("content", turn.get("refusal", "")))}
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": []}
    for part in turn["content"]:
        kind, key = read_part(part) or ("text", None)
        found[kind].append(_call(part) if kind == "call" else _joined(part[key] if key else part))
    turn = turn | {"content": "".join(found["text"])}
    if found["reasoning"] and not turn.get("reasoning_content"):
        turn["reasoning_content"] = turn["thinking"] = "".join(found["reasoning"])
    if found["call"]:
        turn["tool_calls"] = [*turn.get("tool_calls", []), *found["call"]]
    return turn


def _joined(value: Any) -> str:
    """A part's text. Mistral's thinking parts, and Anthropic's results, hold further parts."""
    turn = _content_as_text({"role": "tool", "content": value})
    return _json_text(turn["content"])


def _call(part: dict[str, Any]) -> dict[str, Any]:
    function = parsed(part.get("value"))
    if type(function) is not dict:
        function = {"name": part.get("name"), "arguments": part.get("input", function)}
    return calls_of(function)[0] | ({"id": part["id"]} if "id" in part else {})


def _content_as_parts(turn: Turn) -> Turn:
    """Some templates, such as LLaVA's, read nothing else."""
    if not has_parts(turn):
        return _content_as_one_part(turn)
    return turn | {"content": list(map(_usual_part, turn["content"]))}


def _usual_part(part: Any) -> Any:
    kind, key = read_part(part) or ("text" if type(part) is str else None, None)
    return {"type": "text", "text": _joined(part[key] if key else part)} if kind == "text" else part


def _content_as_one_part(turn: Turn) -> Turn:
    """Some templates read only the first."""
    turn = _content_as_text(turn)
    text = turn["content"]
    return turn | {"content": [{"type": "text", "text": text}]} if type(text) is str else turn


def _bare_images(turn: Turn) -> Turn:
    """Many templates, such as Gemma 3's, know only Hugging Face's spelling of an image."""
    if not has_parts(turn):
        return turn
    return turn | {"content": [{"type": "image"} if is_image(p) else p for p in turn["content"]]}


def _arguments_parsed(turn: Turn) -> Turn:
    """OpenAI gives a call's arguments as JSON text, and most templates need the object."""
    return _with_arguments(turn, parsed)


def _arguments_as_text(turn: Turn) -> Turn:
    return _with_arguments(turn, _json_text)


def _with_arguments(turn: Turn, change: Callable[[Any], Any]) -> Turn:
    if turn.get("tool_calls") == []:  # Some templates take the key alone to mean a call.
        return {key: value for key, value in turn.items() if key != "tool_calls"}
    calls = [
        with_function(call, {"arguments": change(function_of(call).get("arguments") or {})})
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
