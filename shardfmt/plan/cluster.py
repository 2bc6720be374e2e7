"""Sharing an epoch among ranks and workers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Ints, divided
from shardfmt.plan.blend import Blend
from shardfmt.plan.deal import Deal, Tail
from shardfmt.plan.lanes import Lanes
from shardfmt.plan.state import MAX_LANES, Position


@dataclass(frozen=True)
class Share:
    """The batches of one worker of one rank: every `stride`-th step from `first`."""

    epoch: int
    lanes: Lanes
    deal: Deal
    rank: int
    first: int = 0
    stride: int = 1

    def of_worker(self, first: int, stride: int) -> "Share":
        return replace(self, first=first, stride=stride)

    def position_after(self, steps: int) -> Position:
        """Where the whole cluster stands once each rank has done this many steps."""
        return Position(self.epoch, self.lanes.progress(int(self.deal.taken(np.array(steps)))))

    def steps(self, rows: int) -> Iterator[Ints]:
        """The steps, in groups of about `rows` rows. The first are smaller, to start sooner."""
        start, count, most = self.first, 1, max(1, rows // self.deal.batch_size)
        while start < self.deal.steps:
            stop = start + count * self.stride
            yield np.arange(start, min(stop, self.deal.steps), self.stride)
            start, count = stop, min(most, count * 16)

    def steps_of(self, positions: Ints) -> Ints:
        """The step at which this worker needs each row; -1 for never."""
        steps = self.deal.steps_of(self.rank, self.lanes.turns_of(positions))
        is_ours = (steps >= self.first) & (divided(steps - self.first, self.stride)[1] == 0)
        return np.where(is_ours, steps, -1)


@dataclass(frozen=True)
class Cluster:
    """The options that may change when a run is resumed."""

    batch_size: int
    tail: Tail
    lanes: int | None

    @classmethod
    def of(cls, batch_size: int, tail: str, lanes: int | None) -> "Cluster":
        """From a user's arguments."""
        options.choice("tail", tail, ["pad", "fill", "drop"])
        if lanes is not None and (lanes := options.whole("lanes", lanes)) > MAX_LANES:
            raise UsageError(f"lanes is {lanes:,}, but may be at most {MAX_LANES:,}.")
        return cls(options.whole("batch_size", batch_size), cast(Tail, tail), lanes)

    def share(self, blend: Blend, position: Position, rank: int, ranks: int) -> Share:
        """A rank's share of what is left of an epoch."""
        count = self.lanes or (ranks if blend.order.shuffle else 1)
        lanes = Lanes(blend.rows, count, position.progress)
        deal = Deal(lanes.taken, lanes.turns, ranks, self.batch_size, self.tail)
        return Share(position.epoch, lanes, deal, rank)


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
