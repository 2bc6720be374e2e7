"""`StreamingDataset`: one rank's rows of each epoch."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.plan.cluster import Cluster, Share
from shardfmt.plan.deal import Tail
from shardfmt.plan.layouts import Layout
from shardfmt.plan.planner import Order
from shardfmt.plan.state import Position
from shardfmt.plan.summary import cost_warning, summarise
from shardfmt.plan.windows import WINDOW_SIZE
from shardfmt.read.dataset import Dataset
from shardfmt.read.feed import Feed
from shardfmt.read.reader import open_reader
from shardfmt.read.stream import stream_batches
from shardfmt.storage import Location
from shardfmt.storage.activity import Activity
from shardfmt.storage.cache import CacheOption
from shardfmt.stream.collate import to_rows
from shardfmt.stream.epoch import SharedEpoch
from shardfmt.stream.ranks import Ranks


class StreamingDataset(IterableDataset[Any]):
    """Yields this rank's rows. Every rank gets equally many, and every sample arrives once.

    Hand it to a `StreamingDataLoader`, or to a torch `DataLoader` with the same `batch_size`.

    Args:
        source: A dataset's folder or URL, or an open `Dataset`.
        batch_size: The rows in one rank's batch.
        split: The subfolder of `source` to read.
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
        source: Location | Dataset,
        *,
        batch_size: int,
        split: str | None = None,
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
        if isinstance(source, Dataset) and (split, cache) != (None, None):
            raise UsageError("With an open Dataset, pass split and cache to shardfmt.open instead.")
        self._cluster = Cluster.of(batch_size, tail, lanes)
        self._ranks = Ranks(rank, world_size, replication)
        self._transform = transform
        order = Order.of(shuffle, seed, window_size)
        reader = (
            source._reader if isinstance(source, Dataset) else open_reader(source, split, cache)
        )
        self._feed = Feed(reader, layout, order, columns)
        self._epoch = SharedEpoch()
        self._has_warned = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the shuffle, of the passes that start from now on."""
        self._epoch.set(options.whole("epoch", epoch, 0))

    def plan(self) -> dict[str, Any]:
        """An epoch's counts and costs on this cluster, as `shardfmt plan --json` gives them."""
        return summarise(self._feed.plan, self._share(Position(self._epoch.value)))

    def __len__(self) -> int:
        """This rank's rows in every epoch, with filler."""
        return self._share(Position()).deal.rows_per_rank

    def __iter__(self) -> Iterator[Any]:
        share = self._share(Position(self._epoch.for_pass()))
        worker = get_worker_info()
        if worker is None or worker.id == 0:
            self._warn_of_costs(share)
        if worker is not None:
            share = share.of_worker(worker.id, worker.num_workers)
        return self._all_rows(stream_batches(self._feed, share, Activity(), narrow=True))

    def _share(self, position: Position) -> Share:
        return self._cluster.share(self._feed.plan, position, *self._ranks.resolve())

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
                "ranks unequal batches. Filter the data when you convert it."
            )
        return changed

    def _warn_of_costs(self, share: Share) -> None:
        if share.rank == 0 and not self._has_warned:
            self._has_warned = True
            if message := cost_warning(self._feed.plan, self._share(Position(share.epoch))):
                warnings.warn(message, stacklevel=3)
