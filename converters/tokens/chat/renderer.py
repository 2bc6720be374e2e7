"""A chat as a template's text, with the spans to train on and all that was found amiss.

All that is costly is decided once for each shape of chat, on its stand-in, and kept as a plan: the
form to give the template, what it leaves out, and the way to find the replies. Each chat is then
rendered once, and its text checked.
"""

import functools
import re
from contextlib import suppress
from typing import NamedTuple

from shardfmt import options
from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.chat.check import GARBLED, LEFT_OUT, Fit, best_fit, missing_from
from shardfmt.converters.tokens.chat.flags import switched_off
from shardfmt.converters.tokens.chat.forms import Form
from shardfmt.converters.tokens.chat.openings import preambles_of, unlike_other_replies
from shardfmt.converters.tokens.chat.parts import is_image, media_in
from shardfmt.converters.tokens.chat.spans import NO_SPANS, SpanFinder, Way, markers_by_span
from shardfmt.converters.tokens.chat.stand_in import MIRRORED_KEYS, StandIn
from shardfmt.converters.tokens.chat.template import Rendered, Span, Template
from shardfmt.converters.tokens.chat.turns import Chat, Turn, is_reply, role_of
from shardfmt.converters.tokens.images import NOT_KEPT
from shardfmt.errors import RecordError
from shardfmt.format.checksums import digest

_MOST_PLANS = 1024

_NO_PLACEHOLDER = Finding(
    "with an image for which the chat template writes no placeholder",
    "The model would not see it. Pass the --chat-template (chat_template=) of a vision model.",
)
_OBJECT_AS_JSON = Finding(
    "with an object as a turn's content, which was written as JSON",
    "The template cannot write it. If you meant a text in it, take that out with --map (map=).",
)
_UNKNOWN_ROLE = Finding(
    "with a turn of an unknown role, which is not trained on",
    "If it is the model's, rename the role to 'assistant' with --map (map=).",
)
_OUTSIDE_TAGS = Finding(
    "with some of a reply outside the chat template's generation tags",
    "That text is not trained on. To change that, move the tags in a copy of the template.",
)
_MERGED = Finding(
    "with a reply that the chat template joins to one that is switched off",
    "Neither is trained on. Give replies that follow each other the same weight.",
)
_ALL_TRAINED = Finding(
    "with a reply that is switched off, but trained on like all other text",
    "Leave out --train-on all (train_on=) to obey weights and loss flags.",
)
_NO_EARLIER_STOP = Finding(
    "with an earlier reply that no stop token ends",
    "The template writes none, and the next turn starts with no special token. Pass another "
    "--chat-template (chat_template=).",
)


class RenderedChat(NamedTuple):
    """A chat as the model will see it."""

    text: str
    spans: list[Span]
    """Those to train on; none if all is trained on."""
    findings: set[Finding]
    lacks_stop: bool
    """Whether it ends with a trained reply that no stop token follows."""


class _RenderPlan(NamedTuple):
    """How to write the chats that share a stand-in."""

    form: Form
    lost: frozenset[int]
    """The numbers of the passages that the template leaves out."""
    findings: set[Finding]
    way: Way | None
    """None if all is trained on."""
    speakers: list[set[int]]
    """For each span, the numbers of the turns that it holds."""
    preambles: dict[int, str]
    """The text that some spans start with though it is not the assistant's."""


