"""Sources whose records come from a user's generators."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardfmt.converters.builder import Builder
from shardfmt.converters.formats.records import ChunkMaker, Record
from shardfmt.converters.rerun.builder_inputs import BuilderFiles
from shardfmt.converters.source import Chunk, Piece, even_ranges
from shardfmt.converters.user_code import FAULTS, explained
from shardfmt.errors import InputError, RecordError, ShardfmtError, UsageError
from shardfmt.storage.store import Store
from shardfmt.write.snapshot import snapshot

_CHUNK_SIZE = 2**20
_MOST_PIECES = 1024  # Each ends a shard, so very many small units are run in groups.

Read = Callable[[Any, str], Iterator[Chunk]]
"""Takes a unit and its name for messages."""


@dataclass(frozen=True)
class Generated:
    """The records that a user's code makes. They have no size in bytes, so it counts in units."""

    name: str
    read: Read
    units: Sequence[Any]
    code: Any
    """What makes the records. A rerun compares it, and `files`, in place of an identity."""
    files: BuilderFiles
    class_labels: Mapping[str, list[str]] = field(default_factory=dict)
    identity = None

    @property
    def size(self) -> int:
        return len(self.units)

    def split(self, count: int) -> list[Piece]:
        spans = even_ranges(self.size, min(count, _MOST_PIECES))
        return [_Units(self.name, self.read, self.units[s.start : s.stop]) for s in spans]


@dataclass(frozen=True)
class _Units:
    name: str
    read_unit: Read
    units: Sequence[Any]

    def read(self) -> Iterator[Chunk]:
        for unit in self.units:
            yield from self.read_unit(unit, f"{self.name}, unit {unit!r:.80}")


def builder_splits(
    builder: Builder, skip_bad_rows: bool, out: Store
) -> dict[str | None, Generated]:
    name, read = type(builder).__name__, functools.partial(_read, builder, skip_bad_rows)
    if isinstance(builder.splits, str) or not isinstance(builder.splits, Iterable):
        raise UsageError(f'{name}.splits must be a list of names, such as ["train", "test"].')
    splits: list[str | None] = [*builder.splits] or [None]
    found, held = {}, _attributes(builder)
    for split in splits:
        try:
            units = copy.copy(builder).units(split)
            if isinstance(units, str | set | frozenset):
                raise TypeError(f"it returned a {type(units).__name__}, but must return a list")
            listed = list(units)
        except FAULTS as error:
            raise InputError(f"{name}.units({split!r}) failed: {explained(error)}") from error
        found[split] = Generated(name, read, listed, builder, BuilderFiles.of(listed, held, out))
    return found


def _attributes(builder: Builder) -> list[Any]:
    owners = [*reversed(type(builder).__mro__), builder]
    held = {name: v for each in owners for name, v in getattr(each, "__dict__", {}).items()}
    return [value for name, value in held.items() if name[:2] != "__" and name != "splits"]


def _read(builder: Builder, skip_bad_rows: bool, unit: Any, name: str) -> Iterator[Chunk]:
    # On a copy, as in a worker, so that what it sets on itself does not make it another builder.
    records = guarded(lambda: copy.copy(builder).generate(unit), name)
    return python_chunks(records, name, skip_bad_rows)


def guarded(generate: Callable[[], Iterable[Any]], name: str) -> Iterator[Any]:
    """Run a user's generator, and turn its errors into an `InputError` with their place.

    A generator that has raised cannot go on, so such an error is never skipped as a bad row.
    """
    count = 0
    try:
        for count, item in enumerate(_to_the_end(generate()), 1):  # noqa: B007
            yield item
    except ShardfmtError:
        raise
    except FAULTS as error:
        raise InputError(f"{name}, record {count + 1}: {explained(error)}") from error


def _to_the_end(items: Iterable[Any]) -> Iterator[Any]:
    """`map` and `filter` take a StopIteration from their function for the end of the items."""
    if not isinstance(items, map | filter):
        yield from items
        return
    while True:
        try:
            yield next(items)
        except StopIteration as stop:
            inner = stop.__traceback__ and stop.__traceback__.tb_next
            if inner and not inner.tb_frame.f_code.co_name.endswith("__next__"):
                raise
            return


def python_chunks(records: Iterable[Any], name: str, skip_bad_rows: bool) -> Iterator[Chunk]:
    """Turn Python records into chunks.

    Each record is copied at once, since a generator may change it after yielding it.
    """
    held: dict[int, Record] = {}
    maker = ChunkMaker(
        lambda number: f"{name}, record {number}" if number else name,
        lambda number: repr(held[number]),
        skip_bad_rows,
    )
    filled = 0
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping):
                raise RecordError(f"a record must be a dict, not a {type(record).__name__}.")
            held[number], size = snapshot(record)
        except RecordError as error:
            text = repr(record) if skip_bad_rows else ""
            maker.reject(number, error, text)
            size = len(text) + 1
        if (filled := filled + size) >= _CHUNK_SIZE:
            yield from maker.chunks([*held.values()], [*held])
            held, filled = {}, 0
    if filled:
        yield from maker.chunks([*held.values()], [*held])
