"""`merge`: one dataset from several, by copying their shards as they are."""

import os
from collections.abc import Iterable
from contextlib import closing

from shardfmt.errors import UsageError
from shardfmt.format import history
from shardfmt.format.combine import combine
from shardfmt.format.manifest import index_file
from shardfmt.read.dataset import Dataset
from shardfmt.read.dataset import open as open_dataset
from shardfmt.read.opening import open_reader
from shardfmt.read.reader import Reader
from shardfmt.storage import Location, open_store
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
    """Join datasets in this order, without decoding them, and open the result.

    The other arguments are those of `Writer`.
    """
    listed = [sources] if isinstance(sources, str | os.PathLike | Dataset) else sources
    readers = [s._reader if isinstance(s, Dataset) else open_reader(s) for s in listed]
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


def _copy(reader: Reader, target: Target) -> None:
    for name in reader.manifest.indexes():
        target.put(index_file(name), reader.index_bytes(name))
    uploads = Uploads()
    # Runs are checked, and cover every byte.
    with closing(reader.fetch_runs(range(len(reader.runs)))) as fetched:
        for shard in reader.manifest.shards:
            draft = target.draft()
            try:
                for _ in range(shard.runs):
                    draft.write(next(fetched))
                upload = target.publish(draft, shard.file)
            except BaseException:
                draft.discard()
                raise
            uploads.add(upload)
    uploads.wait()
