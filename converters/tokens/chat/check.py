"""The one check: does the text that a template writes hold all that the record says?

It has two halves. `best_fit` renders the chat's stand-in in one form after another, until the
template loses and garbles nothing, or as little as it can. `missing_from` then looks for each
passage in the real chat's text, since a template may also treat some values specially.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.chat.forms import Form, all_forms, plainest_form
from shardfmt.converters.tokens.chat.parts import has_parts, images_in, is_image, media_in
from shardfmt.converters.tokens.chat.stand_in import Passage, StandIn
from shardfmt.converters.tokens.chat.template import Rendered, Template
from shardfmt.converters.tokens.chat.turns import Chat, function_of, parsed
from shardfmt.errors import RecordError

_ADVICE = (
    "Look with `shardfmt cat --decode`. To keep it, pass another --chat-template "
    "(chat_template=). chatml keeps most things."
)
LEFT_OUT = {
    "text": Finding("with a turn's text that the chat template leaves out or changes", _ADVICE),
    "reasoning": Finding(
        "with reasoning that the chat template leaves out",
        "Many templates keep it only after the last question. To train on all of it, split such "
        "chats after each reply, or pass another --chat-template (chat_template=).",
    ),
    "call": Finding("with a tool call that the chat template leaves out or changes", _ADVICE),
    "tool": Finding("with tools that the chat template leaves out, whole or in part", _ADVICE),
    "document": Finding(
        "with documents that the chat template leaves out",
        "Pass a --chat-template (chat_template=) that writes them, or put them in a turn with "
        "--map (map=).",
    ),
}
"""By the kind of passage."""
GARBLED = Finding(
    "with content or a call's arguments that the chat template writes as Python or quoted JSON",
    "Look with `shardfmt cat --decode`, and consider another --chat-template (chat_template=).",
)

_TEXT_PART = {"type": "text", "text": "5027391864"}
_MOST_PLACEHOLDER_WORDS = 4  # Qwen can write "Picture 1: " before its own.
_HEAD = 48  # Searching for a text's start, and comparing the rest, is far faster for long texts.


class Fit(NamedTuple):
    """What a template makes of a stand-in in one form."""

    stand_in: StandIn
    form: Form
    chat: Chat
    """The stand-in's chat in that form."""
    rendered: Rendered
    lost: frozenset[int]
    """The numbers of the passages that are not in the text."""
    garbled: int
    """Counts the lists and objects that are written in a way that no model should learn.

    Their passages count too, so that a form which garbles them is worse than one that loses them.
    """
    lost_images: int
    """Counts the images that have no placeholder in the text."""

    @property
    def faults(self) -> int:
        return len(self.lost) + self.garbled + self.lost_images


def best_fit(template: Template, stand_in: StandIn) -> Fit:
    """Find the form of a chat that the template loses least of.

    Raises the template's `RecordError` if it takes the chat in no form.
    """
    fits, tried = [], []
    for form in all_forms(has_images=bool(images_in(stand_in.chat.turns))):
        if (chat := form.of(stand_in.chat)) in tried:
            continue
        tried.append(chat)
        with suppress(RecordError):
            fits.append(_fit(template, stand_in, form))
            if _cannot_be_bettered(fits[-1]):
                break
    if not fits:
        _refuse_media(stand_in.chat)
        return _fit(template, stand_in, plainest_form())
    return _least_changed(template, min(fits, key=lambda fit: fit.faults))


def missing_from(text: str, passages: Iterable[Passage]) -> set[Finding]:
    """What to report of the passages that a chat's text lacks."""
    search = _Search(text)
    return {LEFT_OUT[each.kind] for each in passages if not search.has(each.kind, each.value)}


def _fit(template: Template, stand_in: StandIn, form: Form) -> Fit:
    chat = form.of(stand_in.chat)
    rendered = template.render(chat)
    shown = {marker.number for marker in stand_in.markers_in(rendered.text)}
    lost = frozenset(range(len(stand_in.passages))) - shown
    text = _squeezed(rendered.text)
    found = [each for each in _garblings(chat) if each in text]
    garbled = len(found) + len(list(stand_in.markers_in(" ".join(found))))
    return Fit(
        stand_in, form, chat, rendered, lost, garbled, _lost_images(template, chat, rendered)
    )


