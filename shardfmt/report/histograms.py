"""Weighted values as the bars of a chart."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shardfmt.format.arrays import Array

_FEWEST_BINS, _MOST_BINS = 12, 32
_LONG_TAIL = 16
"""Bins grow by a factor if the greatest value is this many times the median."""


@dataclass(frozen=True)
class Bar:
    label: str
    share: float
    """Of the samples that have a value."""


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    axis: list[str]
    """The values at the left end, the middle and the right end."""
    is_logarithmic: bool
    figures: dict[str, str]
    not_finite: float
    """The share of the values that are NaN or infinite, and are in no bar."""


def number(value: float) -> str:
    """A few digits, which are all that a chart has room for."""
    if 100 <= abs(value) < 1e12 or (value == round(value) and abs(value) < 1e12):
        return f"{round(value):,}" if abs(value) >= 10_000 else str(round(value))  # As for years.
    return f"{value:.3g}"


def histogram(values: Array, weights: Array, show: Callable[[float], str] = number) -> Histogram:
    """`show` writes a value, with its unit if it has one."""
    is_finite = np.isfinite(values)
    not_finite = float(weights[~is_finite].sum() / weights.sum())
    values, weights = values[is_finite].astype(np.float64), weights[is_finite]
    if not len(values):
        return Histogram([], [], False, {}, not_finite)
    order = values.argsort()
    values, shares = values[order], weights[order] / weights.sum()
    low, high = float(values[0]), float(values[-1])
    if low == high:
        return Histogram([], [], False, {"always": show(low)}, not_finite)
    median = float(values[shares.cumsum().searchsorted(0.5)])
    figures = {"min": low, "median": median, "mean": float(values @ shares), "max": high}

    is_whole = high < 2**53 and low > -(2**53) and bool((values == values.round()).all())
    is_logarithmic = low >= 0 and high > _LONG_TAIL * median > 0 and high > _MOST_BINS
    count = min(_MOST_BINS, max(_FEWEST_BINS, math.isqrt(2 * len(values))))
    if is_logarithmic:
        edges = _growing_edges(low, high, count)
    else:
        edges = _even_edges(low, high, count, is_whole)
    if is_whole:
        edges = np.unique(np.ceil(edges))
    bins = (edges.searchsorted(values, side="right") - 1).clip(0, len(edges) - 2)
    totals = np.bincount(bins, shares, len(edges) - 1).tolist()

    ends = [(start, stop - 1 if is_whole else stop) for start, stop in pairwise(edges.tolist())]
    labels = [show(a) if a == b else f"{show(a)} to {show(b)}" for a, b in ends]
    axis = [ends[0][0], ends[len(ends) // 2][0], ends[-1][1]]
    return Histogram(
        bars=list(map(Bar, labels, totals)),
        axis=[show(each) for each in (axis if len(ends) > 8 else axis[::2])],
        is_logarithmic=is_logarithmic,
        figures={name: show(value) for name, value in figures.items()},
        not_finite=not_finite,
    )


def _even_edges(low: float, high: float, count: int, is_whole: bool) -> Array:
    """Bins of whole numbers all hold equally many of them, or the bars would look like a comb."""
    if is_whole:
        width = math.ceil((high - low + 1) / count)
        return low + width * np.arange((high - low) // width + 2)
    fractions = np.linspace(0, 1, count + 1)
    return low * (1 - fractions) + high * fractions  # `high - low` could overflow.


def _growing_edges(low: float, high: float, count: int) -> Array:
    edges = np.expm1(np.linspace(math.log1p(low), math.log1p(high), count + 1))
    edges[0], edges[-1] = low, high + (high == round(high))
    return edges
