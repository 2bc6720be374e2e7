"""Telling the user what a resume with `allow_changes` has changed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from shardfmt.plan.history import Leg, Source, rows_taken
from shardfmt.plan.state import Identity, differences


def changes(
    saved: Identity, here: Identity, legs: Sequence[Leg], names: Sequence[str]
) -> list[str]:
    """A line for each option that differs, and for each source. The last leg is the new one.

    `names` are those of its sources. A removed source has none, since a state holds no paths.
    """
    *earlier, new = legs
    old, latest = earlier[-1], {each.key: each for leg in earlier for each in leg.sources}
    # An identity's `dataset` is mostly digests, so the lines below say what differs in it.
    lines = differences(replace(saved, dataset=here.dataset), here)
    if bool(old.stages) != bool(new.stages):
        lines.append(f"the run now goes by {'steps' if new.stages else 'epochs'}")
    if old.per_batch != new.per_batch:
        lines.append(f"per_batch: {old.per_batch} in the state, {new.per_batch} here")
    removed = [each for each in old.sources if new.place_of(each.key) is None]
    lines += [f"the dataset {each.data.fingerprint}: removed" for each in removed]
    notes = [_notes(source, latest.get(source.key), old, new) for source in new.sources]
    if not lines and not any(notes):
        lines.append("the size of an epoch, the schedule or max_repeats")
    for name, source, own in zip(names, new.sources, notes, strict=True):
        if left := sum(rows for _, rows in source.carried):
            own.append(f"{left:,} rows left of the passes begun")
        if source.cap == 0:
            own.append("no more rows under max_repeats")
        if own:
            lines.append(f"{name}: {', '.join(own)}")
        if source.key not in latest and any(_has_same_size(source, each) for each in removed):
            lines.append(
                f"{name}: it may be the removed dataset, written anew. It starts from its "
                "beginning, so its samples would come again. Resume on the old copy to avoid that"
            )
    pairs = zip(names, new.sources, strict=True)
    regrouped = dict.fromkeys(name for name, each in pairs if _is_regrouped(each, latest, new))
    return lines + [
        f"{name}: each view of it is a source with passes of its own, so a sample that one "
        "has delivered can come again from another"
        for name in regrouped
    ]


def _has_same_size(one: Source, other: Source) -> bool:
    return (one.samples, one.tokens) == (other.samples, other.tokens)


def _is_regrouped(source: Source, latest: dict[int, Source], new: Leg) -> bool:
    """Whether a source has a new selection from a dataset that the run has read as another too."""
    before = latest.get(source.key)
    if before and before.data.selection == source.data.selection:
        return False
    versions = {each.data.fingerprint for each in (source, before) if each}
    return any(
        each.key != source.key and each.key in latest and each.data.fingerprint in versions
        for each in (*latest.values(), *new.sources)
    )


def _notes(source: Source, before: Source | None, old: Leg, new: Leg) -> list[str]:
    """What has changed for a source. `before` is its record in the last leg that had it."""
    was, now = _shares(old, source.key), _shares(new, source.key)
    notes = [] if was else ["added again" if before else "added"]
    if before and before.data.fingerprint != source.data.fingerprint:
        notes.append("appended to")
    if before and before.data.selection != source.data.selection:
        notes.append("another selection")
    if now != was:
        notes.append(f"{now} of the rows" + (f" (was {was})" if was else ""))
    return notes


def _shares(leg: Leg, key: int) -> str | None:
    """A source's share of the rows, in each stage that the leg has yet to finish."""
    if (place := leg.place_of(key)) is None:
        return None
    taken = rows_taken(leg.end[1]) if leg.end else 0
    begun = sum(stage.planned <= taken for stage in leg.stages)
    stages = [stage.weights for stage in leg.stages[begun - 1 :]] or [leg.quotas]
    shares = (f"{100 * weights[place] / (sum(weights) or 1):.3g}%" for weights in stages)
    return " then ".join(share for share, _ in groupby(shares))
