"""Removing the samples whose id an earlier sample has, in three rounds of tasks.

Each unit is converted as usual, and leaves its ids sorted into slots. Each task of the second round
reads some slots of all units, about a million ids, and notes the repeats. In the third, a unit that
has any writes its shards again without them. No record is made twice, so random ones are safe.

A worker holds 26 bytes for each sample of its unit.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardfmt.converters.run.results import Contribution, Written, read_result, read_sections
from shardfmt.converters.run.tally import DROPS, UNLABELLED, Example, Tally, labelled_tokens
from shardfmt.converters.run.task import Advance, Finish, Setup, Task
from shardfmt.converters.run.units import Unit
from shardfmt.format import arrays
from shardfmt.format.manifest import Manifest, stored_type
from shardfmt.read import large
from shardfmt.read.reader import Reader
from shardfmt.read.samples import as_struct
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store
from shardfmt.write.samples import id_words, scattered
from shardfmt.write.shards import ShardWriter
from shardfmt.write.target import Target

_SLOTS = 1024
_SLOT_WIDTH = np.uint64(2**64 // _SLOTS)
_SAMPLE = np.dtype(
    [("high", "<u8"), ("low", "<u8"), ("split", "<u2"), ("sample", "<u4"), ("record", "<u4")]
)
_BYTES_A_TASK = 2**20 * _SAMPLE.itemsize


def noted(ids: pa.Array, split: int, first: int, records: arrays.Ints) -> arrays.Array:
    """The ids of the samples that a unit adds to a split, from its sample `first` on.

    `records` are the numbers in the unit of the records that they were made from.
    """
    notes = np.empty(len(ids), _SAMPLE)
    notes["high"], notes["low"] = id_words(ids)
    notes["split"], notes["record"] = split, records
    notes["sample"] = np.arange(first, first + len(ids))
    return notes


def in_slots(notes: Sequence[arrays.Array]) -> list[bytes]:
    joined = np.concatenate([np.empty(0, _SAMPLE), *notes])
    return _grouped(joined, scattered(joined["high"], joined["low"]) // _SLOT_WIDTH, _SLOTS)


def search_tasks(result_sizes: Mapping[str, int]) -> list[Task]:
    """The second round, given the bytes that each unit's task left."""
    count = min(_SLOTS, sum(result_sizes.values()) // _BYTES_A_TASK + 1)
    ranges = pairwise(_SLOTS * number // count for number in range(count + 1))
    return [
        Task(f"search-{number}", functools.partial(_search, list(result_sizes), slots))
        for number, slots in enumerate(ranges)
    ]


def rewrite_tasks(units: Mapping[str, Unit], searches: Sequence[Task]) -> list[Task]:
    """The third round: a task for each unit, whose result takes the place of the unit's own."""
    names = [search.name for search in searches]
    tasks = []
    for number, (name, unit) in enumerate(units.items()):
        generator = unit.name if unit.is_generated else None
        rewrite = functools.partial(_rewrite, name, number, names, generator)
        tasks.append(Task(f"kept-{number}", rewrite))
    return tasks


def _search(units: Sequence[str], slots: tuple[int, int], setup: Setup, _: Advance) -> Finish:
    """For each unit, the samples in these slots that are not the first with their id."""
    folder = setup.folder

    def read(unit: str) -> arrays.Array:
        return np.frombuffer(read_sections(folder, unit, slots[0] + 1, slots[1] + 1), _SAMPLE)

    parts = list(map_ahead(read, units, folder.is_remote))
    owners = np.repeat(np.arange(len(units), dtype=np.uint32), list(map(len, parts)))
    samples = np.concatenate(parts)
    keys = [samples[name] for name in ("high", "low", "split")]
    order = np.lexsort(keys)  # It is stable, so the first of equal ids stays first.
    is_repeat = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    repeats = order[1:][is_repeat]
    return lambda: _grouped(samples[repeats], owners[repeats], len(units))


def _rewrite(
    unit: str, number: int, searches: Sequence[str], generator: str | None, setup: Setup, _: Advance
) -> Finish:
    """`generator` names the code that made the unit's records, which cannot be read again."""
    folder, result = setup.folder, read_result(setup.folder, unit)
    found = map_ahead(
        lambda search: read_sections(folder, search, number, number + 1), searches, folder.is_remote
    )
    repeats = np.frombuffer(b"".join(found), _SAMPLE)
    for index, (split, target) in enumerate(setup.targets.items()):
        if len(ours := repeats[repeats["split"] == index]):
            first = ours[ours["record"].argmin()]
            example: Example = int(first["record"])
            if generator:
                example = f"{generator}, the id {first['high']:016x}{first['low']:016x}"
            _remove(ours["sample"], example, result.contributions[split], target, setup)
    return lambda: [result.encode()]


def _remove(
    samples: arrays.Array, example: Example, old: Contribution, target: Target, setup: Setup
) -> None:
    """Write a contribution's shards again without these samples, and correct its counts."""
    is_kept = np.ones(sum(shard.entry.samples for shard in old.shards), bool)
    is_kept[samples] = False
    tally = Tally(old.counts)
    tally.add(DROPS["duplicates"], len(samples), lambda: example)
    shards: list[Written] = []
    shard_size, compression = setup.options.shard_size, setup.options.compression
    writer = ShardWriter(target, shard_size, lambda s: shards.append(Written.of(s)), compression)
    with writer:
        for block in (b for shard in old.shards for b in _blocks(target.store, shard)):
            kept, is_kept = is_kept[: len(block)], is_kept[len(block) :]
            writer.add(block.filter(arrays.from_numpy(kept)))
            if not kept.all() and (labelled := labelled_tokens(block, setup.token_columns)):
                lost, unlabelled = (int(each[~kept].sum()) for each in labelled)
                old.trained = None if old.trained is None else old.trained - lost
                tally.add(UNLABELLED, -unlabelled, lambda: example)
    writer.uploads.wait()
    old.shards, old.counts = shards, tally.counts()


def _blocks(store: Store, shard: Written) -> Iterator[pa.StructArray]:
    """The samples of a shard that no manifest names yet, block by block."""
    entry, kind = shard.entry, stored_type([shard.entry])
    schema = pa.schema(kind).serialize().to_pybytes()
    alone = Manifest(
        fingerprint=entry.content, schema=schema, lists={}, runs=[], lengths=[], shards=[entry]
    )
    reader = Reader(store, 0, alone, None)
    reader.run_table = shard.decoded().runs
    with_id = pa.struct(reader.shard_schemas[entry.schema])
    for run, data in enumerate(reader.fetch_runs(range(entry.runs))):
        for block in large.with_values(reader, reader.decode(reader.runs, run, data)).to_batches():
            yield as_struct(block, with_id)


def _grouped(samples: arrays.Array, groups: arrays.Array, count: int) -> list[bytes]:
    ordered = samples[np.argsort(groups, kind="stable")]
    cuts = arrays.offsets_of(np.bincount(groups.astype(np.int64), minlength=count))
    return [ordered[start:stop].tobytes() for start, stop in pairwise(cuts.tolist())]
