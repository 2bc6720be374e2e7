"""`open` and `Dataset`: random access."""

import functools
import operator
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, overload

import pyarrow as pa

from shardfmt import options
from shardfmt.format import arrays
from shardfmt.format.types import ID
from shardfmt.format.versions import version_label
from shardfmt.plan.cluster import without_replicas
from shardfmt.plan.lanes import lane_starts
from shardfmt.read.blocks import Blocks
from shardfmt.read.column import read_column
from shardfmt.read.ids import IdIndex, id_bytes
from shardfmt.read.opening import open_reader
from shardfmt.read.reader import Reader
from shardfmt.read.samples import Sample, as_struct, hex_ids, sample_type, to_samples
from shardfmt.storage import Location
from shardfmt.storage.cache import CacheOption

_KEPT_BYTES = 16 * 2**20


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
    """The samples of a dataset, by position. Get one from `shardfmt.open`.

    A sample is a dict of the columns, `__id__` and `__index__`.
    """

    def __init__(self, _reader: Reader) -> None:
        self._reader = _reader
        self._kind = sample_type(_reader, _reader.schema.names)
        self._blocks = Blocks(_reader, _KEPT_BYTES)

    @property
    def schema(self) -> pa.Schema:
        """The columns and their types."""
        return self._reader.schema

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on where or how well it is compressed."""
        return self._reader.manifest.fingerprint

    @property
    def version(self) -> str:
        """What to pass as `version` to open this one again."""
        return version_label(self._reader.number, self._reader.manifest)

    def __len__(self) -> int:
        return len(self._reader)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.take([index])[0]

    def take(self, indices: Iterable[int]) -> list[Sample]:
        """The samples at these positions, in this order. Each block is read once."""
        wanted = [self._position(index) for index in indices]
        samples: dict[int, Sample] = {}
        for places, table in self._blocks.pick(wanted):
            found = to_samples(table, [wanted[place] for place in places], self._kind)
            samples.update(zip(places, found, strict=True))
        return [samples[place] for place in range(len(wanted))]

    __getitems__ = take  # torch's DataLoader looks for this name.

    def find(self, id: str) -> Sample | None:
        """The first sample with this `__id__`, or None.

        The first call reads the whole dataset, and keeps 24 bytes a sample for the later ones.
        """
        wanted = id_bytes(id)
        position = self._ids.first(wanted)
        return None if position is None else self[position]

    def __iter__(self) -> Iterator[Sample]:
        first = 0
        for block in self._all_blocks():
            indices = list(range(first, first + len(block)))
            yield from to_samples(pa.Table.from_batches([block]), indices, self._kind)
            first += len(block)

    def to_arrow(self, *, columns: Iterable[str] | None = None, ids: bool = False) -> pa.Table:
        """The whole dataset, or some columns, in memory. With `ids`, a column `__id__` too."""
        fields = [self.schema.field(name) for name in self._reader.chosen_columns(columns)]
        schema = pa.schema([*fields, (ID, pa.string())] if ids else fields)
        batches = []
        for block in self._all_blocks():
            held = arrays.split_struct(as_struct(block, pa.struct(fields)))
            if ids:
                held[ID] = pa.array(hex_ids(block[ID]))
            batches.append(pa.RecordBatch.from_struct_array(arrays.join_struct(held, len(block))))
        return pa.Table.from_batches(batches, schema)

    def column(self, name: str, *, rank: int = 0, world_size: int = 1) -> arrays.Array:
        """One rank's contiguous slice of a column, `__id__` or `__index__`, as one NumPy array.

        Vectors of one length give a matrix. Text and other values give an array of objects.
        """
        rank, ranks = without_replicas(
            options.whole("rank", rank, 0), options.whole("world_size", world_size), 1
        )
        start, stop = lane_starts(len(self), ranks)[rank : rank + 2].tolist()
        return read_column(self._reader, name, range(start, stop))

    def __repr__(self) -> str:
        location, names = self._reader.store.location, self.schema.names
        return f"<shardfmt.Dataset {location!r}: {len(self):,} samples, columns {names}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._reader,)

    @functools.cached_property
    def _ids(self) -> IdIndex:
        return IdIndex(self._all_blocks(), len(self))

    def _position(self, index: int) -> int:
        try:
            return range(len(self))[operator.index(index)]
        except IndexError:
            raise IndexError(f"There is no sample {index}: there are {len(self):,}.") from None
        except TypeError:
            raise TypeError(
                f"A sample is found by its position, not by {index!r:.60}. "
                "Use take() for several samples, find() for an id, and to_arrow() for columns."
            ) from None

    def _all_blocks(self) -> Iterator[pa.RecordBatch]:
        runs = self._reader.runs
        with closing(self._reader.fetch_runs(range(len(runs)))) as fetched:
            for run, data in enumerate(fetched):
                yield from self._reader.decode(runs, run, data).to_batches()
