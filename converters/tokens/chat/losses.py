"""What a chat template would drop or garble without a word, as its stand-ins show."""

import re
from dataclasses import replace

from shardfmt.converters.tokens.chat.probe import Shape, TurnShape, markers_in, stand_in
from shardfmt.converters.tokens.chat.template import Template
from shardfmt.errors import RecordError

_PRINTED_PARTS = re.compile(r"""\[\s*\{\s*(['"])type\1: ?\1text\1,\s*\1text\1: ?\1Zqparts""")


def fitted(template: Template) -> Template:
    """The template, set to get texts as parts if it can write only those."""
    needs_parts = not _writes(template, "content") and _writes(template, "parts")
    return replace(template, needs_parts=needs_parts)


def loss_in(shape: Shape, text: str) -> str | None:
    """`text` is what a template wrote for the shape's stand-in."""
    shown = {(marker.kind, marker.turn) for marker in markers_in(text)}
    absent = {n: turn for n, turn in enumerate(shape.turns) if (turn.content, n) not in shown}
    if _PRINTED_PARTS.search(text) or any(turn.content == "parts" for turn in absent.values()):
        return "has content in parts, which the chat template cannot write"
    if any(turn.calls for turn in shape.turns) and all(kind != "call" for kind, _ in shown):
        return "has tool calls, which the chat template leaves out"
    for number, turn in absent.items():
        # Some models, such as Llama 3.1, say nothing in a turn that calls a tool.
        if turn.content == "content" and not turn.calls:
            which = f"turn {number + 1}, of the role {turn.role!r:.60}"
            return f"has text in {which}, which the chat template leaves out"
    return None


def _writes(template: Template, content: str) -> bool:
    shape = Shape((TurnShape("user", content), TurnShape("assistant", content)))
    try:
        return loss_in(shape, template.render(stand_in(shape)).text) is None
    except RecordError:
        return False
