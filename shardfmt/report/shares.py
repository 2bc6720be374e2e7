"""How a mix divides a run among its sources, from the first step to the last."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardfmt.batch.pipeline import Pipeline
from shardfmt.plan import summary
from shardfmt.plan.cluster import Share

_MOST_PERIODS = 60
_FEWEST_DRAWS = 200
"""Shorter periods would show how single rows fall, and not the shares."""


@dataclass(frozen=True)
class Period:
    first_step: int
    steps: int
    shares: list[float]
    """One for each source."""


@dataclass(frozen=True)
class Shares:
    unit: str
    steps: int
    periods: list[Period]
    stage_starts: list[int]
    """The step at which each stage of a schedule begins, but for the first."""


def shares_of(pipeline: Pipeline, share: Share, by: str) -> Shares | None:
    """From the plan's own draws, so a source that reaches its `max_repeats` is seen to end."""
    blend, deal = pipeline.blend, share.deal
    if not pipeline.is_mix or not deal.steps:
        return None
    unit = "token" if by == "tokens" and blend.rules.has_tokens else "sample"

    def period(first: int, stop: int, rows: list[int]) -> Period:
        sources = summary.of_sources(blend.giving(rows), pipeline.names)
        return Period(first, stop - first, [each[f"{unit}_share"] or 0.0 for each in sources])

    if pipeline.steps is None:  # An epoch has the same shares throughout.
        whole = period(0, deal.steps, summary.dealt(blend, share).quotas)
        return Shares(f"{unit}s", deal.steps, [whole], [])

    stages = summary.of_stages(blend, share, pipeline.names)
    starts = sorted({each["first_step"] for each in stages if each["steps"]} | {0})
    batch = deal.global_batch
    draws_a_step = 1 if blend.recipe.per_batch else batch
    length = max(deal.steps / _MOST_PERIODS, _FEWEST_DRAWS / draws_a_step, 1)
    edges = [0]
    for start, stop in pairwise([*starts, deal.steps]):
        parts = max(1, int((stop - start) / length))
        edges += [start + (stop - start) * part // parts for part in range(1, parts + 1)]
    draws = blend.epoch(share.start).draws
    given = np.diff([draws.given(edge * batch) for edge in edges], axis=0).tolist()
    periods = list(map(period, edges, edges[1:], given))
    return Shares(f"{unit}s", deal.steps, periods, starts[1:])
