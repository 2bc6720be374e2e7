"""Replies that answer no question: one that opens a chat, or follows another.

A template may write more in such a turn, as a default system prompt. That shows when its stand-in
is compared with one in which a user speaks first.
"""

from collections.abc import Callable

from shardfmt.converters.tokens.chat.probe import TurnShape, markers_in, shape_of, stand_in
from shardfmt.converters.tokens.chat.template import Rendered, Span, Template
from shardfmt.converters.tokens.chat.turns import Chat
from shardfmt.errors import RecordError

Way = Callable[[Chat, Rendered], list[Span]]

NO_SPANS = (
    "has assistant turns that cannot be told from the rest of the template's text: {}. Put "
    "{{% generation %}} and {{% endgeneration %}} around them in a copy of the template, and pass "
    "it as --chat-template (chat_template=); or pass --train-on all (train_on=)."
)


def without_preambles(
    template: Template, way: Way, chat: Chat, text: str, spans: list[Span]
) -> list[Span]:
    roles = ["system", *(turn["role"] for turn in chat.turns)]
    for number, before in enumerate(roles[:-1]):
        if roles[number + 1] != "assistant" or before not in ("system", "developer", "assistant"):
            continue
        shape = shape_of(chat)
        asked = shape._replace(turns=(TurnShape("user"), *shape.turns[number:]))
        place, lead = _lead(template, way, Chat(stand_in(shape).turns, chat.tools), number)
        if not lead.strip():
            continue
        usual = _lead(template, way, Chat(stand_in(asked).turns, chat.tools), 1)[1]
        extra = lead.removesuffix(usual)
        fits = place < len(spans) and text.startswith(extra, *spans[place][:2])
        if not (fits and lead.endswith(usual)):
            cause = f"turn {number + 1} follows no user's turn, and starts unlike other replies"
            raise RecordError(NO_SPANS.format(cause))
        spans[place] = spans[place]._replace(start=spans[place].start + len(extra))
    return spans


def _lead(template: Template, way: Way, chat: Chat, number: int) -> tuple[int, str]:
    """Which span starts with this turn of a stand-in, and its text before the turn's own."""
    rendered = template.render(chat)
    for place, span in enumerate(way(chat, rendered)):
        text = rendered.text[span.start : span.stop]
        first = next(markers_in(text), None)
        if first.turn == number if first else span.turn is chat.turns[number]:
            return place, text[: first.start] if first else text
    return 0, ""
