"""Checking every byte of a dataset."""

import functools
from collections import deque
from collections.abc import Callable, Iterator

import xxhash

from shardfmt.errors import DamageError
from shardfmt.format.manifest import File, blocks_file, digest_of
from shardfmt.format.versions import read_manifest
from shardfmt.read.reader import Reader
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store


def find_damage(reader: Reader, progress: Callable[[int, int], None]) -> Iterator[DamageError]:
    """An error for each damaged file. `progress` is told the bytes done and the bytes in all."""
    store, manifest = reader.store, reader.manifest
    files = [File(blocks_file(file.name), file.size) for file in manifest.blocks]
    files += [file for shard in manifest.shards for file in shard.files()]
    checks: list[tuple[Callable[[], object], int]] = [
        *((functools.partial(read_manifest, store, n), 0) for n in range(1, reader.number)),
        *((functools.partial(reader.index, name), 0) for name in manifest.indexes()),
        *((functools.partial(_check_file, store, file), file.size) for file in files),
    ]
    done, total = 0, sum(file.size for file in files)
    faults = map_ahead(_fault, (check for check, _ in checks), store.is_remote)
    for fault, (_, size) in zip(faults, checks, strict=True):
        if fault:
            yield fault
        progress(done := done + size, total)


def checked_parts(store: Store, file: File) -> Iterator[bytes]:
    """A file that is named by its digest, in parts. If it is damaged, that is raised at its end."""
    if not store.exists(file.path):
        raise store.damage(file.path, "is missing")
    if (size := store.size(file.path)) != file.size:
        raise store.damage(file.path, f"has {size:,} bytes instead of {file.size:,}")
    whole = xxhash.xxh3_128()
    with store.open(file.path) as opened:
        while data := opened.read(8 * 2**20):
            whole.update(data)
            yield data
    if whole.hexdigest() != digest_of(file.path):
        raise store.damage(file.path, "is damaged: it does not match its checksum")


def _fault(check: Callable[[], object]) -> DamageError | None:
    try:
        check()
    except DamageError as error:
        return error
    return None


def _check_file(store: Store, file: File) -> None:
    """Needs no index file, so that damage to one does not hide damage to a shard."""
    store.rereading(file.path, lambda: deque(checked_parts(store, file), maxlen=0))
