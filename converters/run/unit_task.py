"""The task that converts one unit to shards."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import xxhash

from shardfmt.converters.rerun.input_hash import hash_stretches
from shardfmt.converters.run import dedupe
from shardfmt.converters.run.results import Contribution, Result, Written
from shardfmt.converters.run.steps import Steps
from shardfmt.converters.run.tally import (
    DROPS,
    UNEMBEDDED,
    UNLABELLED,
    Example,
    Tally,
    labelled_tokens,
    lack_bytes,
)
from shardfmt.converters.run.task import Advance, Finish, Setup, Task
from shardfmt.converters.run.units import Growth, Unit
from shardfmt.converters.source import BadRow, Chunk
from shardfmt.errors import RecordError
from shardfmt.format import arrays, shard
from shardfmt.format.combine import logical_schema
from shardfmt.format.types import ID
from shardfmt.storage.store import Draft, Store
from shardfmt.write.samples import id_words, scattered
from shardfmt.write.shards import ShardWriter

TRAIN, VALIDATION = "train", "validation"


def unit_task(name: str, unit: Unit) -> Task:
    return Task(name, functools.partial(_convert, unit), unit.size)


def _convert(unit: Unit, setup: Setup, advance: Advance) -> Finish:
    return _UnitConversion(unit, setup, advance).run()


class _UnitConversion:
    """Reads a unit chunk by chunk, and takes each chunk through the steps into its splits' shards.

    If `map` makes the records much larger, it converts only the first few, counts the others, and
    notes in its result how to divide them among further tasks.
    """

    def __init__(self, unit: Unit, setup: Setup, advance: Advance) -> None:
        self._unit, self._setup, self._advance = unit, setup, advance
        self._sinks = {unit.split: _Sink(setup, unit.split)}
        if setup.options.validation and unit.split == TRAIN:
            self._sinks[VALIDATION] = _Sink(setup, VALIDATION)
        self._tally, self._bad_rows = self._sinks[unit.split].tally, _BadRows(setup.folder)
        self._growth = Growth(unit)
        self._columns: set[str] = set()
        self._mapped: set[str] = set()
        self._piece_lengths: list[int] = []
        self._first = 0
        """The number of the current chunk's first record."""
        self._stop = unit.records.stop if unit.records else None
        """The first record that is left to another task."""

    def run(self) -> Finish:
        with ExitStack() as stack:
            stack.enter_context(closing(self._bad_rows))
            for sink in self._sinks.values():
                stack.enter_context(sink.writer)
            for chunk, before, after in self._chunks():
                if self._unit.records is None:  # A slice's unit has done this already.
                    self._set_aside(chunk.bad)
                    for finding, place, times in chunk.findings:
                        self._tally.add(finding, times, functools.partial(str, place))
                self._convert(chunk, before, after)
            bad_rows = self._bad_rows.publish()
        contributions = {split: sink.contribution() for split, sink in self._sinks.items()}
        contributions[self._unit.split].bad_rows = bad_rows
        content = hash_stretches(self._unit.stretches)
        result = Result(contributions, content, self._columns, self._mapped)
        if self._growth.calls_for_slices and self._stop is not None:
            result.cuts = self._growth.cuts(self._stop, self._first)
            result.piece_lengths = self._piece_lengths
        return functools.partial(self._finish, result)

    def _finish(self, result: Result) -> list[bytes]:
        for sink in self._sinks.values():
            sink.writer.uploads.wait()
        if not self._setup.options.deduplicate:
            return [result.encode()]
        ids = [each for sink in self._sinks.values() for each in sink.ids]
        return [result.encode(), *dedupe.in_slots(ids)]

    def _chunks(self) -> Iterator[tuple[Chunk, float, float]]:
        """Each with the share of the unit that lies before it, and before the next."""
        total, passed, wanted = self._unit.size or 1, 0.0, self._unit.records
        for piece, size in self._unit.pieces:
            first, done = self._first, 0.0
            for chunk in piece.read():
                yield chunk, (passed + size * done) / total, (passed + size * chunk.done) / total
                self._first, done = self._first + len(chunk.records), chunk.done
                if wanted and self._first >= wanted.stop:
                    return
            self._piece_lengths.append(self._first - first)
            passed += size

    def _convert(self, chunk: Chunk, before: float, after: float) -> None:
        first, count, wanted = self._first, len(chunk.records), self._unit.records
        start = max(0, wanted.start - first) if wanted else 0
        stop = count if self._stop is None else min(count, self._stop - first)
        if start >= stop and self._stop is not None:
            return

        def example(row: int) -> Example:
            return first + row if self._unit.starts_mid_source else chunk.place(row)

        steps = Steps(self._setup.options, self._setup.tokenizing, chunk)
        # Not `nbytes`, which crashes on some unions.
        size = arrays.value_sizes(chunk.records).sum() if self._setup.options.map else 0
        record_size = float(size) / max(1, count)
        for rows, mapped_size in steps.run(start, stop, functools.partial(self._write, example)):
            if wanted:
                self._advance((first + rows.stop - wanted.start) / len(wanted))
            else:
                self._advance(before + (after - before) * rows.stop / max(1, count))
            self._growth.add(len(rows), len(rows) * record_size, mapped_size)
            if self._growth.calls_for_slices:
                self._stop = first + rows.stop
                break
        self._columns |= steps.columns
        self._mapped |= steps.mapped
        self._set_aside(steps.bad[row] for row in sorted(steps.bad))
        for finding, found in steps.findings().items():
            self._tally.add(finding, len(found), functools.partial(example, min(found)))

    def _set_aside(self, rows: Iterable[BadRow]) -> None:
        if bad := list(rows):
            self._bad_rows.add(bad)
            self._tally.add(DROPS["bad_rows"], len(bad), lambda: bad[0].place)

    def _write(
        self, example: Callable[[int], Example], samples: pa.StructArray, rows: arrays.Ints
    ) -> None:
        if len(self._sinks) == 1:
            return self._sinks[self._unit.split].add(samples, self._first, rows, example)
        # A sample that is refused must be so before either split has taken its neighbours.
        if (sizes := arrays.value_sizes(samples)).max(initial=0) > shard.MAX_SAMPLE_SIZE:
            raise RecordError(shard.TOO_LARGE, int(sizes.argmax()))
        bound = np.uint64(int((self._setup.options.validation or 0) * 2**64))
        is_held_out = scattered(*id_words(samples.field(ID))) < bound
        for split, chosen in ((TRAIN, ~is_held_out), (VALIDATION, is_held_out)):
            its_samples = samples.filter(arrays.from_numpy(chosen))
            self._sinks[split].add(its_samples, self._first, rows[chosen], example)


