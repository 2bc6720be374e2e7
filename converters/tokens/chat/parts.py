"""Content as a list of parts, in the spellings of OpenAI, Mistral, Anthropic and LLaMA-Factory."""

from typing import Any

from shardfmt.converters.tokens.chat.turns import Turn, role_of

_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT = "text", ["text", "value", "content"]
_REASONING = "reasoning", ["thinking", "reasoning", "text", "value"]
# By a part's type: the kind of passage that it holds, and the keys under which that may lie.
_PASSAGES = {
    "text": _TEXT,
    "input_text": _TEXT,
    "output_text": _TEXT,
    "tool_result": _TEXT,
    "refusal": ("text", ["refusal"]),
    "thinking": _REASONING,
    "reasoning": _REASONING,
    "tool_call": ("call", ["value"]),
    "tool_use": ("call", ["input"]),
}


def has_parts(turn: Turn) -> bool:
    """Whether the content is parts. A tool's result may also be a list of other things."""
    content = turn.get("content")
    return type(content) is list and (role_of(turn) != "tool" or all(map(_is_plain_part, content)))


def read_part(part: Any) -> tuple[str, str] | None:
    """The kind of passage that a part holds, and its key. None for an image and the like."""
    if type(part) is not dict or (is_image(part) and not part.get("text")):
        return None
    kind, keys = _PASSAGES.get(str(part.get("type") or "text"), ("text", ["text"]))
    return next(((kind, key) for key in keys if part.get(key) is not None), None)


def media_in(turn: Turn) -> list[Any]:
    """The parts that are something other than text."""
    parts = turn["content"] if has_parts(turn) else ()
    return [part for part in parts if type(part) is not str and read_part(part) is None]


def is_image(part: Any) -> bool:
    """Whether a part is an image, or stands for one. Qwen's may have no type."""
    if type(part) is not dict:
        return False
    if "type" in part:
        return part["type"] in _IMAGE_TYPES
    return "image" in part or "image_url" in part


def images_in(turns: list[Turn]) -> list[dict[str, Any]]:
    """The parts of these turns that are images, in order."""
    return [part for turn in filter(has_parts, turns) for part in filter(is_image, turn["content"])]


def _is_plain_part(item: Any) -> bool:
    if type(item) is not dict or "type" not in item:
        return type(item) is dict and item.keys() == {"text"}
    is_medium = any(word in str(item["type"]) for word in ("image", "audio", "video"))
    return is_medium or (str(item["type"]) in _PASSAGES and read_part(item) is not None)
