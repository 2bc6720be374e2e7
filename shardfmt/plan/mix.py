"""`Mix`: several datasets as one stream, and how many rows each gives to an epoch."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

from shardfmt import options
from shardfmt.errors import UsageError
from shardfmt.plan.planner import Plan


class Mix:
    """Datasets to stream together. Each is laid out alone, and their rows are mixed.

    Args:
        weights: From each dataset, a path or an open `Dataset`, to its weight.
        by: What the weights mean: shares of the "samples" or of the "tokens", or "repeats" of
            each dataset in an epoch, which may be fractions.
        size: The samples or tokens in an epoch; by default as many as the datasets hold together.
    """

    def __init__(
        self,
        weights: Mapping[Any, float],
        *,
        by: Literal["samples", "tokens", "repeats"] = "samples",
        size: int | None = None,
    ) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise UsageError("Mix needs a dict from datasets to their weights.")
        for weight in weights.values():
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise UsageError(f"A weight must be a number of 0 or more, not {weight!r}.")
        if not any(weights.values()):
            raise UsageError("All the weights are 0. Give at least one dataset a share.")
        self._sources, self._weights = list(weights), [float(each) for each in weights.values()]
        self._by = options.choice("by", by, ["samples", "tokens", "repeats"])
        size = int(size) if isinstance(size, float) and size.is_integer() else size
        self._size = None if size is None else options.whole("size", size)
        if size is not None and by == "repeats":
            raise UsageError("Repeats decide the size of an epoch by themselves. Leave out size.")

    def _quotas(self, plans: Sequence[Plan], names: Sequence[str]) -> list[int]:
        """The rows that each dataset gives to every epoch: at least one, if it has a weight."""
        if self._by == "tokens" and not plans[0].rules.has_tokens:
            raise UsageError('by="tokens" needs a layout, Pack or Pad, to say what the tokens are.')
        # As fractions, so that every rank rounds alike.
        repeats = weights = [Fraction(weight) for weight in self._weights]
        sizes = [plan.kept_tokens if self._by == "tokens" else plan.kept_samples for plan in plans]
        for name, weight, size, plan in zip(names, weights, sizes, plans, strict=True):
            if weight and not (size and plan.rows):
                raise UsageError(
                    f"{name} has a weight, but gives no rows. Leave it out of the Mix."
                )
        if self._by != "repeats":
            total = self._size or sum(
                size for size, weight in zip(sizes, weights, strict=True) if weight
            )
            repeats = [
                w and w / sum(weights) * total / size
                for w, size in zip(weights, sizes, strict=True)
            ]
        return [
            max(1, round(n * plan.rows)) if n else 0 for n, plan in zip(repeats, plans, strict=True)
        ]
