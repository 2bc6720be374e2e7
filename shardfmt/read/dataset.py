"""`open` and `Dataset`: random access."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format import arrays
from shardfmt.format.types import ID
from shardfmt.format.versions import version_label
from shardfmt.plan.cluster import without_replicas
from shardfmt.plan.lanes import lane_starts
from shardfmt.read import views
from shardfmt.read.blocks import Blocks
from shardfmt.read.column import read_column
from shardfmt.read.ids import IdIndex, IdSet, id_bytes, positions_of
from shardfmt.read.join import JoinedReader, content_of
from shardfmt.read.late import Unread, completed
from shardfmt.read.opening import open_reader
from shardfmt.read.reader import Reader
from shardfmt.read.recent import Recent
from shardfmt.read.samples import Sample, sample_type, to_samples, with_text_ids
from shardfmt.read.scan import count, scan, scan_stored
from shardfmt.storage import Location
from shardfmt.storage.cache import CacheOption

_KEPT_BYTES = 16 * 2**20
_MOST_INDEXED = 50_000_000  # Their index takes 1.2 GB.


def open(
    path: Location,
    *,
    split: str | None = None,
    version: str | int | None = None,
    timeout: float = 0,
    cache: CacheOption = None,
) -> "Dataset":
    """Open the dataset in the folder or at the URL `path`, or in its subfolder `split`.

    Args:
        version: By default the newest. The result stays on the version that it opened.
        timeout: Wait this many seconds for the dataset or version to appear.
        cache: Keeps downloads: a `Cache`, a folder, None for the default one, or False for none.
    """
    return Dataset(open_reader(path, split, cache, version, timeout))


class Dataset:
    """A stored dataset, whose samples can be read by position. Get one from `shardfmt.open`.

    Reading one sample decodes its whole block, and the last 16 MiB of blocks stay in memory. So
    iterate, or use `take` for many positions. For training, use a `StreamingDataset`.

    A sample is a dict of the columns, `__id__` and `__index__`. `select`, `exclude` and `join` give
    views, which are datasets too. A view counts positions from 0 among its own samples, but their
    `__index__` stays the stored position.
    """

    def __init__(self, _reader: Reader) -> None:
        self._reader = _reader
        self._kept = Recent[pa.Table](_KEPT_BYTES)
        self._access: dict[tuple[str, ...] | None, tuple[Blocks, pa.StructType]] = {}

    @property
    def schema(self) -> pa.Schema:
        """The columns and their types."""
        return self._reader.schema

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on where or how well it is compressed."""
        return content_of(self._reader)

    @property
    def version(self) -> str:
        """What to pass as `version` to open this one again, or the one that this is a view of."""
        return version_label(self._reader.number, self._reader.manifest)

    def __len__(self) -> int:
        return count(self._reader)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.take([index])[0]

    def take(self, indices: Iterable[int], *, columns: Iterable[str] | None = None) -> list[Sample]:
        """The samples at these positions, in this order, with all columns or only some.

        Each block is read once, and from a remote store many are read at a time.
        """
        wanted, selection = self._positions(indices), self._reader.selection
        return self._stored(selection.positions(wanted) if selection else wanted, columns)

    __getitems__ = take  # torch's DataLoader looks for this name.

    def find(self, id: str) -> Sample | None:
        """The first sample with this `__id__`, or None.

        The first call reads all ids. Of up to 50 million samples it keeps 24 bytes each, for the
        later calls.
        """
        wanted = id_bytes(id)
        if len(self) <= _MOST_INDEXED:
            position = self._ids.first(wanted)
            return None if position is None else self[position]
        found = filter(len, positions_of(self._reader, IdSet([id])))
        return next((self._stored(indices[:1], None)[0] for indices in found), None)

    def select(self, where: Any) -> "Dataset":
        """A view of some samples, in their stored order. Nothing is rewritten.

        Args:
            where: A boolean for each sample, or positions, or a `pyarrow.compute` expression such
                as `pc.field("score") > 0.5`. An expression reads only the columns that it names.
        """
        return Dataset(views.select(self._reader, where))

    def exclude(self, ids: Iterable[str]) -> "Dataset":
        """A view without any sample that has one of these ids. Unknown ids are passed over."""
        return Dataset(views.exclude(self._reader, ids))

    def join(self, other: "Dataset", *, columns: Iterable[str] | None = None) -> "Dataset":
        """A view with the columns of `other`, or some, beside these. Nothing is rewritten.

        Both must have the same ids in the same order.
        """
        if not isinstance(other, Dataset):
            raise UsageError(f"join() takes a Dataset from shardfmt.open, not {other!r:.60}.")
        return Dataset(views.join(self._reader, other._reader, columns))

    def __iter__(self) -> Iterator[Sample]:
        names = self._reader.chosen_columns(None)
        kind = sample_type(self._reader, names)
        for indices, table in scan_stored(self._reader, names):
            unread = Unread.among(self._reader, table, kind, np.arange(len(table)))
            yield from completed(to_samples(table, indices.tolist(), kind), unread)

    def to_arrow(self, *, columns: Iterable[str] | None = None, ids: bool = False) -> pa.Table:
        """The whole dataset, or some columns, in memory. With `ids`, a column `__id__` too."""
        names = self._reader.chosen_columns(columns)
        fields = [self.schema.field(name) for name in names]
        schema = pa.schema([*fields, (ID, pa.string())] if ids else fields)
        batches = []
        for _, table in scan(self._reader, names):
            batches += (with_text_ids(table) if ids else table.select(names)).to_batches()
        return pa.Table.from_batches(batches, schema)

    def column(self, name: str, *, rank: int = 0, world_size: int = 1) -> arrays.Array:
        """One rank's contiguous slice of a column, `__id__` or `__index__`, as one NumPy array.

        Vectors of one length give a matrix. Text and other values give an array of objects.
        Nulls among numbers, and tensors of unlike shapes, are refused; `to_arrow` gives those.
        """
        rank, ranks = without_replicas(
            options.whole("rank", rank, 0), options.whole("world_size", world_size), 1
        )
        start, stop = lane_starts(len(self), ranks)[rank : rank + 2].tolist()
        return read_column(self._reader, name, range(start, stop))

    def __repr__(self) -> str:
        location, names = self._reader.store.location, self.schema.names
        stored = f" of {len(self._reader):,}" if self._reader.selection else ""
        return f"<shardfmt.Dataset {location!r}: {len(self):,}{stored} samples, columns {names}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._reader,)

    @property
    def _is_view(self) -> bool:
        return self._reader.selection is not None or isinstance(self._reader, JoinedReader)

    @functools.cached_property
    def _ids(self) -> IdIndex:
        return IdIndex(self._reader)

    def _positions(self, indices: Iterable[int]) -> arrays.Ints:
        positions, found = range(len(self)), []
        for index in indices.tolist() if hasattr(indices, "tolist") else indices:
            if isinstance(index, bool):
                raise TypeError(
                    f"A sample is found by its position, not by {index}. For a mask, use select()."
                )
            try:
                found.append(positions[operator.index(index)])
            except IndexError:
                raise IndexError(f"There is no sample {index}: there are {len(self):,}.") from None
            except TypeError:
                raise TypeError(
                    f"A sample is found by its position, not by {index!r:.60}. "
                    "Use take() for several samples, find() for an id, and to_arrow() for columns."
                ) from None
        return np.array(found, np.int64)

    def _stored(self, indices: arrays.Ints, columns: Iterable[str] | None) -> list[Sample]:
        """The samples at these stored positions."""
        names = None if columns is None else self._reader.chosen_columns(columns)
        if names not in self._access:
            kind = sample_type(self._reader, self._reader.chosen_columns(names))
            self._access[names] = Blocks(self._reader.only(names), self._kept), kind
        blocks, kind = self._access[names]
        samples, order, unread = list[Sample](), list[int](), list[Unread]()
        for places, table in blocks.pick(indices):
            unread += Unread.among(self._reader, table, kind, len(samples) + np.arange(len(table)))
            samples += to_samples(table, indices[places].tolist(), kind)
            order += places.tolist()
        by_place = dict(zip(order, completed(samples, unread), strict=True))
        return [by_place[place] for place in range(len(order))]
