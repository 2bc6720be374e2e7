"""`merge`: one dataset from several, by copying their shards as they are."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import closing
from itertools import islice

from shardfmt.errors import UsageError
from shardfmt.format import history
from shardfmt.format.combine import combine
from shardfmt.format.manifest import File
from shardfmt.read.dataset import Dataset
from shardfmt.read.dataset import open as open_dataset
from shardfmt.read.opening import open_reader
from shardfmt.read.reader import Reader
from shardfmt.read.verify import checked_parts
from shardfmt.storage import Location, open_store
from shardfmt.storage.store import Store
from shardfmt.storage.upload import Uploads
from shardfmt.write.intent import Intent
from shardfmt.write.output import Output
from shardfmt.write.target import Target


def merge(
    sources: Iterable[Location | Dataset],
    out: Location,
    *,
    version: str | int | None = None,
    append: bool = False,
    overwrite: bool = False,
) -> Dataset:
    """Join datasets end to end by copying their shards, and open the result.

    Nothing is decoded, but every byte is checked. With one source, it makes a copy.

    Args:
        sources: Folders, URLs or open datasets, in order. They must have the same tokeniser.
        out: The new dataset's folder or URL.
        version: Add a version of this name, and keep the others.
        append: Put the newest version's samples before these.
        overwrite: Replace the dataset once the new one is whole; with `version`, only that name.
    """
    listed = [sources] if isinstance(sources, str | os.PathLike | Dataset) else sources
    readers = list(map(_whole_reader, listed))
    if not readers:
        raise UsageError("There are no datasets to merge.")
    whole = combine(
        {f"{r.store.location} (number {n})": r.manifest for n, r in enumerate(readers, 1)}
    )
    if len(readers) > 1:  # No call of `convert` gives this.
        whole.made_with.pop(history.KEY, None)
    output = Output(open_store(out), Intent.of(version, append, overwrite))
    with output.aborting_on_error():
        for reader in readers:
            _copy(reader, output.target)
        output.commit(whole)
    return open_dataset(out, version=version)


def _whole_reader(source: Location | Dataset) -> Reader:
    if not isinstance(source, Dataset):
        return open_reader(source)
    if source._is_view:
        raise UsageError(
            "merge copies whole shards, so it cannot take a selection or a join of "
            f"{source._reader.store.location}.\nWrite those samples with convert(view, out)."
        )
    return source._reader


def _copy(reader: Reader, target: Target) -> None:
    for name in reader.manifest.index_files():
        target.put(name, reader.files.whole(name))
    uploads = Uploads()
    # Runs are checked, and cover every byte.
    with closing(reader.fetch_runs(range(len(reader.runs)))) as fetched:
        for shard in reader.manifest.shards:
            own, *large = shard.files()
            uploads.add(_copied(islice(fetched, shard.runs), own, target))
            for file in large:
                copy = functools.partial(_copied_whole, reader.store, file, target)
                uploads.add(reader.store.rereading(file.path, copy))
    uploads.wait()


def _copied_whole(store: Store, file: File, target: Target) -> Future[object] | None:
    return _copied(checked_parts(store, file), file, target)


def _copied(parts: Iterable[bytes], file: File, target: Target) -> Future[object] | None:
    draft = target.draft()
    try:
        for part in parts:
            draft.write(part)
        return target.publish(draft, file.path)
    except BaseException:
        draft.discard()
        raise
