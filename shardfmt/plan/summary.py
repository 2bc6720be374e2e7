"""What an epoch gives each rank, and what it costs, without running it."""

import math
from typing import Any

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of
from shardfmt.plan.cluster import Share
from shardfmt.plan.lanes import Lanes
from shardfmt.plan.layouts import Pad
from shardfmt.plan.planner import Epoch, Plan

_NOTABLE = 2**30


def summarise(plan: Plan, share: Share) -> dict[str, Any]:
    """`share` is any rank's, at the start of an epoch."""
    deal, lanes = share.deal, share.lanes.count
    metadata, layout, losses = plan.metadata, plan.layout, plan.losses
    tokens = int(metadata.tokens.sum())
    width = None if layout is None else layout.length if isinstance(layout, Pad) else layout.seq_len
    places = plan.rows * (width or 0)
    read, memory = _costs(plan, plan.epoch(share.epoch), lanes, deal.ranks)
    return {
        "samples": int(metadata.samples.sum()),
        "tokens": None if layout is None else tokens,
        "rows": plan.rows,
        "ranks": deal.ranks,
        "lanes": lanes,
        "steps_per_rank": deal.steps,
        "rows_per_rank": deal.rows_per_rank,
        "fill": (tokens - losses.dropped_tokens) / places if places else None,
        "filler_rows": deal.rows_per_rank * deal.ranks - deal.end,
        "dropped_rows": deal.stop - deal.end,
        **vars(losses),
        "dataset_bytes": int(metadata.sizes.sum()),
        "bytes_read_per_rank": read,
        "memory_per_rank": memory,
    }


def cost_warning(plan: Plan, share: Share) -> str | None:
    """What to tell a user whose choice of lanes costs gigabytes of reading or of memory."""
    lanes, ranks = share.lanes.count, share.deal.ranks
    if lanes == ranks or not plan.rows:
        return None
    epoch = plan.epoch(share.epoch)
    read, memory = _costs(plan, epoch, lanes, ranks)
    least_read, least_memory = _costs(plan, epoch, ranks, ranks)
    costs = []
    if read >= 2 * least_read and (read - least_read) * ranks > _NOTABLE:
        costs.append(f"reads {read / 1e9:,.1f} GB an epoch instead of {least_read / 1e9:,.1f}")
    if memory - least_memory > _NOTABLE:
        costs.append(f"holds {memory / 1e9:,.1f} GB in memory instead of {least_memory / 1e9:,.1f}")
    if not costs:
        return None
    return (
        f"With lanes={lanes} on {ranks} ranks, each rank {' and '.join(costs)}. "
        f"Pass lanes={ranks} unless you need this global order."
    )


def _costs(plan: Plan, epoch: Epoch, lanes: int, ranks: int) -> tuple[int, int]:
    """The stored bytes that the busiest rank reads, and about how many it holds decoded."""
    if not plan.rows:
        return 0, 0
    sizes = epoch.windows.totals(plan.metadata.sizes)[epoch.order]
    raw = epoch.windows.totals(plan.metadata.raw_sizes)
    # Turn t is in lane t % lanes and goes to rank t % ranks. So the ranks fall into `teams`, and
    # team k shares the lanes k, k + teams, and so on.
    teams = math.gcd(lanes, ranks)
    firsts, lasts = _slots_of_lanes(plan.rows, lanes, epoch)
    starts = firsts.copy()
    starts[teams:] = np.maximum(firsts[teams:], lasts[:-teams] + 1)  # Not the same window twice.
    totals = offsets_of(sizes)
    by_team = np.bincount(np.arange(len(firsts)) % teams, totals[lasts + 1] - totals[starts])
    at_once = min(len(raw), lanes // teams)
    # Beside the rank's share of the windows in use, the next is held twice while it is decoded.
    windows = min(at_once * teams / ranks, len(raw) - 1) + 2
    return int(by_team.max()), int(windows * raw.max())


def _slots_of_lanes(rows: int, count: int, epoch: Epoch) -> tuple[Ints, Ints]:
    firsts = Lanes(rows, count).positions(np.arange(min(rows, count)))
    return epoch.slots(firsts), epoch.slots(np.append(firsts[1:], rows) - 1)
