"""`Mix`: several datasets as one stream, and how many rows each gives."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.plan.planner import Plan

# A stage's shares are whole numbers that add up to about this. Batches depend on it.
_WHOLE = 2**40


class Mix:
    """A source that streams several datasets in chosen proportions.

    Each dataset is packed or padded alone, so a row never mixes datasets. Each gives the same
    number of whole rows to every epoch, and at least one if it has a weight. That keeps the ranks
    equal and `len()` constant, but a small dataset's share is only approximate. The weights never
    change the order in which a dataset goes through its own samples.

    Args:
        weights: Maps each dataset, given as a path or an open `Dataset`, to its weight.
        by: What the weights mean: shares of the "samples" or of the "tokens", or "repeats" of
            each dataset in an epoch, which may be fractions.
        size: The samples or tokens in an epoch; by default as many as the datasets hold together.
        schedule: For a run by steps, maps each stage's start to its weights. A start counts
            the whole run's samples, or its tokens with by="tokens". A dataset that a stage does
            not name has the weight 0 in it.
        max_repeats: The most passes over a dataset in an epoch, or in a whole run by steps: one
            number for all, or a dict by dataset. The other datasets make up the difference.
        per_batch: Draw each step from one dataset, on all ranks, with no sample twice in the step.
            An epoch then takes each dataset's rows rounded up to whole steps.
    """

    def __init__(
        self,
        weights: Mapping[Any, float],
        *,
        by: Literal["samples", "tokens", "repeats"] = "samples",
        size: int | None = None,
        schedule: Mapping[int, Mapping[Any, float]] | None = None,
        max_repeats: float | Mapping[Any, float] | None = None,
        per_batch: bool = False,
    ) -> None:
        stages = [(0, _checked(weights, "")), *_later_stages(schedule)]
        self._sources = list(dict.fromkeys(key for _, each in stages for key in each))
        self._added = len(self._sources) - len(weights)
        """How many of the sources, the last ones, only the schedule names."""
        # As fractions, so that every rank rounds alike.
        self._stages = [
            (start, [Fraction(float(each.get(key, 0))) for key in self._sources])
            for start, each in stages
        ]
        self._has_schedule, self._per_batch = len(stages) > 1, bool(per_batch)
        self._most_repeats = _caps(max_repeats, self._sources)
        self._by = options.choice("by", by, ["samples", "tokens", "repeats"])
        self._size = None if size is None else _whole("size", size, 1)
        if size is not None and by == "repeats":
            raise UsageError("Repeats decide the size of an epoch by themselves. Leave out size.")
        if self._has_schedule and by == "repeats":
            raise UsageError(
                'A schedule cannot go by="repeats", which count the passes in an epoch. Give '
                'shares, with by="samples" or "tokens", and limit the passes with max_repeats.'
            )

    def _quotas(self, plans: Sequence[Plan], names: Sequence[str]) -> list[int]:
        """The rows that each dataset gives to every epoch: at least one, if it has a weight."""
        repeats = self._repeats(self._stages[0][1], plans, names)
        if self._by != "repeats":
            repeats = _shared_out(repeats, self._sizes(plans), self._most_repeats)
        quotas = []
        for n, most, plan in zip(repeats, self._most_repeats, plans, strict=True):
            quota = max(1, round(n * plan.rows)) if n else 0
            quotas.append(quota if most is None else min(quota, math.floor(most * plan.rows)))
        return quotas

    def _row_shares(
        self, plans: Sequence[Plan], names: Sequence[str]
    ) -> list[tuple[int, tuple[int, ...]]]:
        """For a run by steps: each stage's start, and each dataset's share of its rows."""
        stages = []
        for start, weights in self._stages:
            repeats = self._repeats(weights, plans, names)
            rows = [n * plan.rows for n, plan in zip(repeats, plans, strict=True)]
            scale = Fraction(_WHOLE) / sum(rows)
            stages.append((start, tuple(max(1, round(n * scale)) if n else 0 for n in rows)))
        return stages

    def _repeats(
        self, weights: list[Fraction], plans: Sequence[Plan], names: Sequence[str]
    ) -> list[Fraction]:
        """The passes over each dataset in an epoch with these weights."""
        if self._by == "tokens" and not plans[0].rules.has_tokens:
            raise UsageError('by="tokens" needs a layout, Pack or Pad, to say what the tokens are.')
        sizes = self._sizes(plans)
        for name, weight, size, plan in zip(names, weights, sizes, plans, strict=True):
            if weight and not (size and plan.rows):
                raise UsageError(
                    f"{name} has a weight, but gives no rows. Leave it out of the Mix."
                )
        if self._by == "repeats":
            return weights
        pairs, whole = list(zip(weights, sizes, strict=True)), sum(weights)
        total = self._size or sum(size for w, size in pairs if w)
        return [w / whole * total / size if w else w for w, size in pairs]

    def _sizes(self, plans: Sequence[Plan]) -> list[int]:
        return [plan.kept_tokens if self._by == "tokens" else plan.kept_samples for plan in plans]


def _checked(weights: Any, where: str) -> Mapping[Any, float]:
    if not isinstance(weights, Mapping) or not weights:
        raise UsageError(f"Mix needs a dict from datasets to their weights{where}.")
    for weight in weights.values():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise UsageError(f"A weight{where} must be a number of 0 or more, not {weight!r}.")
    if not any(weights.values()):
        raise UsageError(f"All the weights{where} are 0. Give at least one dataset a share.")
    return weights


def _later_stages(schedule: Any) -> list[tuple[int, Mapping[Any, float]]]:
    if not isinstance(schedule, Mapping | None):
        raise UsageError(f"schedule must be a dict from starts to weights, not {schedule!r:.60}.")
    stages: list[tuple[int, Mapping[Any, float]]] = []
    for key, weights in (schedule or {}).items():
        start = _whole("A start in the schedule", key, 0)
        if stages and start <= stages[-1][0]:
            raise UsageError(
                f"The schedule is out of order: {start:,} comes after {stages[-1][0]:,}. Each "
                "start counts from the beginning of the run, so give them in rising order."
            )
        stages.append((start, _checked(weights, f" at {start:,} in the schedule")))
    return stages


def _caps(max_repeats: Any, sources: list[Any]) -> list[Fraction | None]:
    caps = max_repeats if isinstance(max_repeats, Mapping) else dict.fromkeys(sources, max_repeats)
    for key, cap in caps.items():
        if key not in sources:
            raise UsageError(f"max_repeats names {key!r}, which is not a key of the Mix's weights.")
        if cap is not None and not (isinstance(cap, Real) and 0 < float(cap) < math.inf):
            raise UsageError(f"max_repeats must be a number above 0, not {cap!r}.")
    # By way of their digits, so that 0.3 of 10 rows is 3 rows.
    return [None if caps.get(key) is None else Fraction(str(float(caps[key]))) for key in sources]


def _shared_out(
    repeats: list[Fraction], sizes: list[int], caps: list[Fraction | None]
) -> list[Fraction]:
    """The repeats within their caps. What the caps cut off goes to the others, in proportion."""
    repeats, free = list(repeats), [n for n, each in enumerate(repeats) if each]
    while over := {n: cap for n in free if (cap := caps[n]) is not None and repeats[n] > cap}:
        spare = sum((repeats[n] - cap) * sizes[n] for n, cap in over.items())
        free = [n for n in free if n not in over]
        held = sum(repeats[n] * sizes[n] for n in free)
        for n, cap in over.items():
            repeats[n] = cap
        for n in free:
            repeats[n] += repeats[n] * spare / held
    return repeats


def _whole(name: str, value: Any, least: int) -> int:
    """A whole number, which may be written as a float such as 1e9."""
    is_whole = isinstance(value, float) and value.is_integer()
    return options.whole(name, int(value) if is_whole else value, least)
