"""Finding the spans of a template's text that the assistant wrote.

There are three ways: the template's generation tags, its loop over the turns, and rendering ever
more of the turns. The first that is right for a chat's stand-in is used for the chat.
"""

import functools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise

from shardfmt.converters.tokens.chat.check import Fit, best_fit
from shardfmt.converters.tokens.chat.stand_in import TOOLS, Marker, StandIn
from shardfmt.converters.tokens.chat.template import Rendered, Span, Template
from shardfmt.converters.tokens.chat.turns import Chat, Turn, calls_of, is_reply
from shardfmt.errors import RecordError

Way = Callable[[Chat, Rendered], list[Span]]

NO_SPANS = (
    "has assistant turns that cannot be told from the rest of the template's text: {}. Put "
    "{{% generation %}} and {{% endgeneration %}} around them in a copy of the template, and pass "
    "it as --chat-template (chat_template=); or pass --train-on all (train_on=)."
)

_WORD_OR_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_ROUND: list[Turn] = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
_CALL = calls_of({"name": "find", "arguments": {}})[0] | {"id": "1"}
_TOOL_USE: list[Turn] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "R", "name": "find", "tool_call_id": "1"},
]


class SpanFinder:
    """The ways to find replies for one template, and what it has learnt about their ends."""

    def __init__(self, template: Template, specials: tuple[str, ...]) -> None:
        self._template = template
        self._specials = tuple(sorted(specials, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")
        self._trimming = functools.cache(self._learn_trimming)
        self.ends_last_reply = functools.cache(self._ends_last_reply)

    def way_for(self, fit: Fit) -> Way:
        """The first way whose spans hold the assistant's markers, and no others."""
        for way in (self._by_tags, self._by_loop, self._by_prefixes):
            with suppress(RecordError):
                spans = way(fit.chat, fit.rendered)
                wrong = [
                    span is not None
                    for marker, span in markers_by_span(fit, spans)
                    if (span is not None) != is_reply(fit.chat.turns[fit.stand_in.turn_of(marker)])
                ]
                # Tags may leave out some of the assistant's text on purpose.
                if spans and not (any(wrong) if way == self._by_tags else wrong):
                    return way
        cause = "it does not write them one by one, and later turns change the text of earlier ones"
        raise RecordError(NO_SPANS.format(cause))

    def ends_in_special(self, text: str, start: int, stop: int) -> bool:
        return text[max(start, stop - 200) : stop].rstrip().endswith(self._specials)

    def _ends_last_reply(self, way: Way | None) -> bool:
        """Whether anything is trained on after a chat's last words. None trains on all."""
        with suppress(RecordError):
            fit = self._example(_ROUND)
            text, markers = fit.rendered.text, list(fit.stand_in.markers_in(fit.rendered.text))
            spans = way(fit.chat, fit.rendered) if way else [Span(0, len(text), {})]
            if spans and markers:
                return bool(text[markers[-1].stop : spans[-1].stop].strip())
        return True

    def _by_tags(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return self._with_end_tokens(rendered.text, rendered.tagged)

    def _by_loop(self, chat: Chat, rendered: Rendered) -> list[Span]:
        spans = self._replies(self._turns_by_loop, chat, rendered)
        asides = [aside for aside in rendered.asides if not is_reply(aside.turn)]
        return list(self._without(asides, rendered.text, spans)) if asides else spans

    def _by_prefixes(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return self._replies(self._turns_by_prefixes, chat, rendered)

    def _turns_by_loop(self, chat: Chat, rendered: Rendered) -> list[Span]:
        return [span for span in rendered.turns if is_reply(span.turn)]

    def _turns_by_prefixes(self, chat: Chat, rendered: Rendered) -> list[Span]:
        def length(count: int) -> int:
            text = self._template.render(chat._replace(turns=chat.turns[:count])).text
            if not rendered.text.startswith(text):
                raise RecordError(NO_SPANS.format("later turns change the text of earlier ones"))
            return len(text)

        replies = ((n, turn) for n, turn in enumerate(chat.turns) if is_reply(turn))
        return [Span(length(n), length(n + 1), turn) for n, turn in replies]

    def _without(self, asides: list[Span], text: str, spans: list[Span]) -> Iterator[Span]:
        """The spans less the tools' results in them. The token that asks for a result stays."""
        for start, stop, turn in spans:
            for aside in asides:
                if start <= aside.start < stop:
                    if start < aside.start:
                        token = self._special.match(text, aside.start)
                        yield Span(start, token.end() if token else aside.start, turn)
                    start = aside.stop
            if start < stop:
                yield Span(start, stop, turn)

    def _replies(self, whole_turns: Way, chat: Chat, rendered: Rendered) -> list[Span]:
        """The assistant's turns without their headers, and up to their end tokens."""
        (headers, trailers), text = self._trimming(whole_turns), rendered.text
        spans = []
        for start, stop, turn in whole_turns(chat, rendered):
            start += max([_shared(header, text, start, stop) for header in headers])
            for trailer in trailers:
                if text.endswith(trailer, start, stop):
                    stop -= len(trailer)
                    break
            spans.append(Span(start, stop, turn))
        return self._with_end_tokens(text, spans)

    def _example(self, turns: list[Turn], has_tools: bool = False) -> Fit:
        return best_fit(self._template, StandIn(Chat(turns, TOOLS if has_tools else None)))

    def _learn_trimming(self, whole_turns: Way) -> tuple[list[str], list[str]]:
        """What the template writes before a reply, and after its end token (the longest first)."""
        fit = self._example(_ROUND * 2)
        text, turns = fit.rendered.text, whole_turns(fit.chat, fit.rendered)
        replies = [marker for marker in fit.stand_in.markers_in(text) if marker.number % 2]
        if len(turns) != 2:
            raise RecordError("The turns were not found.")
        headers = [self._header(whole_turns, self._example(_ROUND))]
        if len(replies) != 2:  # It writes a reply's text only beside some other key.
            return headers, [""]
        lead = text[turns[0].start : replies[0].start]
        if lead.strip() and not lead[: _shared(headers[0], lead, 0, len(lead))].strip():
            headers.append(lead)  # It has a header, but no generation prompt to match.
        with suppress(RecordError):  # Some close a tool's result only as the next turn starts.
            after_tool = self._example([_ROUND[0], *_TOOL_USE, _ROUND[1]], has_tools=True)
            headers.append(self._header(whole_turns, after_tool))
        endings = (text[reply.stop : turn.stop] for reply, turn in zip(replies, turns, strict=True))
        trailers = sorted({"", *map(self._trailer, endings)}, key=len, reverse=True)
        return list(set(headers)), trailers

    def _header(self, whole_turns: Way, fit: Fit) -> str:
        """The part of the generation prompt that lies in the last turn, which is a reply."""
        start = max((span.start for span in whole_turns(fit.chat, fit.rendered)), default=0)
        asked = fit.chat._replace(turns=fit.chat.turns[:-1])
        prompt = self._template.render(asked, prompt=True).text
        return prompt[start:] if start and prompt.startswith(fit.rendered.text[:start]) else ""

    def _trailer(self, ending: str) -> str:
        """What follows the end token in the text after a reply."""
        eos = self._template.variables.get("eos_token")
        for token in self._special.finditer(ending):
            if token[0] == eos or ending[token.end() : token.end() + 1].isspace():
                return ending[token.end() :]
        return ending[len(ending.rstrip()) :] if ending.strip() else ""

    def _with_end_tokens(self, text: str, spans: list[Span]) -> list[Span]:
        """Some templates write one outside the tags, or at the start of the next turn."""
        longer = []
        for span, after in pairwise([*spans, Span(len(text), len(text), {})]):
            found = None
            if not self.ends_in_special(text, span.start, span.stop):
                rest = text[span.stop : span.stop + 8]
                start = span.stop + len(rest) - len(rest.lstrip())
                found = self._special.match(text, start, after.start)
            longer.append(span._replace(stop=found.end()) if found else span)
        return longer


def markers_by_span(fit: Fit, spans: list[Span]) -> Iterator[tuple[Marker, int | None]]:
    """Each marker in a stand-in's text, with the number of the span that holds it."""
    starts = [span.start for span in spans]
    for marker in fit.stand_in.markers_in(fit.rendered.text):
        number = bisect_right(starts, marker.start) - 1
        yield marker, number if number >= 0 and marker.stop <= spans[number].stop else None


def _shared(header: str, text: str, start: int, stop: int) -> int:
    """How much of `header` the text has at `start`, in whole words and tags."""
    if text.startswith(header, start, stop):
        return len(header)
    pieces = _WORD_OR_TAG.finditer(header)
    return next(p.start() for p in pieces if not text.startswith(p[0], start + p.start(), stop))
