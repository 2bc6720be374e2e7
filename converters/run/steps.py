"""What is done to records between reading and writing, and to those for which it fails."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardfmt.converters.findings import Finding
from shardfmt.converters.options import Options, Record
from shardfmt.converters.run.schema import with_types
from shardfmt.converters.run.tally import DROPS
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.converters.tokens.nulls import without_filling
from shardfmt.converters.tokens.tokenize import Tokenizing
from shardfmt.converters.user_code import explained
from shardfmt.errors import InputError, RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.from_python import from_records, from_values
from shardfmt.format.ids import content_ids
from shardfmt.format.label_columns import PADDING, STATING, USUAL_TOKENS
from shardfmt.format.to_python import to_python
from shardfmt.format.trained import stating_columns
from shardfmt.format.types import ID, ID_TEXT, ID_TYPE, INDEX
from shardfmt.write.samples import with_ids
from shardfmt.write.snapshot import snapshot

# Once `map` has returned this many bytes, they are written before it gets the next record.
_MAPPED_SIZE = 8 * 2**20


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
Write = Callable[[pa.StructArray, arrays.Ints], None]
"""Takes finished samples and their rows in the chunk. It may raise `RecordError`."""


class Passed(NamedTuple):
    """Some adjacent rows that have been written, dropped or set aside."""

    rows: range
    mapped_size: int
    """The bytes that `map` returned for them."""


class Steps:
    """Takes the records of one chunk through ids, filter, map, columns, schema and the tokeniser.

    Each step works on a whole batch, for speed. If one fails and bad rows are skipped, the batch is
    cut until the bad row is alone, and the others go on in their order.
    """

    def __init__(self, options: Options, tokenizing: Tokenizing | None, chunk: Chunk) -> None:
        self.bad: dict[int, BadRow] = {}
        """The rows that were set aside."""
        self.columns: set[str] = set()
        """Those that there were to select from, or to give a type."""
        self.mapped: set[str] = set()
        """The columns in which `map` has changed a value."""
        self._noted: dict[Finding, set[int]] = defaultdict(set)
        self._options, self._tokenizing, self._chunk = options, tokenizing, chunk

    def run(self, start: int, stop: int, write: Write) -> Iterator[Passed]:
        """Convert these rows, a few MiB at a time. The caller may stop after any that it gets."""

        def written(batch: _Batch) -> _Batch:
            write(batch.samples, batch.rows)
            return batch

        chunk, after_map = self._chunk, [*self._after_map(), written]
        whole = _Batch(chunk.records, np.arange(len(chunk.records)), chunk.originals)
        for identified in self._guarded(self._with_ids, whole.cut(start, stop)):
            for batch, passed in self._filtered_and_mapped(identified):
                batches = [batch]
                for step in after_map:
                    batches = [done for each in batches for done in self._guarded(step, each)]
                yield passed

    def findings(self) -> dict[Finding, set[int]]:
        """The rows that each finding is about. Of a row that was set aside, only that is said."""
        noted = {finding: rows - self.bad.keys() for finding, rows in self._noted.items()}
        return {key: rows for key, rows in noted.items() if rows}

    def _after_map(self) -> Iterator[_Step]:
        options, tokenizing = self._options, self._tokenizing
        fields, made = options.schema or (), tokenizing.made if tokenizing else set()
        if options.map:
            yield self._rebuilt
        if options.columns is not None or fields:
            yield self._note_columns
        if options.columns is not None:
            read = tokenizing.read if tokenizing else []
            yield _on_samples(_selected, [*options.columns, *read])
        if typed := tuple(field for field in fields if field.name not in made):
            yield _on_samples(with_types, typed)
        if tokenizing:
            yield lambda batch: self._tokenized(tokenizing, batch)
        elif options.declared_tokens != (None, None):
            yield _on_samples(_checked_for_tokens)
        if tokenizing and options.columns is not None:
            yield _on_samples(
                _without, {*tokenizing.read} - {*tokenizing.consumed, *options.columns}
            )
        if typed := tuple(field for field in fields if field.name in made):
            yield _on_samples(with_types, typed)

    def _guarded(self, step: _Step, batch: _Batch) -> Iterator[_Batch]:
        """A step stops at its first bad row. Halving the rest bounds how often a row is tried."""
        count = len(batch.rows)
        try:
            yield step(batch)
            return
        except InputError as error:
            row, reason = error.row if isinstance(error, RecordError) else 0, str(error)
            if not (count and isinstance(error, RecordError)):
                place = self._chunk.place(int(batch.rows[0]) if count else 0)
                raise InputError(f"{place}: {error}") from None
        if count == 1 or not self._options.skip_bad_rows:
            self._reject(int(batch.rows[row]), reason)
            return
        for start, stop in pairwise(sorted({0, row, row + 1, count // 2, count})):
            yield from self._guarded(step, batch.cut(start, stop))

    def _reject(self, row: int, reason: str, cause: Exception | None = None) -> None:
        place = self._chunk.place(row)
        if not self._options.skip_bad_rows:
            raise InputError(f"{place}: {reason}") from cause
        (record,) = to_python(self._chunk.records[row : row + 1])
        self.bad[row] = BadRow(place, reason, json.dumps(record, ensure_ascii=False, default=repr))

    def _with_ids(self, batch: _Batch) -> _Batch:
        """A source may use our reserved names for data of its own, if a later step removes that."""
        records, options = batch.samples, self._options
        try:
            return replace(batch, samples=with_ids(records, options.id_fields))
        except RecordError as error:
            fields = arrays.split_struct(records)
            if not fields.keys() & {ID, INDEX}:
                raise
            fields[ID] = _ids_among(fields.get(ID, pa.nulls(len(records))), content_ids(records))
            samples = with_ids(arrays.join_struct(fields, len(records)), options.id_fields)
            if options.map is None and not self._drops_reserved_names:
                raise RecordError(
                    f"{error} --map (map=) can do that, and --columns (columns=) can leave it out.",
                    error.row,
                ) from None
            return replace(batch, samples=samples)

    @property
    def _drops_reserved_names(self) -> bool:
        return self._options.columns is not None and not {ID, INDEX} & {*self._options.columns}

    def _filtered_and_mapped(self, batch: _Batch) -> Iterator[tuple[_Batch, Passed]]:
        first = int(batch.rows[0]) if len(batch.rows) else 0
        rows, has_map = range(first, first + len(batch.rows)), self._options.map is not None
        if not (rows and (has_map or self._options.filter)):
            yield batch, Passed(rows, 0)
            return
        records = batch.originals or to_python(self._chunk.records[rows.start : rows.stop])
        keeps_originals = has_map or batch.originals is not None
        places, kept, filled, start = [], [], 0, first
        for row, record in zip(rows, records, strict=True):
            if outcome := self._call_functions(record, row):
                places.append(row - first)
                kept.append(outcome[0])
                filled += outcome[1]
            if filled >= _MAPPED_SIZE or row + 1 == rows.stop:
                chosen = batch.chosen(places, kept if keeps_originals else None)
                yield chosen, Passed(range(start, row + 1), filled)
                places, kept, filled, start = [], [], 0, row + 1

    def _call_functions(self, record: Record, row: int) -> tuple[Record, int] | None:
        """The record to go on with and the size of what `map` made; None if it is dropped."""
        keep, change, option = self._options.filter, self._options.map, "filter"
        if change:
            # `map` may put large values into the record, and the chunk must not keep them alive.
            original, record = record, dict(record)
            original.clear()
        try:
            if keep and not keep(record):
                self._noted[DROPS["filtered"]].add(row)
                return None
            option = "map"
            return _checked(change(record)) if change else (record, 0)
        except RecordError as error:
            self._reject(row, f"after map, {error}")
        except SystemExit as error:  # It asks to stop, so it is no bad row.
            place = self._chunk.place(row)
            raise InputError(f"{place}: {option} raised {explained(error)}") from error
        except Exception as error:  # The user's own.
            self._reject(row, f"{option} raised {explained(error)}", error)
        return None

    def _rebuilt(self, batch: _Batch) -> _Batch:
        """Mapped records as samples, with their sources' ids unless `map` gave them others."""
        old = arrays.split_struct(batch.samples)
        fields = arrays.split_struct(from_records(list(batch.originals or ())))
        for name in fields.keys() & old.keys() - {ID}:
            # A column that came through unchanged keeps its type, such as float32.
            if fields[name].type != old[name].type and _same_values(old[name], fields[name]):
                fields[name] = old[name]
            elif not fields[name].equals(old[name]):
                self.mapped.add(name)
        for name in _lost_statements(old, fields):
            self._note_left_out(batch, name, "map")
        if self._options.id_fields is not None or ID not in fields or fields[ID].null_count:
            fields[ID] = old[ID]
        elif self._drops_reserved_names:
            fields[ID] = _ids_among(fields[ID], old[ID])
        return replace(batch, samples=with_ids(arrays.join_struct(fields, len(batch.rows)), None))

    def _tokenized(self, tokenizing: Tokenizing, batch: _Batch) -> _Batch:
        def note(finding: Finding, row: int) -> None:
            self._noted[finding].add(int(batch.rows[row]))

        originals = batch.originals
        if originals is not None and self._chunk.originals is None:
            # `map` was given Arrow's values, which have a null for each key that a value lacks.
            originals = [
                {name: without_filling(record[name]) for name in tokenizing.read if name in record}
                for record in originals
            ]
        return replace(batch, samples=tokenizing.apply(batch.samples, originals, note))

    def _note_columns(self, batch: _Batch) -> _Batch:
        names, kept = [field.name for field in batch.samples.type], self._options.columns
        self.columns.update(names)
        if kept is not None and set(USUAL_TOKENS).intersection(names, kept):
            for name in set(STATING).intersection(names).difference(kept):
                self._note_left_out(batch, name, "columns")
        return batch

    def _note_left_out(self, batch: _Batch, name: str, option: str) -> None:
        """Note the rows that have a list of labels, or the like, which an option leaves out."""
        if types.is_list((values := batch.samples.field(name)).type):
            rows = batch.rows[~arrays.null_mask(values)]
            self._noted[_labels_left_out(name, option)].update(rows.tolist())


