"""Removing the samples whose id an earlier sample has, in three rounds of tasks.

Each unit is converted as usual, and leaves its ids sorted into slots. Each task of the second round
reads some slots of all units, about a million ids, and notes the repeats. In the third, a unit that
has any writes its shards again without them. No source is read twice, so random records are safe.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardfmt.converters.run.results import Share, Written, read_sections
from shardfmt.format import arrays
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Shard
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store
from shardfmt.write.samples import id_words, scattered
from shardfmt.write.shards import ShardWriter
from shardfmt.write.target import Target

_SLOTS = 1024
_SLOT_WIDTH = np.uint64(2**64 // _SLOTS)
_SAMPLE = np.dtype([("high", "<u8"), ("low", "<u8"), ("split", "<u2"), ("place", "<u4")])
_BYTES_A_TASK = 2**20 * _SAMPLE.itemsize


def noted(ids: pa.Array, split: int, first: int) -> arrays.Array:
    """The ids of the samples that a unit adds to a split, from its sample `first` on."""
    notes = np.empty(len(ids), _SAMPLE)
    notes["high"], notes["low"] = id_words(ids)
    notes["split"], notes["place"] = split, np.arange(first, first + len(ids))
    return notes


def in_slots(notes: Sequence[arrays.Array]) -> list[bytes]:
    joined = np.concatenate([np.empty(0, _SAMPLE), *notes])
    return _grouped(joined, scattered(joined["high"], joined["low"]) // _SLOT_WIDTH, _SLOTS)


def slot_ranges(size: int) -> list[tuple[int, int]]:
    """The slots for each task of the second round, given the bytes that the first one left."""
    count = min(_SLOTS, size // _BYTES_A_TASK + 1)
    return list(pairwise(_SLOTS * number // count for number in range(count + 1)))


def find_repeats(folder: Store, units: Sequence[str], slots: tuple[int, int]) -> list[bytes]:
    """For each unit, the samples in these slots that are not the first with their id."""

    def read(unit: str) -> arrays.Array:
        return np.frombuffer(read_sections(folder, unit, slots[0] + 1, slots[1] + 1), _SAMPLE)

    parts = list(map_ahead(read, units, folder.is_remote))
    owners = np.repeat(np.arange(len(units), dtype=np.uint32), list(map(len, parts)))
    samples = np.concatenate(parts)
    keys = [samples[name] for name in ("high", "low", "split")]
    order = np.lexsort(keys)  # It is stable, so the first of equal ids stays first.
    is_repeat = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    repeats = order[1:][is_repeat]
    return _grouped(samples[repeats], owners[repeats], len(units))


def repeats_in(folder: Store, searches: Sequence[str], unit: int) -> arrays.Array:
    found = map_ahead(
        lambda task: read_sections(folder, task, unit, unit + 1), searches, folder.is_remote
    )
    return np.frombuffer(b"".join(found), _SAMPLE)


def without(share: Share, places: arrays.Array, target: Target, shard_size: int) -> Share:
    """`share` without the samples at these places."""
    if not len(places):
        return share
    is_kept = np.ones(sum(shard.entry.samples for shard in share.shards), bool)
    is_kept[places] = False
    shards: list[Written] = []
    with ShardWriter(target, shard_size, lambda each: shards.append(Written.of(each))) as writer:
        for block in (b for shard in share.shards for b in _blocks(target.store, shard.entry)):
            kept, is_kept = is_kept[: len(block)], is_kept[len(block) :]
            writer.add(block.to_struct_array().filter(arrays.from_numpy(kept)))
    writer.uploads.wait()
    return Share(share.schema, shards, share.dropped | {"duplicates": len(places)}, share.bad_rows)


def _blocks(store: Store, shard: Shard) -> Iterator[pa.RecordBatch]:
    data = store.read_checked(shard.file, lambda data: digest(data) == shard.name)
    yield from pa.ipc.open_stream(pa.CompressedInputStream(pa.BufferReader(data), "zstd"))


def _grouped(samples: arrays.Array, groups: arrays.Array, count: int) -> list[bytes]:
    ordered = samples[np.argsort(groups, kind="stable")]
    cuts = arrays.offsets_of(np.bincount(groups.astype(np.int64), minlength=count))
    return [ordered[start:stop].tobytes() for start, stop in pairwise(cuts.tolist())]
