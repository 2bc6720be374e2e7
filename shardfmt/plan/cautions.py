"""What to tell a user whose options are valid, but unlikely to do what was meant."""

from collections.abc import Iterator

from shardfmt.plan.blend import Blend
from shardfmt.plan.cluster import Share
from shardfmt.plan.summary import costs_of, dealt
from shardfmt.wording import counted

_NOTABLE = 2**30


def cautions(blend: Blend, share: Share, names: list[str]) -> Iterator[str]:
    """`share` is any rank's, at the start of an epoch or anywhere in a run by steps."""
    yield from _of_empty_epochs(blend, share)
    yield from _of_stages(blend, share)
    yield from _of_small_sources(blend, share, names)
    yield from _of_limited_sources(blend, share, names)
    yield from _of_lanes(blend, share)


def _of_empty_epochs(blend: Blend, share: Share) -> Iterator[str]:
    if blend.steps is None and not share.deal.steps and blend.rows:
        yield (
            f"An epoch has no batches: its {blend.rows:,} rows make no whole global batch of "
            f'{share.deal.global_batch:,}, and tail="drop" drops them.'
        )
    if not blend.rows and any(plan.samples for plan in blend.plans):
        yield "An epoch has no batches: every sample is empty, or dropped as overlong."


def _of_stages(blend: Blend, share: Share) -> Iterator[str]:
    recipe, stages = blend.recipe, share.run.history.legs[-1].stages
    for (start, _), stage in list(zip(recipe.schedule, stages, strict=True))[1:]:
        if share.deal.steps and stage.start >= share.deal.stop:
            yield (
                f"The schedule's stage from {start:,} {recipe.by} on never starts, since the run "
                f"ends after {blend.steps:,} steps. Raise steps, or start the stage earlier."
            )
        elif not share.step and stage.planned < share.deal.global_batch:
            yield (
                f"The schedule's stage from {start:,} {recipe.by} on starts after the first step. "
                f"A schedule counts {recipe.by}, not steps."
            )


def _of_small_sources(blend: Blend, share: Share, names: list[str]) -> Iterator[str]:
    for name, plan, quota in zip(names, blend.plans, blend.quotas, strict=True):
        if blend.recipe.per_batch and quota and plan.rows < share.deal.global_batch:
            yield (
                f"{name} is smaller than a global batch, so its steps hold some samples twice, "
                "which makes false in-batch negatives. Merge it with another source, or leave "
                "it out."
            )


def _of_limited_sources(blend: Blend, share: Share, names: list[str]) -> Iterator[str]:
    """Rows that a limit rounds off come in the next epoch, but a run by steps has none."""
    if not blend.recipe.per_batch or blend.steps is None or share.step:
        return
    sources, batch = share.run.history.legs[-1].sources, share.deal.global_batch
    for name, plan, source in zip(names, blend.plans, sources, strict=True):
        if source.cap is not None and source.cap // batch * batch < plan.rows <= source.cap:
            yield (
                f"{name} never gives its last {counted(plan.rows % batch, 'row')}, which make no "
                "whole step. Raise its max_repeats a little, so that its next pass fills that step."
            )


def _of_lanes(blend: Blend, share: Share) -> Iterator[str]:
    """Lanes can cost gigabytes of reading or memory."""
    lanes, ranks = share.lanes.count, share.deal.ranks
    if lanes == ranks or not blend.rows:
        return
    blend = dealt(blend, share)
    read, memory = costs_of(blend, share.epoch, lanes, ranks)
    least_read, least_memory = costs_of(blend, share.epoch, ranks, ranks)
    costs = []
    if read >= 2 * least_read and (read - least_read) * ranks > _NOTABLE:
        costs.append(f"reads {read / 1e9:,.1f} GB an epoch instead of {least_read / 1e9:,.1f}")
    if memory - least_memory > _NOTABLE:
        costs.append(f"holds {memory / 1e9:,.1f} GB in memory instead of {least_memory / 1e9:,.1f}")
    if costs:
        yield (
            f"With lanes={lanes} on {ranks} ranks, each rank {' and '.join(costs)}. "
            f"Pass lanes={ranks} unless you need this global order."
        )