def _checked_for_tokens(samples: pa.StructArray) -> pa.StructArray:
    """An end or pad token for records without tokens means that the tokeniser was forgotten."""
    items = [field.type.value_type for field in samples.type if types.is_list(field.type)]
    if len(samples) and not any(pa.types.is_integer(i) or pa.types.is_null(i) for i in items):
        raise UsageError(
            "The end and pad tokens apply only when tokenising, or to a column of token ids, and "
            "the records have none. Pass --tokenizer (tokenizer=) too, or leave them out."
        )
    return samples


def _lost_statements(old: Mapping[str, pa.Array], new: Mapping[str, pa.Array]) -> Iterator[str]:
    """The labels and masks of tokens that are still there, if nothing has taken their place."""
    for tokens in (name for name in old if name in new and types.is_number_list(old[name].type)):
        stating = [name for name, role in stating_columns(tokens).items() if role != PADDING]
        if new.keys().isdisjoint(stating):
            yield from (name for name in stating if name in old)


def _labels_left_out(name: str, option: str) -> Finding:
    return Finding(
        f"with {name!r}, which --{option} ({option}=) leaves out",
        "It says what to train on. Without it, all the tokens are trained on, as one sequence.",
    )


def _on_samples(change: Callable[..., Any], *arguments: Any) -> _Step:
    return lambda batch: replace(batch, samples=change(batch.samples, *arguments))


