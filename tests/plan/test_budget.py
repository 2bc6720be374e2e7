"""Cutting samples into batches within a budget, from their sizes alone."""

import numpy as np
import pytest

from shardfmt.errors import UsageError
from shardfmt.plan.budget import Budget, batch_sizes, batches
from shardfmt.plan.randomness import random_for


def greedy(sizes, limit):
    left, rows = sorted(sizes.tolist(), reverse=True), []
    while left:
        count = 1
        while count < len(left) and (count + 1) * left[0] <= limit:
            count += 1
        rows.append(count)
        left = left[count:]
    return rows


def random_sizes(random):
    count = int(random.integers(0, 300))
    return [
        random.uniform(1, 30, count),
        random.integers(0, 31, count),
        random.integers(0, 301, count) / 10,  # Products of these round to either side of a limit.
        np.minimum(random.pareto(1, count), 30).astype(np.float32),
        np.full(count, 7),
    ][random.integers(5)]


@pytest.mark.parametrize("seed", range(4))
def test_every_shuffle_gives_as_many_batches_all_within_the_limit(seed):
    random = np.random.default_rng(seed)
    for _ in range(40):
        sizes, limit = random_sizes(random), int(random.integers(300, 2000)) / 10
        assert batch_sizes(sizes, limit).tolist() == greedy(sizes, limit)
        for shuffle in None, random_for(seed):
            order, rows = batches(sizes, limit, shuffle)
            assert sorted(order) == list(range(len(sizes)))
            assert rows.tolist() == greedy(sizes, limit)
            for batch in np.split(sizes[order], rows.cumsum())[:-1]:
                assert len(batch) * float(batch.max()) <= limit


def test_shuffles_change_who_shares_a_batch_even_where_no_two_sizes_are_equal():
    sizes = np.random.default_rng(0).uniform(1, 30, 2000)

    def shared(epoch):
        order, rows = batches(sizes, 200, random_for(epoch))
        return {frozenset(batch.tolist()) for batch in np.split(order, rows.cumsum()[:-1])}

    assert len(shared(0) & shared(1)) < len(shared(0)) / 10


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf"), "200", None, True])
def test_a_limit_must_be_a_number_above_zero(limit):
    with pytest.raises(UsageError, match="must be a number above 0"):
        Budget(limit)


def test_equal_limits_of_any_type_are_one_budget():
    assert {repr(Budget(limit)) for limit in (200, 200.0, np.int32(200), np.float32(200))} == {
        "Budget(limit=200, column=None)"
    }
