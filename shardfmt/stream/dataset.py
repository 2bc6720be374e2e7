"""`StreamingDataset`: one rank's rows of each epoch."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.versions import version_label
from shardfmt.plan.cluster import Cluster, Share
from shardfmt.plan.deal import Tail
from shardfmt.plan.layouts import Layout
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Order
from shardfmt.plan.state import Position
from shardfmt.plan.summary import warning
from shardfmt.plan.windows import WINDOW_SIZE
from shardfmt.read.dataset import Dataset
from shardfmt.read.feed import Feed
from shardfmt.read.opening import open_reader
from shardfmt.read.stream import stream_batches
from shardfmt.storage import Location
from shardfmt.storage.activity import Activity
from shardfmt.storage.cache import CacheOption
from shardfmt.stream.agreement import check_agreement
from shardfmt.stream.collate import to_rows
from shardfmt.stream.epoch import SharedEpoch
from shardfmt.stream.ranks import Ranks


class StreamingDataset(IterableDataset[Any]):
    """Yields this rank's rows. Every rank gets equally many, and every sample arrives once.

    Hand it to a `StreamingDataLoader`, or to a torch `DataLoader` with the same `batch_size`.

    Args:
        source: A dataset's folder or URL, an open `Dataset`, or a `Mix`.
        batch_size: The rows in one rank's batch.
        split: The subfolder of `source` to read.
        version: By default the newest. Name it if one may be published while ranks start.
        layout: `Pack`, `Pad`, or None for plain samples.
        shuffle: Shuffle anew in each epoch, as `seed` decides. It must be the same on all ranks.
        tail: How an epoch ends: "pad" with a short batch, "fill" with a full one, both made even
            with filler, or "drop" without the rows that make no whole global batch.
        lanes: How many stretches of the epoch are read side by side. By default one a rank when
            shuffling, and else one. Fix it to get the same global batches on any world size.
        rank: With `world_size`, this process's place. By default the process group's, or else the
            environment's.
        replication: Give this many adjacent ranks the same batches.
        columns: Read only these columns.
        transform: Applied to each row, in the workers.
        cache: Keeps downloads: a `Cache`, a folder, None for the default one, or False for none.
        window_size: How much data, before compression, is shuffled and packed together.
    """

    def __init__(
        self,
        source: Location | Dataset | Mix,
        *,
        batch_size: int,
        split: str | None = None,
        version: str | int | None = None,
        layout: Layout = None,
        shuffle: bool = False,
        seed: int = 0,
        tail: Tail = "pad",
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        replication: int = 1,
        columns: Iterable[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        cache: CacheOption = None,
        window_size: int | str = WINDOW_SIZE,
    ) -> None:
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of a row, not {transform!r}.")
        if isinstance(source, Dataset) and (split, version, cache) != (None, None, None):
            raise UsageError(
                "With an open Dataset, pass split, version and cache to shardfmt.open."
            )
        self._cluster = Cluster.of(batch_size, tail, lanes)
        self._ranks = Ranks(rank, world_size, replication)
        self._transform = transform
        order = Order.of(shuffle, seed, window_size)
        mix = source if isinstance(source, Mix) else None
        readers = [
            each._reader if isinstance(each, Dataset) else open_reader(each, split, cache, version)
            for each in (source._sources if isinstance(source, Mix) else [source])
        ]
        self._feed = Feed(readers, mix, layout, order, columns)
        self._epoch = SharedEpoch()
        self._has_warned = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the shuffle, of the passes that start from now on."""
        self._epoch.set(options.whole("epoch", epoch, 0))

    def plan(self) -> dict[str, Any]:
        """An epoch's counts and costs on this cluster, as `shardfmt plan --json` gives them."""
        return self._feed.summary(self._share(Position(self._epoch.value)))

    def check_ranks(self, group: Any = None) -> None:
        """Raise on every rank, naming the difference, unless all were set up alike.

        This is a collective: every rank of the process group must call it.
        """
        settings = {
            "version": [
                version_label(s.reader.number, s.reader.manifest) for s in self._feed.sources
            ],
            **vars(self._feed.identity),
            **vars(self._cluster),
            "ranks": self._ranks.resolve()[1],
            "epoch": self._epoch.value,
        }
        check_agreement(settings, self._ranks.resolve(), self._ranks.replication, group)

    def __len__(self) -> int:
        """This rank's rows in every epoch, with filler."""
        return self._share(Position()).deal.rows_per_rank

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError("A StreamingDataset can only be iterated. For an index, use shardfmt.open.")

    def __iter__(self) -> Iterator[Any]:
        share = self._share(Position(self._epoch.for_pass()))
        worker = get_worker_info()
        if worker is None or worker.id == 0:
            self._warn(share)
        if worker is not None:
            share = share.of_worker(worker.id, worker.num_workers)
        return self._all_rows(stream_batches(self._feed, share, Activity(), narrow=True))

    def _share(self, position: Position) -> Share:
        return self._cluster.share(self._feed.blend, position, *self._ranks.resolve())

    def _all_rows(self, batches: Generator[Any, None, None]) -> Iterator[Any]:
        with closing(batches):
            for batch in batches:
                yield from self._rows(batch)

    def _rows(self, batch: Any) -> list[Any]:
        rows = batch if isinstance(batch, list) else to_rows(batch)
        if self._transform is None:
            return rows
        try:
            changed = [self._transform(row) for row in rows]
        except StopIteration as error:  # It would end this rank's epoch early, without a word.
            raise RuntimeError("transform raised StopIteration.") from error
        if any(row is None for row in changed):
            raise UsageError(
                "transform returned None. It must return the row: leaving rows out would give "
                "ranks unequal batches. Write the samples that you want with a Writer."
            )
        return changed

    def _warn(self, share: Share) -> None:
        if share.rank == 0 and not self._has_warned:
            self._has_warned = True
            if message := warning(self._feed.blend, self._share(Position(share.epoch))):
                warnings.warn(message, stacklevel=3)
