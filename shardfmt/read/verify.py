"""Checking every byte of a dataset."""

import functools
from collections.abc import Callable, Iterator

import xxhash

from shardfmt.errors import DamageError
from shardfmt.format.manifest import Shard
from shardfmt.format.versions import read_manifest
from shardfmt.read.reader import Reader
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store


def find_damage(reader: Reader, progress: Callable[[int, int], None]) -> Iterator[DamageError]:
    """An error for each damaged file. `progress` is told the bytes done and the bytes in all."""
    store, shards = reader.store, reader.manifest.shards
    checks: list[tuple[Callable[[], object], int]] = [
        *((functools.partial(read_manifest, store, n), 0) for n in range(1, reader.number)),
        *((functools.partial(reader.index, name), 0) for name in reader.manifest.indexes()),
        *((functools.partial(_check_shard, store, shard), shard.size) for shard in shards),
    ]
    done, total = 0, sum(shard.size for shard in shards)
    faults = map_ahead(_fault, (check for check, _ in checks), store.is_remote)
    for fault, (_, size) in zip(faults, checks, strict=True):
        if fault:
            yield fault
        progress(done := done + size, total)


def _fault(check: Callable[[], object]) -> DamageError | None:
    try:
        check()
    except DamageError as error:
        return error
    return None


def _check_shard(store: Store, shard: Shard) -> None:
    """Needs no index file, so that damage to one does not hide damage to a shard."""
    if not store.exists(shard.file):
        raise store.damage(shard.file, "is missing")
    if (size := store.size(shard.file)) != shard.size:
        raise store.damage(shard.file, f"has {size:,} bytes instead of {shard.size:,}")

    def check() -> None:
        whole = xxhash.xxh3_128()
        with store.open(shard.file) as file:
            while data := file.read(8 * 2**20):
                whole.update(data)
        if whole.hexdigest() != shard.name:
            raise store.damage(shard.file, "is damaged: it does not match its checksum")

    store.rereading(shard.file, check)