class _Sink:
    """Takes what a unit adds to one dataset."""

    def __init__(self, setup: Setup, split: str) -> None:
        self.tally = Tally()
        self.ids: list[arrays.Array] = []
        self._shards: list[Written] = []
        self.writer = ShardWriter(
            setup.targets[split],
            setup.options.shard_size,
            lambda each: self._shards.append(Written.of(each)),
            setup.options.compression,
        )
        self._split = list(setup.targets).index(split) if setup.options.deduplicate else None
        self._token_columns = setup.token_columns
        self._samples = 0
        self._trained: int | None = 0

    def add(
        self,
        samples: pa.StructArray,
        first: int,
        rows: arrays.Ints,
        example: Callable[[int], Example],
    ) -> None:
        """The samples were these `rows` of the chunk that starts with the unit's record `first`."""
        self.writer.add(samples)
        if not len(samples):
            return
        if self._split is not None:
            ids = samples.field(ID)
            self.ids.append(dedupe.noted(ids, self._split, self._samples, first + rows))
        self._samples += len(samples)
        lacking = rows[lack_bytes(samples)]
        self.tally.add(UNEMBEDDED, len(lacking), lambda: example(int(lacking[0])))
        if (labelled := labelled_tokens(samples, self._token_columns)) is None:
            self._trained = None
            return
        counts, has_none = labelled
        if self._trained is not None:
            self._trained += int(counts.sum())
        self.tally.add(UNLABELLED, int(has_none.sum()), lambda: example(int(rows[has_none][0])))

    def contribution(self) -> Contribution:
        kind = self.writer.kind
        schemas = pa.schema(kind), logical_schema(kind, [each.entry for each in self._shards])
        given, logical = (schema.serialize().to_pybytes() for schema in schemas)
        return Contribution(given, logical, self._shards, self.tally.counts(), self._trained)


class _BadRows:
    """The rows that a unit sets aside. They go to a file at once, since every row may be bad."""

    def __init__(self, folder: Store) -> None:
        self._folder, self._name = folder, xxhash.xxh3_128()
        self._draft: Draft | None = None

    def add(self, rows: list[BadRow]) -> None:
        lines = "".join(json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in rows)
        data = lines.encode(errors="backslashreplace")
        self._draft = self._draft or self._folder.draft()
        self._draft.write(data)
        self._name.update(data)

    def publish(self) -> str | None:
        if self._draft is None:
            return None
        if upload := self._draft.publish(name := f"{self._name.hexdigest()}.jsonl"):
            upload.result()
        return name

    def close(self) -> None:
        if self._draft:
            self._draft.discard()
