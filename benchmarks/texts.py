"""Reading the user's files of texts."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.columns import TEXT
from benchmarks.harness import BenchmarkError


def records(path: Path) -> Iterator[tuple[bytes, str]]:
    """Each line that is not blank, and its text."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line := line.strip():
                yield line, _text(line, f"{path}, line {number}")


def check(path: Path) -> None:
    """Before the work starts, since later errors would name a scratch copy."""
    if not sum(len(text) for _, text in records(path)):
        raise BenchmarkError(f"{path} has no text.")


def _text(line: bytes, place: str) -> str:
    try:
        record = json.loads(line)
    except ValueError:
        raise BenchmarkError(f"{place} is no JSON. Pass uncompressed JSON Lines.") from None
    if not isinstance(record, dict) or not isinstance(text := record.get(TEXT), str):
        raise BenchmarkError(f'{place} needs a field "{TEXT}" that holds a string.')
    return text
