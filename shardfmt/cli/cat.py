import base64
import json
import os
import sys
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shardfmt.cli.arguments import Folder, Split, Version
from shardfmt.cli.display import counted, harmless
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.converters.tokens.decode import Decoder
    from shardfmt.read.dataset import Dataset
    from shardfmt.read.samples import Sample

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_ESCAPED_MARKS = {ord(mark): f"\\u{ord(mark):04x}" for mark in (_OPEN, _CLOSE)}


def cat(
    folder: Folder,
    split: Split = None,
    version: Version = None,
    head: Annotated[
        int | None, Option("--head", "-n", min=0, metavar="N", help="Stop after N samples.")
    ] = None,
    ids: Annotated[bool, Option("--ids", help="Add each sample's __id__.")] = False,
    positions: Annotated[
        list[int] | None,
        Option("--index", metavar="N", help="Show the sample at this position. Repeatable."),
    ] = None,
    wanted: Annotated[
        list[str] | None,
        Option("--id", metavar="ID", help="Show the first sample with this id. Repeatable."),
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Show tokens as text, with the trained ones in brackets.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="Decode with this tokeniser.  [default: the dataset's]"),
    ] = None,
) -> None:
    """Print samples as JSON Lines, or decoded.

    Bytes are written in base64, and dates and times in ISO 8601.
    """
    from shardfmt.read.dataset import open as open_dataset

    data = open_dataset(folder, split=split, version=version)
    samples = islice(_chosen(data, positions or [], wanted or []), head)
    decoder = _decoder(data, tokenizer) if decode or tokenizer is not None else None
    for sample in samples:
        text = _decoded(sample, decoder) if decoder else _json_line(sample, ids)
        sys.stdout.buffer.write(text.encode() + b"\n")


def _chosen(data: "Dataset", positions: list[int], ids: list[str]) -> Iterable["Sample"]:
    if not positions and not ids:
        return data
    try:
        samples = data.take(positions)
    except IndexError as error:
        raise UsageError(str(error)) from None
    for each in ids:
        if (sample := data.find(each)) is None:
            raise UsageError(f"No sample has the id {each}. List the ids with --ids.")
        samples.append(sample)
    return samples


def _json_line(sample: "Sample", with_id: bool) -> str:
    del sample["__index__"]
    if not with_id:
        del sample["__id__"]
    return harmless(json.dumps(sample, ensure_ascii=False, default=_as_json))


def _decoder(data: "Dataset", name: str | None) -> "Decoder":
    from shardfmt.converters.tokens.decode import Decoder

    manifest = data._reader.manifest
    if manifest.tokenizer is None and "input_ids" not in manifest.lists:
        raise UsageError("The dataset has no tokens in a column 'input_ids'. Leave out --decode.")
    return Decoder(manifest.tokenizer, name)


def _decoded(sample: "Sample", decoder: "Decoder") -> str:
    import numpy as np

    from shardfmt.format.types import LOSS_MASK

    def numbers(name: str) -> Any:
        return sample[name] if isinstance(sample.get(name), np.ndarray) else None

    ids = np.zeros(0, int) if numbers(decoder.column) is None else numbers(decoder.column)
    mask, labels = numbers(LOSS_MASK), numbers("labels")
    if mask is None and labels is not None:
        mask = labels != -100
    title = f"--- Sample {sample['__index__']}, id {sample['__id__']}: {counted(len(ids), 'token')}"
    if mask is None or mask.shape != ids.shape:
        mask = np.zeros(len(ids), bool)
    else:
        title += f", {np.count_nonzero(mask):,} trained"
    marked = f"{_OPEN}{{}}{_CLOSE}"
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        marked = f"\x1b[32m{marked}\x1b[0m"
    texts = (
        (marked if is_trained else "{}").format(harmless(text).translate(_ESCAPED_MARKS))
        for text, is_trained in decoder.stretches(ids, mask != 0)
    )
    return f"{title}\n{''.join(texts)}"


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if getattr(value, "ndim", 0):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
