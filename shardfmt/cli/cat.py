import base64
import json
import sys
from itertools import islice
from typing import Annotated, Any

from typer import Option

from shardfmt.cli.arguments import Folder, Split, Version
from shardfmt.cli.display import harmless


def cat(
    folder: Folder,
    split: Split = None,
    version: Version = None,
    head: Annotated[
        int | None, Option("--head", "-n", min=0, metavar="N", help="Stop after N samples.")
    ] = None,
    ids: Annotated[bool, Option("--ids", help="Add each sample's __id__.")] = False,
) -> None:
    """Print samples as JSON Lines.

    Bytes are written in base64, and dates and times in ISO 8601.
    """
    from shardfmt.read.dataset import open as open_dataset

    for sample in islice(open_dataset(folder, split=split, version=version), head):
        del sample["__index__"]
        if not ids:
            del sample["__id__"]
        line = json.dumps(sample, ensure_ascii=False, default=_as_json)
        sys.stdout.buffer.write(harmless(line).encode() + b"\n")


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if getattr(value, "ndim", 0):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
