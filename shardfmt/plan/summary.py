"""What an epoch gives each rank, and what it costs, without running it."""

import math
from typing import Any

import numpy as np

from shardfmt.format.arrays import offsets_of
from shardfmt.plan.blend import Blend, Epoch
from shardfmt.plan.cluster import Share
from shardfmt.plan.lanes import lane_starts

_NOTABLE = 2**30


def summarise(blend: Blend, share: Share) -> dict[str, Any]:
    """`share` is any rank's, at the start of an epoch. In a mix, the totals are means of epochs."""
    deal, lanes, plans = share.deal, share.lanes.count, blend.plans
    tokens = blend.total([int(plan.metadata.tokens.sum()) for plan in plans])
    places = blend.rows * (blend.rules.width or 0)
    losses = {name: [vars(plan.losses)[name] for plan in plans] for name in vars(plans[0].losses)}
    read, memory = _costs(blend.epoch(share.epoch), lanes, deal.ranks)
    return {
        "samples": blend.total([int(plan.metadata.samples.sum()) for plan in plans]),
        "tokens": tokens if blend.rules.has_tokens else None,
        "rows": blend.rows,
        "ranks": deal.ranks,
        "lanes": lanes,
        "steps_per_rank": deal.steps,
        "rows_per_rank": deal.rows_per_rank,
        "fill": blend.total([plan.kept_tokens for plan in plans]) / places if places else None,
        "filler_rows": deal.rows_per_rank * deal.ranks - deal.end,
        "dropped_rows": deal.stop - deal.end,
        **{
            name: None if None in counts else blend.total(counts) for name, counts in losses.items()
        },
        "dataset_bytes": sum(int(plan.metadata.sizes.sum()) for plan in plans),
        "bytes_read_per_rank": read,
        "memory_per_rank": memory,
    }


def of_sources(blend: Blend, names: list[str]) -> list[dict[str, Any]]:
    repeats = np.array(
        [n if quota else 0 for n, quota in zip(blend.repeats(), blend.quotas, strict=True)]
    )
    samples = repeats * [plan.kept_samples for plan in blend.plans]
    tokens = repeats * [plan.kept_tokens for plan in blend.plans]
    return [
        {
            "source": name,
            "rows": blend.quotas[n],
            "repeats": float(repeats[n]),
            "sample_share": float(samples[n] / samples.sum()),
            "token_share": float(tokens[n] / tokens.sum()) if tokens.any() else None,
        }
        for n, name in enumerate(names)
    ]


def warning(blend: Blend, share: Share) -> str | None:
    """What to tell a user whose options give no batch, or cost gigabytes of reading or memory."""
    lanes, ranks = share.lanes.count, share.deal.ranks
    if not share.deal.steps and blend.rows:
        return (
            f"An epoch has no batches: its {blend.rows:,} rows make no whole global batch of "
            f'{ranks * share.deal.batch_size:,}, and tail="drop" drops them.'
        )
    if not blend.rows and any(len(plan.metadata.samples) for plan in blend.plans):
        return "An epoch has no batches: every sample is empty, or dropped as overlong."
    if lanes == ranks or not blend.rows:
        return None
    epoch = blend.epoch(share.epoch)
    read, memory = _costs(epoch, lanes, ranks)
    least_read, least_memory = _costs(epoch, ranks, ranks)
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


def _costs(epoch: Epoch, lanes: int, ranks: int) -> tuple[int, int]:
    """The stored bytes that the busiest rank reads, and about how many it holds decoded."""
    blend = epoch.blend
    if not blend.rows:
        return 0, 0
    totals, raw = offsets_of(epoch.sizes(raw=False)), epoch.sizes(raw=True)
    # Turn t is in lane t % lanes and goes to rank t % ranks. So the ranks fall into `teams`, and
    # team k shares the lanes k, k + teams, and so on.
    teams = math.gcd(lanes, ranks)
    by_team, in_use = np.zeros(teams), 0
    for base, edges in zip(
        blend.bases, blend.counts_before(lane_starts(blend.rows, lanes)), strict=False
    ):
        firsts = epoch.slots_by_number(base + edges[:-1])
        ends = np.where(np.diff(edges) > 0, epoch.slots_by_number(base + edges[1:] - 1) + 1, firsts)
        in_use += min(int(ends.max() - firsts.min()), lanes // teams) * bool(edges[-1])
        firsts[teams:] = np.maximum(firsts[teams:], ends[:-teams])  # Not the same window twice.
        by_team += np.bincount(np.arange(lanes) % teams, (totals[ends] - totals[firsts]).clip(0))
    # Beside the rank's share of the windows in use, the next is held twice while it is decoded.
    windows = min(in_use * teams / ranks, int(np.count_nonzero(raw)) - 1) + 2
    return int(by_team.max()), int(windows * raw.max())
