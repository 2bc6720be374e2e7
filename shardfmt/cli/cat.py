import json
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shardfmt.cli import binary
from shardfmt.cli.arguments import Folder, Split, Version
from shardfmt.cli.display import counted, harmless
from shardfmt.errors import UsageError

if TYPE_CHECKING:
    from shardfmt.converters.tokens.decode import Decoder, Sequence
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
    save: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Save bytes, such as images, as files here, and show the paths."
        ),
    ] = None,
) -> None:
    """Print samples as JSON Lines, or decoded.

    Bytes are written in base64, and dates and times in ISO 8601. A terminal shows only the kind and
    size of large bytes.
    """
    from shardfmt.read.dataset import open as open_dataset

    data = open_dataset(folder, split=split, version=version)
    samples = islice(_chosen(data, positions or [], wanted or []), head)
    decoder = decoder_of(data, tokenizer) if decode or tokenizer is not None else None
    show = binary.abbreviated if sys.stdout.isatty() else binary.in_base64
    for sample in samples:
        if save:
            show = partial(binary.saved, save, sample["__index__"])
        if decoder is None:
            lines = [_json_line(sample, ids, show)]
        else:
            lines = [_decoded(sample, decoder)]
            if save or sys.stdout.isatty():
                lines += _columns_of_bytes(sample, show)
        sys.stdout.buffer.write("\n".join(lines).encode() + b"\n")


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


def _json_line(sample: "Sample", with_id: bool, show: Callable[[bytes], str]) -> str:
    del sample["__index__"]
    if not with_id:
        del sample["__id__"]
    return as_json(sample, show)


def _columns_of_bytes(sample: "Sample", show: Callable[[bytes], str]) -> list[str]:
    """A line for each column that holds bytes, such as the images of a chat."""
    return [
        f"-- {as_json({name: value}, show)[1:-1]}"
        for name, value in sample.items()
        if _holds_bytes(value)
    ]


def _holds_bytes(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_bytes(list(value.values()))
    return (
        any(map(_holds_bytes, value)) if isinstance(value, list | tuple) else type(value) is bytes
    )


def decoder_of(data: "Dataset", name: str | None) -> "Decoder":
    from shardfmt.converters.tokens.decode import Decoder

    manifest = data._reader.manifest
    if manifest.tokenizer is None and "input_ids" not in manifest.lists:
        raise UsageError("The dataset has no tokens in a column 'input_ids'. Leave out --decode.")
    return Decoder(manifest.tokenizer, name)


def _decoded(sample: "Sample", decoder: "Decoder") -> str:
    """A title and the text of a sample's tokens. Of several columns, each gets a title too."""
    from shardfmt.converters.tokens.decode import sequences_of

    title = f"--- Sample {sample['__index__']}, id {sample['__id__']}"
    sequences = sequences_of(sample, decoder.columns)
    if len(decoder.columns) == 1:
        return "\n".join(marked_text(title, each, decoder) for each in sequences)
    parts = (marked_text(f"-- {harmless(each.name)}", each, decoder) for each in sequences)
    return "\n".join([title, *parts])


def marked_text(title: str, sequence: "Sequence", decoder: "Decoder") -> str:
    import numpy as np

    ids, mask = sequence.ids, sequence.trained
    title += f": {counted(len(ids), 'token')}"
    if mask is None:
        mask = np.zeros(len(ids), bool)
    else:
        title += f", {np.count_nonzero(mask):,} trained"
    marked = f"{_OPEN}{{}}{_CLOSE}"
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        marked = f"\x1b[32m{marked}\x1b[0m"
    texts = (
        (marked if is_trained else "{}").format(harmless(text).translate(_ESCAPED_MARKS))
        for text, is_trained in decoder.stretches(ids, mask)
    )
    return f"{title}\n{''.join(texts)}"


def as_json(values: dict[str, Any], show: Callable[[bytes], str]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return show(value)
        if getattr(value, "ndim", 0):
            return value.tolist()
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    return harmless(json.dumps(values, ensure_ascii=False, default=plain))
