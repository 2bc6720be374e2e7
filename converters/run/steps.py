"""What is done to records between reading and writing, and to those for which it fails."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.converters.rerun.code_hash import state_of
from shardfmt.converters.run.schema import with_types
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.converters.tokens.tokenize import Tokenizing
from shardfmt.converters.user_code import explained
from shardfmt.errors import InputError, RecordError
from shardfmt.format import arrays
from shardfmt.format.from_python import from_records, from_values
from shardfmt.format.to_python import to_python
from shardfmt.format.types import ID, LOSS_MASK
from shardfmt.write.samples import with_ids
from shardfmt.write.snapshot import snapshot

Record = dict[str, Any]


@dataclass(frozen=True)
class Steps:
    """A user's options, in the order in which they apply."""

    id_fields: tuple[str, ...] | None
    filter: Callable[[Record], object] | None
    map: Callable[[Record], Mapping[str, Any]] | None
    columns: tuple[str, ...] | None
    schema: tuple[pa.Field, ...]
    skip_bad_rows: bool
    tokenizing: Tokenizing | None = None

    @classmethod
    def of(cls, o: Any) -> "Steps":
        return cls(o.id_fields, o.filter, o.map, o.columns, tuple(o.schema or ()), o.skip_bad_rows)

    @property
    def made(self) -> set[str]:
        """The columns that tokenising makes."""
        return {self.tokenizing.facts.column, LOSS_MASK} if self.tokenizing else set()

    def warn_of_state(self) -> None:
        for option, function in (("filter", self.filter), ("map", self.map)):
            if names := state_of(function):
                warnings.warn(
                    f"The {option} function keeps state in {options.quoted(names)}. Each worker "
                    "has its own copy, so unless that is a cache, the result depends on the "
                    "workers. To drop repeats, pass --deduplicate (deduplicate=True).",
                    stacklevel=5,
                )


@dataclass(frozen=True)
class _Batch:
    samples: pa.StructArray
    rows: arrays.Ints
    """Where they are in the chunk."""
    originals: Sequence[Record] | None
    """The same records as Python values, which keep more than Arrow does."""

    def cut(self, start: int, stop: int) -> "_Batch":
        originals = None if self.originals is None else self.originals[start:stop]
        return _Batch(self.samples[start:stop], self.rows[start:stop], originals)

    def chosen(self, places: list[int], originals: Sequence[Record] | None) -> "_Batch":
        taken = np.array(places, np.int64)
        return _Batch(self.samples.take(arrays.from_numpy(taken)), self.rows[taken], originals)


_Step = Callable[[_Batch], _Batch]


