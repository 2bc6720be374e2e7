"""MDSWriter, fed as its documentation shows: a record at a time, with the columns given."""

import json
from collections.abc import Callable
from pathlib import Path

from streaming import MDSWriter

_ENCODINGS = {frozenset([str]): "str", frozenset([int]): "int", frozenset([float]): "float64"}


def records(source: Path, out: Path) -> Callable[[], object]:
    columns, is_uniform = _columns(source)

    def convert() -> None:
        writer = MDSWriter(out=str(out), columns=columns, compression="zstd:3")
        with writer, open(source, "rb") as lines:
            for line in lines:
                if not line.isspace():
                    record = json.loads(line.decode())
                    writer.write(record if is_uniform else dict.fromkeys(columns) | record)

    return convert


def count_records(out: Path) -> int:
    index = json.loads(Path(out, "index.json").read_text())
    return sum(shard["samples"] for shard in index["shards"])


def _columns(source: Path) -> tuple[dict[str, str], bool]:
    """What a user would know beforehand: the encodings, and whether each record has every key."""
    with open(source, "rb") as lines:
        parsed = (json.loads(line) for line in lines if not line.isspace())
        shapes = [dict(s) for s in {tuple((k, type(v)) for k, v in r.items()) for r in parsed}]
    names = set().union(*shapes)
    kinds = {name: frozenset(shape.get(name) for shape in shapes) for name in names}
    columns = {name: _ENCODINGS.get(kind, "json") for name, kind in kinds.items()}
    return columns, all(len(shape) == len(names) for shape in shapes)
