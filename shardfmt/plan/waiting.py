"""How long ranks wait for the slowest, in the model of `costs.py`, with balance and without."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardfmt.format.arrays import Array, Ints, divided
from shardfmt.plan import costs
from shardfmt.plan.balance import Balance, Find
from shardfmt.plan.planner import Plan
from shardfmt.plan.randomness import Random, random_for

_TURNS = 2**16
_MOST_TRIALS = 64
_LEAST_LANE = 128


@dataclass(frozen=True)
class Source:
    """What the simulation needs to know of one source's rows."""

    plan: Plan
    costs: list[Array]
    """The cost of each row in some of its windows."""
    rows: float
    """The rows that it gives to the run."""


def expected(
    sources: Sequence[Source], lanes: int, ranks: int, batch_size: int, per_batch: bool
) -> tuple[float, float]:
    """The share of their time that ranks wait without balance, and with it.

    Lanes of rows like the sources' are made up, put through the real `Balance`, and dealt.
    """
    # With `per_batch` a step has one source, so each source's steps are like a run of its own.
    runs = [[each] for each in sources] if per_batch else [list(sources)]
    rows = np.array([sum(each.rows for each in run) for run in runs])
    steps = [_mean_step(run, lanes, ranks, batch_size) for run in runs]
    busy, taken = np.tensordot(rows, steps, 1).T
    without, balanced = (1 - busy / taken).clip(0).tolist()
    return without, balanced


def _mean_step(sources: list[Source], lanes: int, ranks: int, batch_size: int) -> Array:
    """Without balance and with it: a step's cost on the average rank, and on the slowest."""
    step = ranks * batch_size
    # A long run is cut to whole steps. In a short one, the ranks that lack a last row wait too.
    enough = -(-max(_TURNS, _LEAST_LANE * lanes) // step) * step
    turns = max(1, min(int(sum(each.rows for each in sources)), enough))
    offsets, lane = divided(np.arange(turns), lanes)
    found = []
    for trial in range(max(1, min(_MOST_TRIALS, _TURNS // turns))):
        random = random_for("waiting", trial)
        source, number, cost = _made_up_lanes(sources, lanes, -(-turns // lanes), random)
        balance = Balance.of_plans([each.plan for each in sources], ("waiting", trial))
        moved = balance.offsets(lane, offsets, turns // lanes, _finder(source, number))
        dealt = np.stack([random.permutation(cost[lane, offsets]), cost[lane, moved]])
        dealt = np.pad(dealt, [(0, 0), (0, -turns % step)])
        by_rank = dealt.reshape(2, -1, batch_size, ranks).sum(axis=2)
        found.append(np.stack([by_rank.mean(axis=2), by_rank.max(axis=2)], axis=1).mean(axis=2))
    mean: Array = np.mean(found, axis=0)
    return mean


def _finder(source: Ints, number: Ints) -> Find:
    """All the rows count as one pass."""
    return lambda lanes, offsets: (source[lanes, offsets], 0 * lanes, number[lanes, offsets])


def _made_up_lanes(
    sources: list[Source], lanes: int, length: int, random: Random
) -> tuple[Ints, Ints, Array]:
    """For each place in each lane: its row's source, its number in its window, and its cost.

    Each source goes round through its windows, and the lanes take one stretch of that each.
    """
    # Like a mix, this gives every stretch of a lane its share of each source.
    edges = np.cumsum([each.rows for each in sources])
    draws = costs.quantiles(np.arange(lanes * length) + random.randint(2**20))
    source = edges.searchsorted(draws * edges[-1], side="right")
    number, cost = np.empty_like(source), np.empty(len(source))
    for index, each in enumerate(sources):
        here = np.flatnonzero(source == index)
        numbers = np.concatenate([np.arange(len(window)) for window in each.costs])
        known = np.concatenate([window[costs.known_order(window, random)] for window in each.costs])
        rows = (np.arange(len(here)) + random.randint(len(known))) % len(known)
        number[here], cost[here] = numbers[rows], known[rows]
    return source.reshape(lanes, -1), number.reshape(lanes, -1), cost.reshape(lanes, -1)
