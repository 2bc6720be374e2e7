"""Cutting sources into units of work, and converting one unit to shards."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import xxhash

from shardfmt.converters.formats.generators import Generated
from shardfmt.converters.rerun.recipe import Stretch, hash_stretches
from shardfmt.converters.run import dedupe as duplicates
from shardfmt.converters.run.results import Result, Share, Written
from shardfmt.converters.run.steps import Passage, Steps
from shardfmt.converters.source import BadRow, Inputs, Piece, Source
from shardfmt.errors import RecordError
from shardfmt.format import arrays, shard
from shardfmt.format.combine import logical_schema
from shardfmt.format.types import ID
from shardfmt.storage.store import Draft, Store
from shardfmt.write.samples import id_words, scattered
from shardfmt.write.shards import ShardWriter
from shardfmt.write.target import Target

# A unit ends its last shard, so small units make small shards, and large ones leave cores idle.
_SMALLEST_UNIT, _LARGEST_UNIT, _UNITS = 8 * 2**20, 256 * 2**20, 128

TRAIN, VALIDATION = "train", "validation"

Advance = Callable[[float], None]
"""Is told how many more bytes of input are done."""
Finish = Callable[[], Sequence[bytes]]
"""Waits for a task's uploads, and gives the sections of its result."""


@dataclass(frozen=True)
class Unit:
    split: str
    pieces: list[tuple[Piece, float]]
    """Each with its size in bytes."""
    stretches: Sequence[Stretch]
    """Its share of hashing the input, which lies about where its pieces do."""

    @property
    def size(self) -> float:
        return sum(size for _, size in self.pieces)


def cut_units(inputs: Inputs, stretches: Sequence[Stretch]) -> list[Unit]:
    """The cuts depend on the sources alone, so any number of workers makes the same shards."""
    cut = [(split, pieces) for split, sources in inputs.items() for pieces in _cut(sources)]
    ends = [len(stretches) * number // len(cut) for number in range(len(cut) + 1)]
    return [Unit(*each, stretches[ends[n] : ends[n + 1]]) for n, each in enumerate(cut)]


def _cut(sources: list[Source]) -> Iterator[list[tuple[Piece, float]]]:
    total = sum(source.size for source in sources)
    target = min(_LARGEST_UNIT, max(_SMALLEST_UNIT, total // _UNITS))
    unit: list[tuple[Piece, float]] = []
    filled = 0.0
    for source in sources:
        is_cut = isinstance(source, Generated)
        pieces = source.split(source.size if is_cut else max(1, -(-source.size // target)))
        for piece in pieces:
            size = source.size / len(pieces)
            if unit and (is_cut or filled + size > target):
                yield unit
                unit, filled = [], 0
            unit.append((piece, size))
            filled += size
    yield unit


@dataclass(frozen=True)
class Task:
    """Converts any unit. Running it twice writes the same files again."""

    folder: Store
    """Where results go."""
    targets: dict[str, Target]
    """By split."""
    shard_size: int
    steps: Steps
    validation: float | None
    deduplicate: bool

    def convert(self, unit: Unit, advance: Advance) -> Finish:
        names = [unit.split, *([VALIDATION] if self.validation and unit.split == TRAIN else [])]
        sinks = {name: _Sink(self, name) for name in names}
        bad, filtered, columns = _BadRows(self.folder), 0, set[str]()
        with ExitStack() as stack:
            stack.callback(bad.discard)
            for sink in sinks.values():
                stack.enter_context(sink.writer)
            for piece, size in unit.pieces:
                done = 0.0
                for chunk in piece.read():
                    passage = Passage(self.steps, chunk)
                    passage.run(lambda samples: self._write(samples, list(sinks.values())))
                    bad.add(passage.bad)
                    filtered, columns = filtered + passage.filtered, columns | passage.columns
                    advance(size * (chunk.done - done))
                    done = chunk.done
                advance(size * (1 - done))
            bad_rows = bad.publish()
        shares = {name: sink.share() for name, sink in sinks.items()}
        shares[unit.split].dropped = +Counter(bad_rows=bad.count, filtered=filtered)
        shares[unit.split].bad_rows = bad_rows
        result = Result(unit.pieces[0][0].name, shares, hash_stretches(unit.stretches), columns)

        def finish() -> list[bytes]:
            for sink in sinks.values():
                sink.writer.uploads.wait()
            ids = [notes for sink in sinks.values() for notes in sink.ids]
            return [result.encode(), *(duplicates.in_slots(ids) if self.deduplicate else ())]

        return finish

    def _write(self, samples: pa.StructArray, sinks: list["_Sink"]) -> None:
        if len(sinks) == 1:
            return sinks[0].add(samples)
        # A sample that is refused must be so before either split has taken its neighbours.
        if (sizes := arrays.value_sizes(samples)).max(initial=0) > shard.MAX_SAMPLE_SIZE:
            raise RecordError(shard.TOO_LARGE, int(sizes.argmax()))
        bound = np.uint64(int((self.validation or 0) * 2**64))
        is_held_out = scattered(*id_words(samples.field(ID))) < bound
        for sink, chosen in zip(sinks, (~is_held_out, is_held_out), strict=True):
            sink.add(samples.filter(arrays.from_numpy(chosen)))


class _Sink:
    """Takes what a unit adds to one dataset."""

    def __init__(self, task: Task, split: str) -> None:
        self.ids: list[arrays.Array] = []
        self._shards: list[Written] = []
        self.writer = ShardWriter(
            task.targets[split], task.shard_size, lambda each: self._shards.append(Written.of(each))
        )
        self._split = list(task.targets).index(split) if task.deduplicate else None
        self._count = 0

    def add(self, samples: pa.StructArray) -> None:
        self.writer.add(samples)
        if self._split is not None:
            self.ids.append(duplicates.noted(samples.field(ID), self._split, self._count))
        self._count += len(samples)

    def share(self) -> Share:
        kind = self.writer.kind
        schemas = pa.schema(kind), logical_schema(kind, [each.entry for each in self._shards])
        given, logical = (schema.serialize().to_pybytes() for schema in schemas)
        return Share(given, self._shards, logical=logical)


class _BadRows:
    """Goes to a file at once, since every row may be bad."""

    def __init__(self, folder: Store) -> None:
        self.count = 0
        self._folder, self._name = folder, xxhash.xxh3_128()
        self._draft: Draft | None = None

    def add(self, rows: Sequence[BadRow]) -> None:
        if rows:
            lines = "".join(json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in rows)
            data = lines.encode(errors="backslashreplace")
            self._draft = self._draft or self._folder.draft()
            self._draft.write(data)
            self._name.update(data)
            self.count += len(rows)

    def publish(self) -> str | None:
        if self._draft is None:
            return None
        if upload := self._draft.publish(name := f"{self._name.hexdigest()}.jsonl"):
            upload.result()
        return name

    def discard(self) -> None:
        if self._draft:
            self._draft.discard()