class Renderer:
    """Writes chats with one template and one set of variables."""

    def __init__(self, template: Template, specials: tuple[str, ...], trains_on_all: bool) -> None:
        self._template, self._trains_on_all = template, trains_on_all
        self._finder = SpanFinder(template, specials)
        self._plans: dict[str, _RenderPlan] = {}
        self._mentions = functools.lru_cache(256)(self._source_mentions)

    def render(self, chat: Chat, completion: int | None = None) -> RenderedChat:
        """Write a chat as text, and find the spans to train on.

        With `completion`, only the replies among that many last turns are trained on. Raises
        `RecordError`, with a message that follows the chat field's name.
        """
        findings: set[Finding] = set()
        off = switched_off(chat.turns, findings)
        if self._trains_on_all:  # No flag has any effect then, which is worth one finding.
            findings = {_ALL_TRAINED} if off else set()
            off = set()
        else:
            prompt = chat.turns[:-completion] if completion else []
            off.update(number for number, turn in enumerate(prompt) if is_reply(turn))
            _check_replies(chat, off)
        if not self._looks_at_values(chat):
            # A template may refuse a plain stand-in, or treat it unlike the chat.
            with suppress(RecordError):
                return self._write(chat, StandIn(chat), off, findings)
        return self._write(chat, StandIn(chat, keeps_values=True), off, findings)

    def _looks_at_values(self, chat: Chat) -> bool:
        """Whether the template may read something of the chat that a plain stand-in lacks."""
        for turn in chat.turns:
            if _says_object(turn):
                return True
            if len(turn) > 2 and any(map(self._mentions, turn.keys() - MIRRORED_KEYS)):
                return True
        return False

    def _source_mentions(self, key: str) -> bool:
        return bool(re.search(rf"""[.'"]{re.escape(str(key))}\b""", self._template.source))

    def _write(
        self, chat: Chat, stand_in: StandIn, off: set[int], findings: set[Finding]
    ) -> RenderedChat:
        plan = self._plan_for(stand_in)
        chat = plan.form.of(chat)
        rendered = self._template.render(chat)
        passages = stand_in.passages
        if plan.lost:
            passages = [each for number, each in enumerate(passages) if number not in plan.lost]
        text = rendered.text
        findings = findings | plan.findings | missing_from(text, passages + stand_in.unmarked)
        spans = self._trained(plan, chat, rendered, off, findings)
        lacks_stop = False
        if not self._finder.ends_last_reply(plan.way):
            trained = spans if plan.way else [Span(0, len(text), {})]
            unended = [not self._finder.ends_in_special(text, *span[:2]) for span in trained]
            if unended and is_reply(chat.turns[-1]) and len(chat.turns) - 1 not in off:
                lacks_stop = unended.pop()
            if plan.way and any(unended):
                findings.add(_NO_EARLIER_STOP)
        return RenderedChat(text, spans, findings, lacks_stop)

    def _trained(
        self,
        plan: _RenderPlan,
        chat: Chat,
        rendered: Rendered,
        off: set[int],
        findings: set[Finding],
    ) -> list[Span]:
        if plan.way is None:
            return []
        spans = plan.way(chat, rendered)
        if not spans:
            raise RecordError(NO_SPANS.format("it writes nothing for them"))
        if (off or plan.preambles) and len(spans) != len(plan.speakers):
            raise RecordError(NO_SPANS.format("how many it writes depends on their texts"))
        for place, preamble in plan.preambles.items():
            if not rendered.text.startswith(preamble, *spans[place][:2]):
                raise unlike_other_replies(min(plan.speakers[place], default=0))
            spans[place] = spans[place]._replace(start=spans[place].start + len(preamble))
        if not off:
            return spans
        if any(turns & off and turns - off for turns in plan.speakers):
            findings.add(_MERGED)
        held = zip(spans, plan.speakers, strict=True)
        return [span for span, turns in held if turns and not turns & off]

    def _plan_for(self, stand_in: StandIn) -> _RenderPlan:
        key = digest(repr(stand_in.chat).encode())
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            self._plans[key] = self._plan(best_fit(self._template, stand_in))
        return self._plans[key]

    def _plan(self, fit: Fit) -> _RenderPlan:
        turns, stand_in = fit.chat.turns, fit.stand_in
        findings = {LEFT_OUT[stand_in.passages[number].kind] for number in fit.lost}
        if fit.garbled:
            findings.add(GARBLED)
        if not all(is_image(part) for turn in turns for part in media_in(turn)):
            findings.add(NOT_KEPT)
        if fit.lost_images:
            findings.add(_NO_PLACEHOLDER)
        if fit.form.content and any(map(_says_object, stand_in.chat.turns)):
            findings.add(_OBJECT_AS_JSON)
        if self._trains_on_all:
            return _RenderPlan(fit.form, fit.lost, findings, None, [], {})
        if not all(role_of(turn) or self._mentions(turn["role"]) for turn in turns):
            findings.add(_UNKNOWN_ROLE)
        way = self._finder.way_for(fit)
        spans = way(fit.chat, fit.rendered)
        speakers: list[set[int]] = [set() for _ in spans]
        for marker, place in markers_by_span(fit, spans):
            if place is not None:
                speakers[place].add(stand_in.turn_of(marker))
            elif is_reply(turns[stand_in.turn_of(marker)]):
                findings.add(_OUTSIDE_TAGS)
        numbers = {id(turn): number for number, turn in enumerate(turns)}
        for span, its_turns in zip(spans, speakers, strict=True):
            if not its_turns and id(span.turn) in numbers:  # An empty reply has no marker.
                its_turns.add(numbers[id(span.turn)])
        preambles = {} if fit.rendered.tagged else preambles_of(self._template, way, fit, spans)
        return _RenderPlan(fit.form, fit.lost, findings, way, speakers, preambles)


def _says_object(turn: Turn) -> bool:
    """Whether the content is an object, which is usual only for a tool's result."""
    return type(turn.get("content")) is dict and role_of(turn) != "tool"


def _check_replies(chat: Chat, off: set[int]) -> None:
    if sum(map(is_reply, chat.turns)) == len(off):
        roles = options.quoted(dict.fromkeys(turn["role"] for turn in chat.turns))
        found = "ones that are switched off, as by weight 0" if off else roles
        raise RecordError(
            f"has no assistant turn to train on, only {found}. "
            "Fix the record, or pass --train-on all (train_on=)."
        )
