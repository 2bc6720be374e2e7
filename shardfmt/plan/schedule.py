"""The order in which a worker needs windows and runs, so that they can be fetched ahead."""

from collections.abc import Iterator

import numpy as np

from shardfmt.plan.blend import Blend, Epoch
from shardfmt.plan.cluster import Cluster, Share
from shardfmt.plan.state import Position

_SCAN_ROWS = 2**16
# Nobody knows whether another epoch will follow, so only this share of one is fetched on spec.
_SPECULATION = 0.05

Run = tuple[int, int]
"""A dataset's place in the blend, and the number of one of its runs."""


def slots_by_first_use(epoch: Epoch, share: Share) -> Iterator[int]:
    seen = set()
    for steps in share.steps(_SCAN_ROWS):
        slots = epoch.slots(share.lanes.positions(share.deal.turns(share.rank, steps)[0]))
        for slot in dict.fromkeys(slots[np.diff(slots, prepend=-1) != 0].tolist()):
            if slot not in seen:
                seen.add(slot)
                yield slot


def runs_by_first_use(epoch: Epoch, share: Share) -> Iterator[Run]:
    for slot in map(epoch.slot, slots_by_first_use(epoch, share)):
        yield from ((slot.source, run) for run in slot.runs.tolist())


def start_of_next_epoch(blend: Blend, share: Share) -> Iterator[Run]:
    """The runs that a rank will need first in the epoch after `share`'s."""
    deal, sizes = share.deal, [plan.metadata.sizes for plan in blend.plans]
    cluster = Cluster(deal.batch_size, deal.tail, share.lanes.count)
    following = cluster.share(blend, Position(share.epoch + 1), share.rank, deal.ranks)
    budget = blend.total([int(each.sum()) for each in sizes]) / deal.ranks * _SPECULATION
    for source, run in runs_by_first_use(blend.epoch(following.epoch), following):
        if (budget := budget - sizes[source][run]) < 0:
            return
        yield source, run
