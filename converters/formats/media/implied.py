"""Paths that a manifest only implies: by ids without an ending, or in the parts of a chat."""

from typing import Any

from shardfmt.converters.formats.media.kinds import kind_of

ID_ENDINGS = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"),
    *(".jpg", ".jpeg", ".JPG", ".JPEG", ".png", ".webp", ".tif", ".mp4"),
)
"""The endings that are tried after an id."""


def with_ending(ending: str, value: Any) -> Any:
    """The path for an id. A value of another type is left to be refused."""
    return f"{value}{ending}" if type(value) in (str, int) and value != "" else value


def images_in_chat(turns: Any) -> list[str] | None:
    """The paths in a chat's image parts, in order; None unless each such part names a file."""
    paths = [
        _path_in(part)
        for turn in (turns if isinstance(turns, list) else [])
        if isinstance(turn, dict) and isinstance(turn.get("content"), list)
        for part in turn["content"]
        if isinstance(part, dict) and part.get("type") in ("image", "image_url")
    ]
    return paths if paths and all(paths) else None


def _path_in(part: dict[str, Any]) -> str:
    value = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
    if isinstance(value, dict):
        return _path_in(value)
    is_image = isinstance(value, str) and kind_of(value) == "image"
    return str(value) if is_image and not str(value).startswith(("http://", "https://")) else ""
