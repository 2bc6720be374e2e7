"""Giving records the types of Hugging Face's features."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import datasets
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from shardfmt.converters.formats.arrow.table import batch_chunks
from shardfmt.converters.formats.generators import python_chunks
from shardfmt.converters.formats.records import set_aside
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.converters.user_code import explained
from shardfmt.write import columns

_BATCH_SIZE, _MOST_ROWS = 2**22, 1000


def class_labels_of(features: Any) -> dict[str, list[str]]:
    """The names behind the numbers, also in lists of them."""
    items = {name: getattr(each, "feature", each) for name, each in (features or {}).items()}
    return {
        name: each.names for name, each in items.items() if isinstance(each, datasets.ClassLabel)
    }


def record_chunks(records: Iterable[Any], features: Any, name: str, skip: bool) -> Iterator[Chunk]:
    """Turn records into chunks. If there are features, Hugging Face's own writer types them."""
    if not features:
        yield from python_chunks(records, name, skip)
        return
    yield from table_chunks(_table([], features), name, [])
    held: dict[int, Any] = {}
    bad: list[BadRow] = []
    size = 0
    for number, record in enumerate(records, 1):
        try:
            held[number] = _encoded(record, features)
            size += _size(held[number])
        except Exception as error:  # It raises every kind.
            bad.append(_misfit(f"{name}, record {number}", error, record, skip))
        if size >= _BATCH_SIZE or len(held) + len(bad) >= _MOST_ROWS:
            yield from _typed(held, bad, features, name, skip)
            held, bad, size = {}, [], 0
    yield from _typed(held, bad, features, name, skip)


def _size(value: Any) -> int:
    """About how many bytes an encoded record takes. A file that it names counts as a large one."""
    if isinstance(value, dict):
        names_a_file = value.get("bytes", b"") is None and "path" in value
        return _BATCH_SIZE // 16 if names_a_file else sum(map(_size, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return sum(map(_size, value))
    return getattr(value, "nbytes", 0) or sys.getsizeof(value)


def _encoded(record: Any, features: Any) -> Any:
    try:
        return features.encode_example(record)
    except (AttributeError, ValueError):
        return features.encode_example(_by_column(record, features))


def _by_column(value: Any, feature: Any) -> Any:
    """`Sequence({...})` means a dict of lists. Before version 4, it took a list of dicts too."""
    if isinstance(feature, dict):
        is_sequence = all(hasattr(each, "feature") for each in feature.values())
        if is_sequence and isinstance(value, list | tuple):
            value = {name: [item.get(name) for item in value] for name in feature}
        if isinstance(value, dict):
            return {name: _by_column(item, feature.get(name)) for name, item in value.items()}
    elif hasattr(feature, "feature") and isinstance(value, list | tuple):
        return [_by_column(item, feature.feature) for item in value]
    return value


def _typed(
    held: dict[int, Any], bad: list[BadRow], features: Any, name: str, skip: bool
) -> Iterator[Chunk]:
    numbers = list(held)
    try:
        table = _table(held.values(), features)
    except Exception as error:  # It raises every kind, and names no row.
        if len(held) > 1:
            for part in (numbers[: len(held) // 2], numbers[len(held) // 2 :]):
                yield from _typed({n: held[n] for n in part}, bad, features, name, skip)
                bad = []
            return
        place = f"{name}, record {numbers[0]}"
        bad = [*bad, _misfit(place, error, held[numbers[0]], skip)]
        table, numbers = _table([], features), []
    for chunk in table_chunks(table, name, numbers):
        yield replace(chunk, bad=bad)
        bad = []


def _table(examples: Iterable[Any], features: Any) -> pa.Table:
    sink = pa.BufferOutputStream()
    writer = ArrowWriter(features=features, stream=sink, embed_local_files=True)
    for example in examples:
        writer.write(example)
    writer.finalize(close_stream=False)
    return pa.ipc.open_stream(sink.getvalue()).read_all()


def _misfit(place: str, error: Exception, record: Any, skip: bool) -> BadRow:
    reason = f"the record does not fit the features: {explained(error)}"
    return set_aside(BadRow(place, reason, repr(record) if skip else ""), skip)


def table_chunks(table: pa.Table, name: str, numbers: Sequence[int]) -> Iterator[Chunk]:
    """Turn a table into chunks. Messages call its records by `numbers`."""
    for batch in columns.batches_of(table):
        yield from batch_chunks(batch, name, "record", numbers, 0)
        numbers = numbers[len(batch) :]
