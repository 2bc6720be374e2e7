"""Replies that answer no question: one that opens a chat, or follows another.

A template may write a preamble in such a turn, such as a default system prompt. That shows when the
stand-in is compared with one in which a user speaks just before the reply.
"""

from contextlib import suppress

from shardfmt.converters.tokens.chat.check import Fit
from shardfmt.converters.tokens.chat.spans import NO_SPANS, Way, markers_by_span
from shardfmt.converters.tokens.chat.template import Span, Template
from shardfmt.converters.tokens.chat.turns import Turn, role_of
from shardfmt.errors import RecordError


def preambles_of(template: Template, way: Way, fit: Fit, spans: list[Span]) -> dict[int, str]:
    """The text that spans start with though the assistant does not write it, by their numbers."""
    turns, found = fit.chat.turns, {}
    roles = ["system", *map(role_of, turns)]
    for number, before in enumerate(roles[:-1]):
        if roles[number + 1] != "assistant" or before not in ("system", "assistant"):
            continue
        place, lead = _lead(fit, spans, number, turns[number])
        if not lead.strip():
            continue
        usual = None
        with suppress(RecordError):
            usual = _usual_lead(template, way, fit, number)
        if usual is not None and lead.endswith(usual):
            found[place] = lead.removesuffix(usual)
        elif place == 0 and not (usual or "").endswith(lead):
            raise unlike_other_replies(number)
    return found


def unlike_other_replies(number: int) -> RecordError:
    cause = f"turn {number + 1} follows no user's turn, and starts unlike other replies"
    return RecordError(NO_SPANS.format(cause))


def _usual_lead(template: Template, way: Way, fit: Fit, number: int) -> str:
    question = fit.form.of(fit.chat._replace(turns=[{"role": "user", "content": "Q"}]))
    chat = question._replace(turns=question.turns + fit.chat.turns[number:])
    asked = fit._replace(chat=chat, rendered=template.render(chat))
    return _lead(asked, way(chat, asked.rendered), number, chat.turns[1])[1]


def _lead(fit: Fit, spans: list[Span], number: int, turn: Turn) -> tuple[int, str]:
    """Which span starts with this turn of the stand-in, and its text before the turn's own."""
    firsts = {place: marker for marker, place in reversed(list(markers_by_span(fit, spans)))}
    for place, span in enumerate(spans):
        first = firsts.get(place)
        if fit.stand_in.turn_of(first) == number if first else span.turn is turn:
            return place, fit.rendered.text[span.start : first.start if first else span.stop]
    return 0, ""
