"""One rank's rows of each epoch: the core of `StreamingDataset`."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from shardfmt import options
from shardfmt.batch.cursor import Cursor, StepCursor
from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.format.versions import version_label
from shardfmt.plan.budget import Budget, split_batch_size
from shardfmt.plan.cluster import Cluster, Share
from shardfmt.plan.deal import Tail
from shardfmt.plan.history import Position
from shardfmt.plan.layouts import Layout, Pack
from shardfmt.plan.mix import Mix
from shardfmt.plan.planner import Order
from shardfmt.plan.windows import WINDOW_SIZE
from shardfmt.read.dataset import Dataset
from shardfmt.read.opening import open_reader
from shardfmt.storage import Location
from shardfmt.storage.cache import CacheOption
from shardfmt.torch.batches import BatchBuilder, refuse_batch_attention, with_asked_attention
from shardfmt.torch.groups import check_agreement
from shardfmt.torch.ranks import Ranks
from shardfmt.torch.row_iterator import RowIterator
from shardfmt.torch.transform import OnError, Transform


# Users get this class as `StreamingDataset`, a subclass in `integrations` with its docstring.
class RankDataset(IterableDataset[Any]):
    """One rank's share of a dataset, as a stream of rows.

    Every rank gets equally many rows, and every sample arrives once in an epoch. The ranks never
    talk to each other, so all must be given the same arguments. Data is shuffled a window at a
    time, which keeps reading fast and memory bounded, but is no uniform shuffle of the whole
    dataset.

    1. From the dataset's index, every rank computes the same list of rows.
    2. Each takes its own share of that list, and reads only the windows that hold those rows.
    3. The layout packs or pads the samples, and `transform` runs on each row.

    Hand it to a `StreamingDataLoader`, or to a torch `DataLoader` with the same `batch_size`.
    Trainer and TRL take it through `TrainerMixin`, and Accelerate through `AccelerateLoader`.

    Args:
        source: A dataset's folder or URL, an open `Dataset`, or a `Mix`.
        batch_size: The rows in one rank's batch, or a `Budget`. Under a budget, the dataset itself
            yields and counts whole batches, each a list of rows.
        split: The subfolder of `source` to read.
        version: The version to read; by default the newest. Name it if another may be published
            while the ranks start.
        layout: `Pack`, `Pad`, or None for plain samples.
        shuffle: Shuffle anew in each epoch.
        seed: Decides the shuffle, and the seeds of `seed_transform`.
        steps: Go by steps, and not by epochs: the run is this many full batches a rank, and passes
            over each source as often as it needs to. It counts the steps before a resume too.
        tail: How an epoch ends. "pad" ends with a short batch and "fill" with a full one, and both
            add filler to keep the ranks equal. "drop" drops the incomplete global batch.
        lanes: Set it to get the same global batches on any world size that divides it. It is the
            number of stretches of the epoch that are read side by side. By default there is one
            for each rank when shuffling, and otherwise one in all.
        rank: With `world_size`, this process's place. By default the process group's, or else what
            torchrun, MPI or Slurm has left in the environment.
        replication: Give this many adjacent ranks the same batches.
        data_parallel: The process group or `DeviceMesh` of the ranks that get different batches,
            such as `mesh["dp"]`. It replaces `rank`, `world_size` and `replication`. A whole mesh
            works too, if its dimensions have the usual names, such as dp_shard and tp. A dimension
            that joins both kinds, such as dp_shard_cp, is judged by the mesh that it came from.
        columns: Read only these columns.
        transform: A function that takes a row and returns what to use instead. It runs in the
            workers, so decode images and audio here.
        seed_transform: Seed the global generators of torch (on the CPU), NumPy and `random` before
            each call of `transform`, from `seed`, the epoch and the sample (with a layout, a `Mix`
            or `steps`, the row). Its results then do not depend on ranks, workers or resuming. A
            `StreamingDataLoader` does the same for each call of its `collate_fn`. The generators'
            states are put back afterwards.
        on_error: With "filler", a row on which `transform` raises is logged, counted and replaced
            by filler. Sixteen consecutive failures still raise.
        cache: Keeps downloads: a `Cache`, a folder, None for the default one, or False for none.
        window_size: How much data, before compression, is shuffled and packed together.
    """

    def __init__(
        self,
        source: Location | Dataset | Mix,
        *,
        batch_size: int | Budget,
        split: str | None = None,
        version: str | int | None = None,
        layout: Layout = None,
        shuffle: bool = False,
        seed: int = 0,
        steps: int | None = None,
        tail: Tail = "pad",
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        replication: int = 1,
        data_parallel: Any = None,
        columns: Iterable[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        seed_transform: bool = False,
        on_error: OnError = "raise",
        cache: CacheOption = None,
        window_size: int | str = WINDOW_SIZE,
    ) -> None:
        if isinstance(source, Dataset) and (split, version, cache) != (None, None, None):
            raise UsageError(
                "With an open Dataset, pass split, version and cache to shardfmt.open."
            )
        if isinstance(source, list | tuple | dict):
            raise UsageError("To stream several datasets, pass a shardfmt.Mix({dataset: weight}).")
        rows, budget = split_batch_size(batch_size)
        self._cluster = Cluster.of(rows, tail, lanes)
        self._ranks = Ranks.of(rank, world_size, replication, data_parallel)
        order = Order.of(shuffle, seed, window_size)
        mix = source if isinstance(source, Mix) else None
        comes_once = layout is None and mix is None and steps is None
        self._transform = Transform(
            transform, int(seed) if seed_transform else None, comes_once, on_error
        )
        readers = [
            each._reader if isinstance(each, Dataset) else open_reader(each, split, cache, version)
            for each in (source._sources if isinstance(source, Mix) else [source])
        ]
        self._pipeline = Pipeline(readers, mix, layout, order, columns, steps=steps, budget=budget)
        self._cursor = Cursor() if steps is None else StepCursor()
        self._has_warned = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the shuffle, of the passes that start from now on."""
        self._cursor.set_epoch(options.whole("epoch", epoch, 0))

    def plan(self) -> dict[str, Any]:
        """The counts and costs of an epoch or a run by steps, as in `shardfmt plan --json`.

        They are those of a run that starts with these options, whatever state a loader has loaded.
        """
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
            "steps": self._pipeline.steps,
        }
        check_agreement(settings, self._ranks.resolve(), self._ranks.replication, group)

    def __len__(self) -> int:
        """This rank's rows in every epoch, with filler, or in the whole run by steps."""
        return self._share(Position()).deal.rows_per_rank

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            "A StreamingDataset can only be iterated. For an index, use shardfmt.open, or as_map()."
        )

    def __iter__(self) -> Iterator[Any]:
        refuse_batch_attention(self._pipeline.layout)
        worker = get_worker_info()
        if self._pipeline.steps is not None and self._cursor.latest_epoch:
            raise UsageError(
                f"A run by steps has no epoch {self._cursor.latest_epoch}: it would repeat its "
                "batches. Go through the dataset once, and raise steps for a longer run."
            )
        share = self._share(Position(self._cursor.epoch_for_pass(worker is not None)))
        if worker is None or worker.id == 0:
            self._warn(share)
        if worker is not None:
            share = share.of_worker(worker.id, worker.num_workers)
        return RowIterator.of(self._row_lists, share, self._pipeline, self._share)

    def _saved(self, position: Position) -> dict[str, Any]:
        """The state for a position. It always records the cluster, so one place has one state."""
        has_history = bool(position.history.legs)
        return self._pipeline.save(position if has_history else self._share(position).start)

    def _share(self, position: Position) -> Share:
        """This rank's batches from `position` to the end of its epoch."""
        return self._cluster.share(self._pipeline.blend, position, *self._ranks.resolve())

    def _row_lists(self, share: Share) -> Generator[list[Any], None, None]:
        builder = BatchBuilder(self._pipeline, self._transform, None, by_rows=True)
        with closing(builder.batches(share)) as batches:
            for built, _ in batches:
                rows = self._with_attention(built)
                yield rows if self._pipeline.budget is None else [rows]

    def _with_attention(self, rows: list[Any]) -> list[Any]:
        """A batch's rows for someone else's collator, after which nothing can be added."""
        layout = self._pipeline.layout
        if isinstance(layout, Pack) and layout.attention:
            return [with_asked_attention(row, layout) for row in rows]
        return rows

    def _warn(self, share: Share) -> None:
        """Give the warnings about the ranks and the plan: once, and on rank 0."""
        if share.rank == 0 and not self._has_warned:
            self._has_warned = True
            if self._pipeline.steps is None:
                share = self._share(Position(share.epoch))
            for message in self._ranks.warnings() + self._pipeline.warnings(share):
                warnings.warn(message, stacklevel=4)  # The caller of the public class.
