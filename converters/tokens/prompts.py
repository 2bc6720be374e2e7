"""Reading a record's prompt and completion, as plain texts or as turns."""

from collections.abc import Mapping
from typing import Any

from shardfmt.converters.tokens.chat.turns import Turn, is_reply, parsed, role_of, turns_of
from shardfmt.converters.tokens.texts import check_text
from shardfmt.errors import RecordError

Record = Mapping[str, Any]

ALPACA = ("instruction",), ("output",)
"""The prompt's and the completion's fields by which Alpaca records are known."""
ALPACA_EXTRAS = ("input", "history")
TO_KEEP_JSON = (
    "If the JSON is itself the text to be said, put it into a turn with --map (map=): "
    '[{"role": ..., "content": text}].'
)

# The prompts that Stanford's Alpaca was trained with, which other tools have kept.
_PREAMBLE = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_WITH_INPUT = ", paired with an input that provides further context"
_INSTRUCTION, _INPUT, _RESPONSE = (
    "\n\n### Instruction:\n",
    "\n\n### Input:\n",
    "\n\n### Response:\n",
)


def is_blank(value: Any) -> bool:
    """Whether a field says nothing: it is null, an empty list, or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value)


def holds_turns(value: Any) -> bool:
    """Whether a value is turns or one turn, perhaps as JSON text, and not a plain text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    turns = parsed(value) if value.lstrip().startswith("[") else None
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and any(
        first.keys() >= keys for keys in ({"role", "content"}, {"from", "value"})
    )


def prompt_text(record: Record, fields: tuple[str, ...]) -> str:
    """The first field's text, and after a blank line that of each other one that has any."""
    names = [fields[0], *(name for name in fields[1:] if not is_blank(record.get(name)))]
    return "\n\n".join(text_of(record, name) for name in names)


def alpaca_text(record: Record) -> str:
    """An Alpaca record's prompt for a model that has no chat template."""
    has_input = not is_blank(record.get("input"))
    text = _PREAMBLE.format(_WITH_INPUT if has_input else "")
    if not is_blank(record.get("system")):
        text = text_of(record, "system")
    for question, answer in _history(record):
        text += _INSTRUCTION + question + _RESPONSE + answer
    text += _INSTRUCTION + text_of(record, "instruction")
    if has_input:
        text += _INPUT + text_of(record, "input")
    return text + _RESPONSE


def alpaca_turns(record: Record) -> list[Turn]:
    """An Alpaca record's prompt for a chat template."""
    turns = []
    for question, answer in _history(record):
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns + prompt_turns(record, ("instruction", "input"))


def prompt_turns(record: Record, fields: tuple[str, ...]) -> list[Turn]:
    """The fields' turns, one after another. If all are texts, they are the user's one turn."""
    if not any(holds_turns(record.get(name)) for name in fields):
        return [{"role": "user", "content": prompt_text(record, fields)}]
    given = (name for name in fields if not is_blank(record.get(name)))
    return [turn for name in given for turn in _turns(record, name, "user")]


def joined(prompt: list[Turn], record: Record, field: str) -> tuple[list[Turn], int]:
    """The whole chat of a prompt and one completion, and how many turns are the completion's."""
    turns = _turns(record, field, "assistant")
    if repeated := _repeated(prompt, turns):
        prompt, turns = turns[:repeated], turns[repeated:]
    if not any(map(is_reply, turns)):
        raise RecordError(f"{field!r} has no assistant turn after the prompt. Fix the record.")
    return prompt + turns, len(turns)


def may_be_text(prompt: list[Turn], record: Record, field: str) -> bool:
    """Whether a completion is JSON text whose turns neither answer the prompt nor repeat it."""
    if not isinstance(record.get(field), str):
        return False
    turns = _turns(record, field, "assistant")
    return not is_reply(turns[0]) and not _repeated(prompt, turns)


def _repeated(prompt: list[Turn], turns: list[Turn]) -> int:
    """How many of a completion's turns lead up to its reply, if it is a whole chat by itself.

    UltraFeedback and others have the prompt, or just its question, both beside the chat and in it.
    """
    if not prompt or not turns or is_reply(turns[0]):
        return 0
    if turns[: len(prompt)] == prompt:
        return len(prompt)
    if len(prompt) > 1 or not isinstance(question := prompt[0].get("content"), str):
        return 0
    for number, turn in enumerate(turns, 1):
        if role_of(turn) == "user" and str(turn.get("content")).strip() == question.strip():
            return number
    return 0


def _turns(record: Record, name: str, role: str) -> list[Turn]:
    """A field as turns. A text is one turn of this role."""
    value = record.get(name)
    if not holds_turns(value):
        return [{"role": role, "content": text_of(record, name)}]
    try:
        return turns_of([value] if isinstance(value, dict) else value)
    except RecordError as error:
        advice = f" {TO_KEEP_JSON}" if isinstance(value, str) else ""
        raise RecordError(f"{name!r} {error}{advice}") from None


def text_of(record: Record, name: str) -> str:
    """A field that must be a text."""
    check_text(repr(name), record.get(name), 0)
    return str(record[name])


def _history(record: Record) -> list[list[str]]:
    """The earlier questions and answers, as LLaMA-Factory's Alpaca records have them."""
    rounds = [] if is_blank(record.get("history")) else parsed(record["history"])
    if not isinstance(rounds, list) or not all(
        isinstance(each, list) and len(each) == 2 for each in rounds
    ):
        raise RecordError("'history' is not a list of [question, answer] pairs. Fix the record.")
    for text in (text for each in rounds for text in each):
        check_text("an item of 'history'", text, 0)
    return rounds
