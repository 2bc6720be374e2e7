"""Telling images, audio and video by their first bytes. A name or a path is never believed."""

from typing import NamedTuple


class MediaType(NamedTuple):
    ending: str
    mime: str


def media_type(data: bytes) -> MediaType | None:
    """None for all other bytes, and so for SVG and HTML, which can hold programs."""
    import filetype

    kind = filetype.image_match(data) or filetype.audio_match(data) or filetype.video_match(data)
    return MediaType(kind.extension, kind.mime) if kind else None
