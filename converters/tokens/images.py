"""Keeping the images of chats with their samples, in the order of their placeholders.

An image lies in its part of a turn, or else in a field `images` beside the turns, for which a bare
part stands. The tokens replace the turns, so images that lie in parts are moved to that column.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.errors import RecordError
from shardfmt.format.to_python import to_python
from shardfmt.format.token_columns import IMAGES

IMAGE_FIELDS = (IMAGES, "image")
"""Where a record may have its images beside the turns."""
SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "source", "data", "file_id")
"""Where a part may have its image. OpenAI and Anthropic nest a second of these in the first."""

_TYPE = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))  # Hugging Face's.
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_TYPED_PLACEHOLDER = re.compile(r"[<\[][^<>\[\]\s]*(image|img)[^<>\[\]\s]*[>\]]", re.IGNORECASE)

NOT_KEPT = Finding(
    "with a part that is not text, such as an image",
    "The tokens hold at most the template's placeholder for it. Only an image is stored, and only "
    f"if its part or a field {IMAGES!r} has it.",
)
_UNPLACED = Finding(
    "with an image beside the chat that no part of a turn stands for",
    'The tokens have no placeholder for it. Add a part {"type": "image"} with --map (map=).',
)
_NOT_CHOSEN = Finding(
    "with an image that --columns (columns=) leaves out", f"Add {IMAGES!r} to the columns."
)
_NAMED = Finding("with an image that is stored only as its path or URL")


class Shown(NamedTuple):
    """What a model is shown of one chat."""

    text: str
    image_parts: list[dict[str, Any]]


class _Image(NamedTuple):
    bytes: bytes | None
    path: str | None


class Images(NamedTuple):
    """The columns that hold some samples' images, and what was found amiss with those."""

    columns: dict[str, pa.Array]
    """To be added to the samples. There are none if the samples' own are in order already."""
    findings: list[tuple[Finding, int]]


def images_of(
    shown: Mapping[str, Mapping[int, Shown]], columns: dict[str, pa.Array], is_wanted: bool
) -> Images:
    """The images of the chats in some fields of the samples. Raises `RecordError`.

    Those that all the fields start with go in `images`, and the rest in `chosen_images` and so on.
    """
    rows = {row for chats in shown.values() for row, chat in chats.items() if chat.image_parts}
    if not is_wanted:
        return Images({}, [(_NOT_CHOSEN, row) for row in sorted(rows)])
    source = next((name for name in IMAGE_FIELDS if name in columns), None)
    if not any(shown.values()) or not (rows or source):
        return Images({}, [])
    count = len(next(iter(columns.values())))
    beside = list(map(_as_list, to_python(columns[source]) if source else [None] * count))
    placed: dict[str, list[list[Any]]] = {field: list(beside) for field in shown}
    findings = []
    for field, chats in shown.items():
        for row, chat in chats.items():
            placed[field][row], found = _in_order(chat, beside[row], field, row)
            findings += [(finding, row) for finding in found]
    if all(each == beside for each in placed.values()):
        return Images({}, findings)
    return Images(_columns(placed), findings)


def _as_list(images: Any) -> list[Any]:
    listed = images if isinstance(images, list) else [images]
    return [image for image in listed if image is not None and image != ""]


def _in_order(
    chat: Shown, beside: list[Any], field: str, row: int
) -> tuple[list[Any], list[Finding]]:
    """One chat's images by its parts, followed by those beside it that no part stands for."""
    parts = chat.image_parts
    if not parts:  # LLaVA's data has the placeholders in its text.
        return beside, [_UNPLACED] if beside and not _TYPED_PLACEHOLDER.search(chat.text) else []
    own = [_image(part, field, row) for part in parts]
    if len(beside) == len(parts) and not any(image and image.bytes for image in own):
        own = [None] * len(parts)  # The parts only name what lies beside them.
    unused, images, found = dict(enumerate(beside)), [], []
    for part, image in zip(parts, own, strict=True):
        number = part["index"] if type(part.get("index")) is int else next(iter(unused), -1)
        if image is not None:
            images.append(image)
            if image.bytes is None:
                found.append(_NAMED)
        elif 0 <= number < len(beside):
            images.append(beside[number])
            unused.pop(number, None)
        else:
            found.append(NOT_KEPT)
    return [*images, *unused.values()], [*found, _UNPLACED] if unused else found


def _columns(placed: dict[str, list[list[Any]]]) -> dict[str, pa.Array]:
    shared: list[Any] = []
    further: dict[str, list[Any]] = {field: [] for field in placed}
    for row, lists in enumerate(zip(*placed.values(), strict=True)):
        lists = tuple([_stored(image, row) for image in images] for images in lists)
        count = 0
        while all(count < len(each) and each[count] == lists[0][count] for each in lists):
            count += 1
        shared.append(lists[0][:count] or None)
        for column, images in zip(further.values(), lists, strict=True):
            column.append(images[count:] or None)
    named = {f"{field}_{IMAGES}": column for field, column in further.items() if any(column)}
    return {name: pa.array(column, _TYPE) for name, column in ({IMAGES: shared} | named).items()}


def _stored(value: Any, row: int) -> dict[str, Any]:
    image = value if isinstance(value, _Image) else _image(value, IMAGES, row)
    if image is None:
        raise RecordError(f"{IMAGES!r} holds {value!r:.60}, which is no image. Remove it.", row)
    return image._asdict()


def _image(value: Any, field: str, row: int, is_base64: bool = False) -> _Image | None:
    """The image that a part or any other value holds or names; None for a bare part."""
    if isinstance(value, bytes):
        return _Image(value, None)
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):
            return _Image(value["bytes"], value.get("path"))
        key = next((key for key in SOURCE_KEYS if value.get(key)), None)
        return _image(value[key], field, row, key in ("base64", "data")) if key else None
    if not isinstance(value, str):
        return None
    head = _DATA_URL.match(value)
    if not (head or is_base64):
        return _Image(None, value)
    try:
        digits = "".join(value[head.end() if head else 0 :].split())
        return _Image(base64.b64decode(digits, validate=True), None)
    except ValueError as error:
        raise RecordError(
            f"{field!r} has an image that is not valid base64 ({error}). Fix the record.", row
        ) from None