def _lost_images(template: Template, chat: Chat, rendered: Rendered) -> int:
    """Counts the images that get no placeholder.

    An image has one if the chat's text changes when an empty text part takes the image's place.
    """
    lost, text = 0, rendered.text
    for number, turn in enumerate(chat.turns):
        parts = turn["content"] if has_parts(turn) else []
        for place in (place for place, part in enumerate(parts) if is_image(part)):
            turns = list(chat.turns)
            turns[number] = turn | {"content": [*parts[:place], _TEXT_PART, *parts[place + 1 :]]}
            with suppress(RecordError):
                other = template.render(chat._replace(turns=turns)).text
                other = other.replace(_TEXT_PART["text"], "")
                # GLM's text models are given a sentence to say that they cannot see.
                is_sentence = len(text.split()) - len(other.split()) > _MOST_PLACEHOLDER_WORDS
                lost += is_sentence or _squeezed(other) == _squeezed(text)
    return lost


def _least_changed(template: Template, fit: Fit) -> Fit:
    """The same fit, without the changes that the template does not need."""
    given = fit.stand_in.chat
    if [turn["role"] for turn in fit.chat.turns] == [turn["role"] for turn in given.turns]:
        fit = fit._replace(form=fit.form._replace(roles=None))
    as_given = fit.form._replace(arguments=None)
    if as_given.of(given) == fit.chat:
        return fit._replace(form=as_given)
    # A template that copies JSON text into place gets the record's own, with its own spacing.
    with suppress(RecordError):
        other = _fit(template, fit.stand_in, as_given)
        if _squeezed(other.rendered.text) == _squeezed(fit.rendered.text):
            return other
    return fit


def _refuse_media(chat: Chat) -> None:
    for number, turn in enumerate(chat.turns, 1):
        for part in media_in(turn):
            kind = part.get("type") if type(part) is dict else type(part).__name__
            raise RecordError(
                f"is refused by the chat template, and in turn {number} a part is of type "
                f"{kind!r:.60}, which is not text. Remove the part, or pass another "
                "--chat-template (chat_template=)."
            )


def _garblings(chat: Chat) -> Iterator[str]:
    """How the chat's lists and objects would look if a template mistook their type."""
    for turn in chat.turns:
        content = turn.get("content")
        if content and isinstance(content, list | dict):
            yield _squeezed(repr(content))
            if has_parts(turn):
                yield _squeezed(json.dumps(content, ensure_ascii=False, default=str))
        for call in turn.get("tool_calls", ()):
            arguments = function_of(call).get("arguments")
            if isinstance(value := parsed(arguments), list | dict) and value:
                yield _squeezed(repr(arguments))
                if isinstance(arguments, str):
                    yield _squeezed(json.dumps(arguments, ensure_ascii=False))


def _cannot_be_bettered(fit: Fit) -> bool:
    """Templates leave reasoning out on purpose. Only that in a part may need another form."""
    lost = (fit.stand_in.passages[number] for number in fit.lost)
    return not (fit.garbled or fit.lost_images) and all(
        each.kind == "reasoning" and not has_parts(fit.chat.turns[each.turn]) for each in lost
    )


class _Search:
    """Finds values in a text, however a template has spaced or escaped them."""

    def __init__(self, text: str) -> None:
        self._text, self._place = text, 0

    def has(self, kind: str, value: Any) -> bool:
        if type(value) is str and self._has_text(value):
            return True
        value = parsed(value)
        if not isinstance(value, list | dict):
            return value is None or type(value) is bool or self._has_text(str(value))
        return all(self.has(kind, each) for each in _to_be_seen(kind, value))

    def _has_text(self, value: str) -> bool:
        value = value.strip()
        # Passages mostly come in order, so the search starts where the last one ended.
        start = self._text.find(value[:_HEAD], self._place)
        if start >= 0 and self._text.startswith(value, start):
            self._place = start + len(value)
            return True
        if value in self._text:
            return True
        if (escaped := json.dumps(value, ensure_ascii=False)[1:-1]) in self._text:
            return True
        spellings = value, escaped, json.dumps(value)[1:-1], repr(value)[1:-1]
        return any(_squeezed(each) in self._squeezed for each in spellings)

    @functools.cached_property
    def _squeezed(self) -> str:
        return _squeezed(self._text)


def _to_be_seen(kind: str, value: list[Any] | dict[str, Any]) -> Iterable[Any]:
    """The items of a list or object that say something, as opposed to giving it structure."""
    if isinstance(value, list):
        return value
    if kind == "call":
        return [*value, *value.values()]
    if kind == "tool":
        named = [value[key] for key in ("name", "description") if type(value.get(key)) is str]
        return named + [each for each in value.values() if type(each) is dict]
    if kind == "document":
        return sorted((each for each in value.values() if type(each) is str), key=len)[-1:]
    return [each for key, each in value.items() if key not in ("type", "id", "signature")]


def _squeezed(text: str) -> str:
    return "".join(text.split())
