"""A sample's values as the few things that a page can show: texts, media, chats and groups."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from shardfmt.media_types import media_type
from shardfmt.wording import counted, size

_PLAYERS = {
    "img": "apng avif bmp gif ico jpg png webp",
    "audio": "aac flac m4a mp3 ogg wav",
    "video": "m4v mp4 webm",
}
"""The file types that browsers show or play, by the element that does it."""
_ELEMENTS = {ending: name for name, endings in _PLAYERS.items() for ending in endings.split()}

_LONGEST_TEXT, _LONGEST_NAME = 2000, 100
_MOST_ITEMS, _MOST_NUMBERS, _MOST_PARTS, _DEEPEST = 50, 16, 200, 5
_LARGEST_VALUE, _BYTES_IN_ALL = 2**23, 3 * 2**23


@dataclass(frozen=True)
class Text:
    kind = "text"
    text: str
    note: str = ""
    """What is left out of it, or what it is."""


@dataclass(frozen=True)
class Media:
    kind = "media"
    element: str
    url: str
    note: str


@dataclass(frozen=True)
class Group:
    """The fields of a record, the items of a list, or the turns of a chat under their roles."""

    kind = "group"
    parts: list[tuple[str, "Shown"]]
    left_out: int = 0
    is_chat: bool = False


@dataclass(frozen=True)
class Tokens:
    kind = "tokens"
    stretches: list[tuple[str, str]]
    """Each text with its role: "trained", "plain", or "gap" where the middle is left out."""
    note: str


Shown = Text | Media | Group | Tokens


class Allowance:
    """The bytes that may still be read, or put into the page. It keeps both quick."""

    def __init__(self) -> None:
        self._left = _BYTES_IN_ALL

    def spend(self, amount: int) -> bool:
        if amount > min(_LARGEST_VALUE, self._left):
            return False
        self._left -= amount
        return True


class Presenter:
    """Turns the values of one sample into what is shown, until it has made enough parts."""

    def __init__(self, embedded: Allowance) -> None:
        self._embedded, self._parts_left = embedded, _MOST_PARTS

    def shown(self, value: Any, depth: int = 0) -> Shown:
        self._parts_left -= 1
        if isinstance(value, bytes):
            return self._of_bytes(value)
        if isinstance(value, np.ndarray):
            return _of_numbers(value.flat, f"{value.dtype}, shape {list(value.shape)}")
        if not isinstance(value, dict | list | tuple):
            return Text("", "null") if value is None else _of_text(str(value))
        if not value:
            return Text("", "empty")
        if isinstance(value, dict):
            if value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):
                file = self._of_bytes(value["bytes"])
                path = str(value["path"] or "")[-_LONGEST_NAME:]
                return replace(file, note=f"{path} ({file.note})") if path else file
            return self._group(value.items(), len(value), depth)
        if all(isinstance(item, int | float | None) for item in value):
            return _of_numbers(value, counted(len(value), "item"))
        if all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in value):
            return self._group(map(_role_and_content, value), len(value), depth, is_chat=True)
        return self._group(enumerate(value), len(value), depth)

    def _group(
        self, items: Iterable[tuple[Any, Any]], count: int, depth: int, is_chat: bool = False
    ) -> Group:
        parts = []
        for name, value in islice(items, _MOST_ITEMS if depth < _DEEPEST else 0):
            if self._parts_left <= 0:
                break
            parts.append((str(name)[:_LONGEST_NAME], self.shown(value, depth + 1)))
        return Group(parts, count - len(parts), is_chat)

    def _of_bytes(self, data: bytes) -> Text | Media:
        kind = media_type(data)
        if kind is None:
            return Text(
                repr(data[:48])[2:-1] + "…" * (len(data) > 48), f"binary, {size(len(data))}"
            )
        note = f"{kind.ending}, {size(len(data))}"
        if kind.ending not in _ELEMENTS:
            return Text("", f"{note}, which browsers cannot show")
        if not self._embedded.spend(len(data)):
            return Text("", f"{note}, left out to keep the page small")
        url = f"data:{kind.mime};base64,{base64.b64encode(data).decode()}"
        return Media(_ELEMENTS[kind.ending], url, note)


def _of_text(text: str) -> Text:
    if len(text) <= _LONGEST_TEXT:
        return Text(text, "" if text else "empty")
    return Text(f"{text[:_LONGEST_TEXT]}…", f"{counted(len(text), 'character')} in all")


def _of_numbers(values: Iterable[Any], note: str) -> Text:
    first = list(islice(values, _MOST_NUMBERS + 1))
    texts = [
        f"{each:.4g}" if isinstance(each, float | np.floating) else str(each) for each in first
    ]
    if len(texts) > _MOST_NUMBERS:
        texts[-1] = "…"
    return Text(", ".join(texts), note)


def _role_and_content(turn: dict[str, Any]) -> tuple[str, Any]:
    """A turn with more than its content, such as tool calls, is shown with all its fields."""
    rest = {name: value for name, value in turn.items() if name != "role" and value is not None}
    return turn["role"], rest["content"] if rest.keys() == {"content"} else rest
