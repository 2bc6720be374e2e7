"""What an epoch gives each rank, and what it costs, without running it."""

import math
from typing import Any

import numpy as np

from shardfmt.format.arrays import Ints, offsets_of, ranges
from shardfmt.plan.blend import Blend
from shardfmt.plan.cluster import Share
from shardfmt.plan.interleave import Interleave
from shardfmt.plan.lanes import lane_starts
from shardfmt.plan.planner import Plan


def dealt(blend: Blend, share: Share) -> Blend:
    """The blend whose totals are those of a share's epoch, or of its whole run by steps."""
    epoch = blend.epoch(share.start)
    if blend.steps is None:
        return blend.giving(epoch.leg.quotas_in(share.epoch))
    return blend.giving(epoch.given(share.deal.stop))


def of_stages(blend: Blend, share: Share, names: list[str]) -> list[dict[str, Any]]:
    """For each stage of a schedule: its start as it was given, its steps, and its sources."""
    epoch, deal = blend.epoch(share.start), share.deal
    edges = [*(min(stage.start, deal.stop) for stage in epoch.leg.stages), deal.stop]
    given = np.diff([epoch.given(edge) for edge in edges], axis=0).tolist()
    steps = [share.step + (edge - deal.start) // deal.global_batch for edge in edges]
    return [
        {
            "start": start,
            "first_step": steps[n],
            "steps": steps[n + 1] - steps[n],
            "sources": of_sources(blend.giving(given[n]), names),
        }
        for n, (start, _) in enumerate(blend.recipe.schedule)
    ]


def summarise(blend: Blend, share: Share) -> dict[str, Any]:
    """The counts and costs that `plan` shows.

    `share` is any rank's, at the start of an epoch. In a mix, the totals are means of epochs.
    """
    deal, lanes, plans = share.deal, share.lanes.count, blend.plans
    tokens = blend.total([plan.tokens for plan in plans])
    places = blend.rows * (blend.rules.width or 0)
    losses = {name: [vars(plan.losses)[name] for plan in plans] for name in vars(plans[0].losses)}
    read, memory = costs_of(blend, share.epoch, lanes, deal.ranks)
    return {
        "samples": blend.total([plan.samples for plan in plans]),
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
        "dataset_bytes": sum(int(plan.metadata.runs.sizes.sum()) for plan in plans),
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
            "sample_share": float(samples[n] / (samples.sum() or 1)),
            "token_share": float(tokens[n] / tokens.sum()) if tokens.any() else None,
        }
        for n, name in enumerate(names)
    ]


def costs_of(blend: Blend, epoch: int, lanes: int, ranks: int) -> tuple[int, int]:
    """The stored bytes that the busiest rank reads, and about how many it holds decoded."""
    if not blend.rows:
        return 0, 0
    # Turn t is in lane t % lanes and goes to rank t % ranks. So the ranks fall into `teams`, and
    # team k shares the lanes k, k + teams, and so on.
    teams = math.gcd(lanes, ranks)
    by_team, in_use, used, largest = np.zeros(teams), 0, 0, 0
    all_edges = Interleave(blend.quotas).counts_before(lane_starts(blend.rows, lanes))
    for plan, quota, edges in zip(blend.plans, blend.quotas, all_edges, strict=True):
        if not quota:
            continue
        passes, first = 1.0, epoch * quota
        if blend.recipe.first_leg.goes_by_turns:  # The lanes cut each pass.
            passes, first, edges = quota / plan.rows, 0, lane_starts(plan.rows, lanes)
        windows = _Windows(plan, first // plan.rows)
        firsts = windows.holding(first + edges[:-1])
        ends = np.where(np.diff(edges) > 0, windows.holding(first + edges[1:] - 1) + 1, firsts)
        count = int(ends.max() - firsts.min())
        in_use, used = in_use + min(count, lanes // teams), used + count
        largest = max(largest, windows.largest)
        firsts[teams:] = np.maximum(firsts[teams:], ends[:-teams])  # Not the same window twice.
        read = (windows.bytes_before(ends) - windows.bytes_before(firsts)).clip(0)
        by_team += passes * np.bincount(np.arange(lanes) % teams, read)
    # Beside the rank's share of the windows in use, the next is held twice while it is decoded.
    held = min(in_use * teams / ranks, used - 1) + 2
    return int(by_team.max()), int(held * largest)


class _Windows:
    """A source's windows, as if every pass were like one, and a pool's windows were all alike."""

    def __init__(self, plan: Plan, number: int) -> None:
        order, runs = plan.one_pass(number), plan.metadata.runs
        rows = np.diff(order.pool_starts)
        counts = np.minimum(plan.windows_in(order.pools)[order.order], rows)
        sizes, raw_sizes = (
            order.pools.totals(n)[order.order] for n in (runs.sizes, runs.raw_sizes)
        )
        pool, nth = np.arange(len(rows)).repeat(counts), ranges(np.zeros_like(counts), counts)
        self._starts = order.pool_starts[pool] + rows[pool] * nth // counts[pool]
        self._bytes = offsets_of((sizes[pool] + nth) // counts[pool])
        self._rows, self.largest = plan.rows, int((raw_sizes[pool] // counts[pool]).max())

    def holding(self, rows: Ints) -> Ints:
        """The window of each row. Both are counted through all passes."""
        passes, rows = np.divmod(rows, self._rows)
        found: Ints = passes * len(self._starts) + self._starts.searchsorted(rows, side="right") - 1
        return found

    def bytes_before(self, windows: Ints) -> Ints:
        passes, windows = np.divmod(windows, len(self._starts))
        stored: Ints = passes * self._bytes[-1] + self._bytes[windows]
        return stored
