"""A chat's text, and the spans of it that the assistant wrote.

There are three ways to find them: the template's generation tags, its loop over the turns, and
rendering ever more of the turns. The first that is right for a stand-in of the chat is used.
"""

import functools
import re
from bisect import bisect_right
from contextlib import suppress

from shardfmt import options
from shardfmt.converters.tokens.chat.losses import fitted, loss_in
from shardfmt.converters.tokens.chat.openings import NO_SPANS, Way, without_preambles
from shardfmt.converters.tokens.chat.probe import Shape, TurnShape, markers_in, shape_of, stand_in
from shardfmt.converters.tokens.chat.template import Rendered, Span, Template
from shardfmt.converters.tokens.chat.turns import Chat, forms_of
from shardfmt.errors import RecordError

_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_TWO_ROUNDS = Shape((TurnShape("user"), TurnShape("assistant")) * 2)
_AFTER_TOOL = [
    Shape((TurnShape("user"), call, TurnShape("tool"), TurnShape("assistant")), True)
    for call in (TurnShape("assistant", "empty", (is_text,)) for is_text in (False, True))
]


class Renderer:
    def __init__(self, template: Template, specials: tuple[str, ...], with_spans: bool) -> None:
        self._template, self._with_spans = fitted(template), with_spans
        self._specials = tuple(sorted(specials, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")
        self._way_for = functools.lru_cache(256)(self._choose_way)
        self._trimming = functools.cache(self._learn_trimming)

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Raises `RecordError`, with a message that follows the chat field's name."""
        if self._with_spans:
            _check_replies(chat)
        for form in forms_of(chat):
            try:
                rendered = self._template.render(form)
                way = self._way_for(shape_of(form))
                if isinstance(way, str):
                    raise RecordError(way)
            except RecordError as error:
                fault = error
            else:
                spans = way(form, rendered)
                if way in (self._by_loop, self._by_prefixes):
                    spans = without_preambles(self._template, way, form, rendered.text, spans)
                return rendered.text, self._trained(form, spans)
        raise fault

    def _trained(self, chat: Chat, spans: list[Span]) -> list[Span]:
        """OpenAI's `"weight": 0` keeps a turn out of the loss."""
        if not self._with_spans:
            return []
        if not spans:
            raise RecordError(NO_SPANS.format("it writes nothing for them"))
        if all(turn.get("weight") != 0 for turn in chat.turns):
            return spans
        if not {id(span.turn) for span in spans} <= set(map(id, chat.turns)):
            raise RecordError(
                "has a turn of weight 0, but the chat template rebuilds its turns, so that it "
                "cannot be found. Remove the weights, or pass another --chat-template."
            )
        return [span for span in spans if span.turn.get("weight") != 0]

    def _choose_way(self, shape: Shape) -> Way | str:
        """A way that is right for chats of this shape, or else the fault."""
        chat = stand_in(shape)
        rendered = self._template.render(chat)
        if loss := loss_in(shape, rendered.text):
            return f"{loss}. Pass another --chat-template (chat_template=), such as chatml."
        if not self._with_spans:
            return lambda chat, rendered: []
        for way in (self._by_tags, self._by_loop, self._by_prefixes):
            with suppress(RecordError):
                # Tags may leave out some of the assistant's text on purpose.
                if _is_right(shape, rendered.text, way(chat, rendered), way != self._by_tags):
                    return way
        return NO_SPANS.format(
            "it does not write them one by one, and later turns change the text of earlier ones"
        )

    def _by_tags(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return [self._with_end_token(rendered.text, span) for span in rendered.tagged]

    def _by_loop(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return self._replies(self._turns_by_loop, chat, rendered)

    def _by_prefixes(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return self._replies(self._turns_by_prefixes, chat, rendered)

    def _turns_by_loop(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return [span for span in rendered.turns if span.turn["role"] == "assistant"]

    def _turns_by_prefixes(self, chat: Chat, rendered: Rendered) -> list[Span]:
        def length(count: int) -> int:
            text = self._template.render(Chat(chat.turns[:count], chat.tools)).text
            if not rendered.text.startswith(text):
                raise RecordError(NO_SPANS.format("later turns change the text of earlier ones"))
            return len(text)

        replies = ((n, turn) for n, turn in enumerate(chat.turns) if turn["role"] == "assistant")
        return [Span(length(n), length(n + 1), turn) for n, turn in replies]

    def _replies(self, whole_turns: Way, chat: Chat, rendered: Rendered) -> list[Span]:
        """The assistant's turns without their headers, and up to their end tokens."""
        (headers, trailers), text = self._trimming(whole_turns), rendered.text
        spans = []
        for start, stop, turn in whole_turns(chat, rendered):
            start += max(_shared(header, text, start, stop) for header in headers)
            stop -= max(len(each) for each in trailers if text.endswith(each, start, stop))
            spans.append(self._with_end_token(text, Span(start, stop, turn)))
        return spans

    def _learn_trimming(self, whole_turns: Way) -> tuple[list[str], list[str]]:
        """What the template writes before a reply, and after its end token."""
        chat = stand_in(_TWO_ROUNDS)
        rendered = self._template.render(chat)
        text, turns = rendered.text, whole_turns(chat, rendered)
        replies = [marker for marker in markers_in(text) if marker.turn % 2]
        if len(turns) != 2 or len(replies) != 2:
            raise RecordError("The turns were not found.")
        headers = [self._header(whole_turns, Shape(_TWO_ROUNDS.turns[:2]))]
        lead = text[turns[0].start : replies[0].start]
        if lead.strip() and not lead[: _shared(headers[0], lead, 0, len(lead))].strip():
            headers.append(lead)  # It has a header, but no generation prompt to match.
        for shape in _AFTER_TOOL:  # Some close a tool's answer only as the next turn starts.
            with suppress(RecordError):
                headers.append(self._header(whole_turns, shape))
        endings = (text[reply.stop : turn.stop] for reply, turn in zip(replies, turns, strict=True))
        return headers, ["", *map(self._trailer, endings)]

    def _header(self, whole_turns: Way, shape: Shape) -> str:
        """The part of the generation prompt that lies in the last turn, which is a reply."""
        chat = stand_in(shape)
        rendered = self._template.render(chat)
        start = max((span.start for span in whole_turns(chat, rendered)), default=0)
        prompt = self._template.render(Chat(chat.turns[:-1], chat.tools), prompt=True).text
        return prompt[start:] if start and prompt.startswith(rendered.text[:start]) else ""

    def _trailer(self, ending: str) -> str:
        """What follows the end token in the text after a reply."""
        eos = dict(self._template.tokens).get("eos_token")
        for token in self._special.finditer(ending):
            if token[0] == eos or ending[token.end() : token.end() + 1].isspace():
                return ending[token.end() :]
        return ending[len(ending.rstrip()) :] if ending.strip() else ""

    def _with_end_token(self, text: str, span: Span) -> Span:
        """Some templates write it outside the tags, or at the start of the next turn."""
        if text[max(span.start, span.stop - 200) : span.stop].rstrip().endswith(self._specials):
            return span
        rest = text[span.stop : span.stop + 8]
        found = self._special.match(text, span.stop + len(rest) - len(rest.lstrip()))
        return span._replace(stop=found.end()) if found else span


def _check_replies(chat: Chat) -> None:
    replies = [turn for turn in chat.turns if turn["role"] == "assistant"]
    if all(turn.get("weight") == 0 for turn in replies):
        roles = dict.fromkeys(turn["role"] for turn in chat.turns)
        found = "ones of weight 0" if replies else options.quoted(roles)
        raise RecordError(
            f"has no assistant turn to train on, only {found}. "
            "Fix the record, or pass --train-on all (train_on=)."
        )


def _shared(header: str, text: str, start: int, stop: int) -> int:
    """How much of `header` the text has at `start`, in whole words and tags."""
    if text.startswith(header, start, stop):
        return len(header)
    pieces = _PIECE.finditer(header)
    return next(p.start() for p in pieces if not text.startswith(p[0], start + p.start(), stop))


def _is_right(shape: Shape, text: str, spans: list[Span], whole: bool) -> bool:
    """Whether the spans hold no other role's text and, if `whole`, all of the assistant's."""
    starts = [span.start for span in spans]
    for marker in markers_in(text):
        before = bisect_right(starts, marker.start)
        is_inside = bool(before) and marker.stop <= spans[before - 1].stop
        is_reply = shape.turns[marker.turn].role == "assistant"
        if is_inside != is_reply and (is_inside or whole):
            return False
    return bool(spans)
