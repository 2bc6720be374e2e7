"""All that a record gives a chat template: its turns, and the fields beside them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.chat.check import LEFT_OUT
from shardfmt.converters.tokens.chat.turns import (
    Chat,
    Turn,
    function_of,
    is_reply,
    parsed,
    role_of,
    turns_of,
)
from shardfmt.errors import RecordError

_KWARGS = "chat_template_kwargs"
# Fields that other tools give to a template, with what to do with each here.
_NOT_GIVEN = {
    "system_prompt": "Rename it to 'system'",
    "functions": "Rename it to 'tools'",
    "enable_thinking": f"Move it into a field {_KWARGS!r}",
    "reasoning_effort": f"Move it into a field {_KWARGS!r}",
}
FIELDS = ("tools", "documents", "system", _KWARGS, *_NOT_GIVEN, "prompt", "completion")
"""Those that are looked at beside the turns."""

_SET_BY_US = {"messages", "add_generation_prompt"}
_SECOND_SYSTEM = Finding(
    "with a field 'system' that is left out, as the turns have another system prompt",
    "Join the two, or remove the field, with --map (map=).",
)
_HALF_A_CHAT = Finding(
    "with turns in 'prompt' or 'completion' beside the chat, which are left out",
    "Pass --prompt-field (prompt_field=) and --completion-field (completion_field=) instead.",
)
_EMPTY_REPLY = Finding(
    "with an empty reply",
    "It teaches the model to end its turn at once. Leave such chats out with --filter (filter=).",
)
_NO_JSON = Finding(
    "with a tool call whose arguments are not valid JSON",
    "They are trained on as they are. Mend them with --map (map=), or use --filter (filter=).",
)


class Record(NamedTuple):
    """A record's chat and its template variables, with what was found amiss in them."""

    chat: Chat
    variables: dict[str, Any]
    findings: set[Finding]
    has_added_system: bool
    """Whether the first turn comes from the field `system`."""


def read_record(
    given: Mapping[str, Any], chat_field: str, kwargs: dict[str, Any], used: frozenset[str]
) -> Record:
    """Gather what a record gives the template.

    `kwargs` holds the user's default variables, and `used` names those that the template reads.
    Raises `RecordError`, with a message that follows the chat field's name.
    """
    turns = turns_of(given.get(chat_field))
    findings = _oddities(turns)
    if not kwargs and not any(map(given.__contains__, FIELDS)):
        return Record(Chat(turns), {}, findings, False)
    names = (name for name in FIELDS if name in given and name != chat_field)
    fields = {name: given[name] for name in names if not _is_blank(given[name])}

    other_half = "completion" if chat_field == "prompt" else "prompt"
    if type(fields.get(other_half)) is list and (chat_field == "prompt" or is_reply(turns[0])):
        findings.add(_HALF_A_CHAT)

    own = parsed(fields.get(_KWARGS, {}))
    if not isinstance(own, dict):
        raise RecordError(f"has {_KWARGS!r} beside it that are not an object. Fix the record.")
    variables = kwargs | own
    lists = []
    for name, kind in (("tools", "tool"), ("documents", "document")):
        items = parsed(fields.get(name, variables.pop(name, None)))
        if name not in used and isinstance(items, str | list | dict) and items:
            findings.add(LEFT_OUT[kind])
        lists.append(_objects(name, items) if name in used else None)
    if unread := variables.keys() - (used - _SET_BY_US):
        findings.update(map(_unread, unread))
        variables = {name: value for name, value in variables.items() if name not in unread}

    system, has_system = fields.get("system"), role_of(turns[0]) == "system"
    adds_system = isinstance(system, str) and not has_system
    if adds_system:
        turns.insert(0, {"role": "system", "content": system})
    elif isinstance(system, str) and system.strip() not in str(turns[0].get("content")):
        findings.add(_SECOND_SYSTEM)

    if not fields.keys().isdisjoint(_NOT_GIVEN):
        is_wanted = {name: name in used and name not in variables for name in _NOT_GIVEN}
        is_wanted["system_prompt"] = not (has_system or adds_system)
        is_wanted["functions"] = fields.get("functions") not in ([], "[]") and not lists[0]
        findings.update(_not_given(name) for name in fields if is_wanted.get(name))
    return Record(Chat(turns, *lists), variables, findings, adds_system)


def _oddities(turns: list[Turn]) -> set[Finding]:
    """What the template will write faithfully, though nobody wants to train on it."""
    found = set()
    for turn in turns:
        if (
            turn.get("content") == ""
            and turn.keys() <= {"role", "content", "parts"}
            and is_reply(turn)
        ):
            found.add(_EMPTY_REPLY)
        for call in turn.get("tool_calls", ()):
            arguments = function_of(call).get("arguments")
            if type(arguments) is str and arguments[:1] in "{[" and parsed(arguments) is arguments:
                found.add(_NO_JSON)
    return found


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _objects(name: str, items: Any) -> list[Any] | None:
    # Tools are schemas, but a template may take documents as plain texts too.
    kinds = (dict,) if name == "tools" else (dict, str)
    if items is None or (isinstance(items, list) and all(type(each) in kinds for each in items)):
        return items
    raise RecordError(f"has {name!r} beside it that are not a list of objects. Fix the record.")


def _unread(name: str) -> Finding:
    return Finding(
        f"with {name!r:.60} in {_KWARGS}, which has no effect on the chat template",
        "Check its spelling, or pass a --chat-template (chat_template=) that reads it.",
    )


def _not_given(name: str) -> Finding:
    return Finding(
        f"with a field {name!r} that the chat template is not given",
        f"{_NOT_GIVEN[name]} with --map (map=).",
    )
