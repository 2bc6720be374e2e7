"""Three ways to show a value of bytes, such as an image, as text."""

import base64
from pathlib import Path

from shardfmt.cli.display import size
from shardfmt.media_types import media_type

_MOST_SHOWN = 96


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def abbreviated(data: bytes) -> str:
    """Short bytes in base64, and of long ones only their kind and size: `<jpg, 133 kB>`."""
    if len(data) <= _MOST_SHOWN:
        return in_base64(data)
    return f"<{_media_ending(data) or 'binary'}, {size(len(data))}>"


def saved(folder: Path, index: int, data: bytes) -> str:
    """Write the bytes of the sample at `index` to a file in the folder, and return its path.

    No text of the sample goes into the name. Its digest keeps it from replacing another file.
    """
    from shardfmt.format.checksums import digest

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{index}-{digest(data)[:16]}.{_media_ending(data) or 'bin'}"
    path.write_bytes(data)
    return str(path)


def _media_ending(data: bytes) -> str | None:
    """Only media get their own ending, so that a click on a saved file never runs a program."""
    kind = media_type(data)
    return kind.ending if kind else None
