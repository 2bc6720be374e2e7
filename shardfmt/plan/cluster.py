"""Sharing an epoch among ranks and workers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Flags, Ints
from shardfmt.plan.blend import Blend
from shardfmt.plan.deal import Deal, Tail
from shardfmt.plan.history import MAX_LANES, Position, Stint
from shardfmt.plan.lanes import Lanes
from shardfmt.plan.stints import dealing, place_of, with_stint


@dataclass(frozen=True)
class Share:
    """One rank's batches, from some place to the end of the epoch or of the run by steps.

    `of_worker` narrows it to every `stride`-th step from `first`, for a loader whose workers each
    read for themselves.
    """

    epoch: int
    lanes: Lanes
    deal: Deal
    rank: int
    run: Position
    """A place with the run's history, which ends with this share's leg and cluster."""
    step: int
    """The steps that the run has done before this share's first."""
    first: int = 0
    stride: int = 1

    @property
    def start(self) -> Position:
        return self._position(self.lanes.taken)

    def of_worker(self, first: int, stride: int) -> "Share":
        return replace(self, first=first, stride=stride)

    def position_after(self, steps: int) -> Position:
        """Where the whole cluster stands once each rank has done this many steps."""
        return self._position(int(self.deal.taken(np.array(steps))))

    def steps(self, rows: int) -> Iterator[Ints]:
        """The steps, in groups of about `rows` rows. The first are smaller, to start sooner."""
        start, count, most = self.first, 1, max(1, rows // self.deal.batch_size)
        while start < self.deal.steps:
            stop = start + count * self.stride
            yield np.arange(start, min(stop, self.deal.steps), self.stride)
            start, count = stop, min(most, count * 16)

    def rows(self, steps: Ints) -> tuple[Ints, Flags]:
        """The position in the epoch of each row of these steps' batches, and which are filler."""
        turns, filler = self.deal.turns(self.rank, steps)
        return self.lanes.positions(turns), filler

    def following(self, blend: Blend) -> "Share | None":
        """The rank's whole share of the next epoch. A run by steps has none."""
        if blend.steps is not None:
            return None
        cluster = Cluster(self.deal.batch_size, self.deal.tail, self.lanes.count)
        return cluster.share(blend, self.run.at_epoch(self.epoch + 1), self.rank, self.deal.ranks)

    def _position(self, taken: int) -> Position:
        return Position(self.epoch, self.lanes.progress(taken), self.run.history, self.run.earlier)


@dataclass(frozen=True)
class Cluster:
    """The options that share rows out among ranks. A resumed run may change them freely."""

    batch_size: int
    tail: Tail
    lanes: int | None

    @classmethod
    def of(cls, batch_size: int, tail: str, lanes: int | None) -> "Cluster":
        """Check a user's arguments, and make a cluster of them."""
        options.choice("tail", tail, ["pad", "fill", "drop"])
        if lanes is not None and (lanes := options.whole("lanes", lanes)) > MAX_LANES:
            raise UsageError(f"lanes is {lanes:,}, but may be at most {MAX_LANES:,}.")
        return cls(options.whole("batch_size", batch_size), cast(Tail, tail), lanes)

    def share(self, blend: Blend, position: Position, rank: int, ranks: int) -> Share:
        """A rank's share of what is left of an epoch, or of a run by steps."""
        count, size = self.lanes or (ranks if blend.order.shuffle else 1), ranks * self.batch_size
        position = blend.on_cluster(position, count, size)
        legs, place = position.history.legs, (position.epoch, position.progress)
        here = Stint(len(legs) - 1, *place, 0, ranks, self.batch_size, self.tail, count)
        history, step = with_stint(position.history, here)
        lanes, deal = dealing(legs[-1], here, *place)
        if blend.steps is not None:
            deal = replace(deal, stop=deal.start + max(0, blend.steps - step) * size)
        return Share(position.epoch, lanes, deal, rank, replace(position, history=history), step)

    def after(self, blend: Blend, position: Position, steps: int, ranks: int) -> Position:
        """The place so many steps further on. It may be in a later epoch, but not past the end."""
        share = self.share(blend, position, 0, ranks)
        if blend.steps is not None or steps < share.deal.steps:
            return share.position_after(min(steps, share.deal.steps))
        history = share.run.history
        epoch, _, done = place_of(history.legs[-1], history.stints[-1], share.step + steps)
        return self.share(blend, share.run.at_epoch(epoch), 0, ranks).position_after(done)


def without_replicas(rank: int, world_size: int, replication: int) -> tuple[int, int]:
    """A rank and the number of ranks, counting adjacent ranks that share their batches as one."""
    if not 0 <= rank < world_size:
        raise UsageError(f"There is no rank {rank} in a world of {world_size}. Ranks start at 0.")
    replication = options.whole("replication", replication)
    if world_size % replication:
        raise UsageError(
            f"replication={replication} does not divide the world size, {world_size}. "
            "Set it to the number of ranks that share a batch."
        )
    return rank // replication, world_size // replication