class Passage:
    """One chunk's way through the steps."""

    def __init__(self, steps: Steps, chunk: Chunk) -> None:
        self.bad = list(chunk.bad)
        self.filtered = 0
        self.columns: set[str] = set()
        """Those that there were to select from, or to give a type."""
        self._steps, self._chunk = steps, chunk

    def run(self, write: Callable[[pa.StructArray], None]) -> None:
        records, originals = self._chunk.records, self._chunk.originals
        batches = [_Batch(records, np.arange(len(records)), originals)]
        for step in [*self._in_order(), _on_samples(write)]:
            batches = [done for batch in batches for done in self._guarded(step, batch)]

    def _in_order(self) -> Iterator[_Step]:
        steps, tokenizing = self._steps, self._steps.tokenizing
        yield _on_samples(with_ids, steps.id_fields)
        if (steps.filter or steps.map) and len(self._chunk.records):
            yield self._call_functions
        if steps.map:
            yield functools.partial(_rebuilt, steps.id_fields)
        if steps.columns is not None or steps.schema:
            yield self._note_columns
        if steps.columns is not None:
            read = tokenizing.content.read if tokenizing else []
            yield _on_samples(_selected, [*steps.columns, *read])
        if typed := tuple(field for field in steps.schema if field.name not in steps.made):
            yield _on_samples(with_types, typed)
        if tokenizing:
            yield from self._token_steps(tokenizing)

    def _token_steps(self, tokenizing: Tokenizing) -> Iterator[_Step]:
        steps, content = self._steps, tokenizing.content
        yield lambda b: replace(b, samples=tokenizing.apply(b.samples, b.originals))
        if steps.columns is not None:
            yield _on_samples(_without, {*content.read} - {*content.consumed, *steps.columns})
        if typed := tuple(field for field in steps.schema if field.name in steps.made):
            yield _on_samples(with_types, typed)

    def _guarded(self, step: _Step, batch: _Batch) -> Iterator[_Batch]:
        """A step stops at its first bad row. Halving the rest bounds how often a row is tried."""
        count = len(batch.rows)
        try:
            yield step(batch)
            return
        except InputError as error:
            if step == self._call_functions:  # It deals with each row itself.
                raise
            row, reason = error.row if isinstance(error, RecordError) else 0, str(error)
            if not (count and isinstance(error, RecordError)):
                place = self._chunk.place(int(batch.rows[0]) if count else 0)
                raise InputError(f"{place}: {error}") from None
        if count == 1 or not self._steps.skip_bad_rows:
            self._reject(int(batch.rows[row]), reason)
            return
        for start, stop in pairwise(sorted({0, row, row + 1, count // 2, count})):
            yield from self._guarded(step, batch.cut(start, stop))

    def _reject(self, row: int, reason: str, cause: Exception | None = None) -> None:
        place = self._chunk.place(row)
        if not self._steps.skip_bad_rows:
            raise InputError(f"{place}: {reason}") from cause
        (record,) = to_python(self._chunk.records[row : row + 1])
        self.bad.append(BadRow(place, reason, json.dumps(record, ensure_ascii=False, default=repr)))

    def _call_functions(self, batch: _Batch) -> _Batch:
        keep, change = self._steps.filter, self._steps.map
        given = batch.originals or to_python(
            self._chunk.records[batch.rows[0] : batch.rows[-1] + 1]
        )
        places, kept = [], []
        for place, record in enumerate(given):
            option = "filter"
            try:
                if keep and not keep(record):
                    self.filtered += 1
                    continue
                option = "map"
                kept.append(_checked(change(record)) if change else record)
                places.append(place)
            except RecordError as error:
                self._reject(int(batch.rows[place]), f"after map, {error}")
            except SystemExit as error:  # It asks to stop, so it is no bad row.
                where = self._chunk.place(int(batch.rows[place]))
                raise InputError(f"{where}: {option} raised {explained(error)}") from error
            except Exception as error:  # The user's own.
                self._reject(int(batch.rows[place]), f"{option} raised {explained(error)}", error)
        return batch.chosen(places, kept if change or batch.originals is not None else None)

    def _note_columns(self, batch: _Batch) -> _Batch:
        self.columns.update(field.name for field in batch.samples.type)
        return batch


def _on_samples(change: Callable[..., Any], *arguments: Any) -> _Step:
    return lambda batch: replace(batch, samples=change(batch.samples, *arguments))


def _selected(samples: pa.StructArray, names: list[str]) -> pa.StructArray:
    fields = arrays.split_struct(samples)
    return arrays.join_struct({n: fields[n] for n in (ID, *names) if n in fields}, len(samples))


def _without(samples: pa.StructArray, names: set[str]) -> pa.StructArray:
    return _selected(samples, [field.name for field in samples.type if field.name not in names])


def _checked(record: Any) -> Record:
    if not isinstance(record, Mapping):
        raise RecordError(
            f"the record is of type {type(record).__name__}, but must be a dict. "
            "Return the new record, and leave dropping to filter."
        )
    copy: Record = snapshot(record)[0]
    return copy


def _rebuilt(id_fields: tuple[str, ...] | None, batch: _Batch) -> _Batch:
    """Mapped records as samples with their sources' ids."""
    old = arrays.split_struct(batch.samples)
    fields = arrays.split_struct(from_records(list(batch.originals or ())))
    for name in fields.keys() & old.keys() - {ID}:
        # A column that came through unchanged keeps its type, such as float32.
        if fields[name].type != old[name].type and _same_values(old[name], fields[name]):
            fields[name] = old[name]
    has_own_ids = id_fields is None and ID in fields and not fields[ID].null_count
    carried = {} if has_own_ids else {ID: old[ID]}
    samples = with_ids(arrays.join_struct(fields | carried, len(batch.rows)), None)
    return replace(batch, samples=samples)


def _same_values(old: pa.Array, new: pa.Array) -> bool:
    try:
        return bool(new.equals(from_values("", [snapshot(v)[0] for v in to_python(old)])))
    except RecordError:
        return False
