"""One rank's rows of each epoch: the core of `StreamingDataset`."""

import copy
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NoReturn, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from shardfmt import options
from shardfmt.batch.cursor import Cursor
from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.format.versions import version_label
from shardfmt.plan.cluster import Cluster, Share
from shardfmt.plan.deal import Tail
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Order
from shardfmt.plan.state import Position
from shardfmt.plan.windows import WINDOW_SIZE
from shardfmt.read.dataset import Dataset
from shardfmt.read.opening import open_reader
from shardfmt.storage import Location
from shardfmt.storage.activity import Activity
from shardfmt.storage.cache import CacheOption
from shardfmt.torch.batches import refuse_batch_attention, with_asked_attention
from shardfmt.torch.groups import check_agreement
from shardfmt.torch.ranks import Ranks
from shardfmt.torch.row_iterator import RowIterator
from shardfmt.torch.transform import Place, Transform

_Self = TypeVar("_Self", bound="RankDataset")


# Users get this class as `StreamingDataset`, a subclass in `integrations` with its docstring.
class RankDataset(IterableDataset[Any]):
    """Yields this rank's rows. Every rank gets equally many, and every sample arrives once.

    Hand it to a `StreamingDataLoader`, or to a torch `DataLoader` with the same `batch_size`.
    Trainer and TRL take it through `TrainerMixin`, and Accelerate through `AccelerateLoader`.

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
        rank: With `world_size`, this process's place. By default the process group's, or else what
            torchrun, MPI or Slurm has left in the environment.
        replication: Give this many adjacent ranks the same batches.
        data_parallel: Instead of the last three, the process group or `DeviceMesh` of the ranks
            that get different batches, such as `mesh["dp"]`. Of a whole mesh, the dimensions named
            dp, ddp, fsdp, data, batch, replicate or shard (or dp_shard and so on) count, and ranks
            along tp, sp, cp and pp (or tensor_parallel and so on) get the same batches. A mesh
            whose names leave a doubt is refused.
        columns: Read only these columns.
        transform: Applied to each row, in the workers. Decode images and audio here.
        seed_transform: Seed the global generators of torch (on the CPU), NumPy and `random` before
            each call of `transform`, from `seed`, the epoch and the sample (with a layout or a
            `Mix`, the row). Its results then do not depend on ranks, workers or resuming. A
            `StreamingDataLoader` does the same for each call of its `collate_fn`. The generators'
            states are put back afterwards.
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
        data_parallel: Any = None,
        columns: Iterable[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        seed_transform: bool = False,
        cache: CacheOption = None,
        window_size: int | str = WINDOW_SIZE,
    ) -> None:
        if isinstance(source, Dataset) and (split, version, cache) != (None, None, None):
            raise UsageError(
                "With an open Dataset, pass split, version and cache to shardfmt.open."
            )
        self._cluster = Cluster.of(batch_size, tail, lanes)
        self._ranks = Ranks.of(rank, world_size, replication, data_parallel)
        order = Order.of(shuffle, seed, window_size)
        mix = source if isinstance(source, Mix) else None
        self._transform = Transform(
            transform, int(seed) if seed_transform else None, layout is None and mix is None
        )
        readers = [
            each._reader if isinstance(each, Dataset) else open_reader(each, split, cache, version)
            for each in (source._sources if isinstance(source, Mix) else [source])
        ]
        self._pipeline = Pipeline(readers, mix, layout, order, columns)
        self._cursor = Cursor()
        self._has_warned = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the shuffle, of the passes that start from now on."""
        self._cursor.set_epoch(options.whole("epoch", epoch, 0))

    def plan(self) -> dict[str, Any]:
        """An epoch's counts and costs on this cluster, as `shardfmt plan --json` gives them."""
        return self._pipeline.summary(self._share(self._cursor.start))

    def check_ranks(self, group: Any = None) -> None:
        """Raise on every rank, naming the difference, unless all were set up alike.

        This is a collective: every rank of the process group must call it.
        """
        settings = {
            "version": [version_label(r.number, r.manifest) for r in self._pipeline.readers],
            **vars(self._pipeline.identity),
            **vars(self._cluster),
            "ranks": self._ranks.resolve()[1],
            "epoch": self._cursor.epoch,
        }
        check_agreement(settings, self._ranks.resolve(), self._ranks.replication, group)

    def __len__(self) -> int:
        """This rank's rows in every epoch, with filler."""
        return self._share(Position()).deal.rows_per_rank

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            "A StreamingDataset can only be iterated. For an index, use shardfmt.open, or as_map()."
        )

    def __iter__(self) -> Iterator[Any]:
        refuse_batch_attention(self._pipeline.layout)
        worker = get_worker_info()
        share = self._share(Position(self._cursor.epoch_for_pass(worker is not None)))
        if worker is None or worker.id == 0:
            self._warn(share)
        if worker is not None:
            share = share.of_worker(worker.id, worker.num_workers)
        return RowIterator.of(self._row_lists, share, self._pipeline.identity)

    def _on(self: _Self, cluster: Cluster, ranks: Ranks) -> _Self:
        """The same data on another cluster, with an epoch of its own that starts as this one's."""
        other = copy.copy(self)
        other._cluster, other._ranks, other._cursor = cluster, ranks, Cursor()
        other._cursor.set_epoch(self._cursor.epoch)
        return other

    def _share(self, position: Position) -> Share:
        """This rank's batches from `position` to the end of its epoch."""
        return self._cluster.share(self._pipeline.blend, position, *self._ranks.resolve())

    def _row_lists(self, share: Share) -> Generator[list[Any], None, None]:
        with closing(self._pipeline.stream(share, Activity(), narrow=True)) as batches:
            for batch, place in zip(batches, self._transform.places(share), strict=False):
                yield self._rows_of(batch, place)

    def _rows_of(self, batch: Any, place: Place | None) -> list[Any]:
        """A batch's rows for someone else's collator, after which nothing can be added."""
        rows, layout = self._transform.rows(batch, place), self._pipeline.layout
        if isinstance(layout, Pack) and layout.attention:
            return [with_asked_attention(row, layout) for row in rows]
        return rows

    def _warn(self, share: Share) -> None:
        """Give the warnings about the ranks and the plan: once, and on rank 0."""
        if share.rank == 0 and not self._has_warned:
            self._has_warned = True
            whole_epoch = self._share(Position(share.epoch))
            for message in self._ranks.warnings() + self._pipeline.warnings(whole_epoch):
                warnings.warn(message, stacklevel=4)  # The caller of the public class.