def _selected(samples: pa.StructArray, names: list[str]) -> pa.StructArray:
    fields = arrays.split_struct(samples)
    return arrays.join_struct({n: fields[n] for n in (ID, *names) if n in fields}, len(samples))


def _without(samples: pa.StructArray, names: set[str]) -> pa.StructArray:
    return _selected(samples, [field.name for field in samples.type if field.name not in names])


def _checked(record: Any) -> tuple[Record, int]:
    if not isinstance(record, Mapping):
        raise RecordError(
            f"the record is of type {type(record).__name__}, but must be a dict. "
            "Return the new record, and leave dropping to filter."
        )
    return snapshot(record)


def _ids_among(values: pa.Array, others: pa.Array) -> pa.Array:
    """The values that are ids of ours, and the id in `others` for each that is not."""

    def choose(value: Any, other: bytes) -> bytes:
        if isinstance(value, str) and ID_TEXT.fullmatch(value):
            return bytes.fromhex(value)
        return value if isinstance(value, bytes) and len(value) == len(other) else other

    return pa.array(list(map(choose, to_python(values), others.to_pylist())), ID_TYPE)


def _same_values(old: pa.Array, new: pa.Array) -> bool:
    try:
        return bool(new.equals(from_values("", [snapshot(v)[0] for v in to_python(old)])))
    except RecordError:
        return False
