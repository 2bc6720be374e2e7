"""Dealing is checked for every small case, as it needs no files."""

import itertools

import numpy as np
import pytest

from shardfmt.plan.deal import Deal
from shardfmt.plan.lanes import Lanes


def batches(deal, rank, step=0):
    """Each batch's turns, with filler as the negative of the turn that it copies, less one."""
    dealt = (deal.turns(rank, np.array([each])) for each in range(step, deal.steps))
    return [np.where(filler, -turns - 1, turns).tolist() for turns, filler in dealt]


@pytest.mark.parametrize("tail", ["pad", "fill", "drop"])
@pytest.mark.parametrize(("ranks", "size"), list(itertools.product([1, 2, 3, 5], [1, 2, 3])))
def test_ranks_get_equal_batches_and_each_turn_once(tail, ranks, size):
    for rows in range(3 * ranks * size + 2):
        deal = Deal(0, rows, ranks, size, tail)
        dealt = [batches(deal, rank) for rank in range(ranks)]
        assert len({tuple(map(len, each)) for each in dealt}) == 1
        assert sum(map(len, dealt[0])) == deal.rows_per_rank
        real = sorted(turn for each in dealt for batch in each for turn in batch if turn >= 0)
        assert real == list(range(rows - rows % (ranks * size) if tail == "drop" else rows))
        if tail == "pad":
            assert deal.rows_per_rank == -(-rows // ranks)
        else:
            assert all(len(batch) == size for batch in dealt[0])
        if size > 1 and rows >= ranks:
            assert all(max(batch) >= 0 for each in dealt for batch in each)

        for rank, step in itertools.product(range(ranks), range(deal.steps + 1)):
            resumed = Deal(int(deal.taken(np.array(step))), rows, ranks, size, tail)
            assert batches(resumed, rank) == dealt[rank][step:]
        for rank in range(ranks):
            needed = np.full(rows, -1)
            for step, batch in enumerate(dealt[rank]):
                needed[[turn if turn >= 0 else -turn - 1 for turn in batch]] = step
            assert deal.steps_of(rank, np.arange(rows)).tolist() == needed.tolist()


@pytest.mark.parametrize("seed", range(100))
def test_lanes_cut_anew_any_number_of_times_give_each_row_once(seed):
    random = np.random.default_rng(seed)
    rows, progress, seen = int(random.integers(0, 60)), (), []
    for is_last in (False, False, False, False, True):
        lanes = Lanes(rows, int(random.choice([1, 2, 3, 7, 80])), progress)
        turns = np.arange(lanes.taken, lanes.turns)
        expected = np.full(rows, -1)
        expected[lanes.positions(turns)] = turns
        assert lanes.turns_of(np.arange(rows)).tolist() == expected.tolist()
        count = len(turns) if is_last else int(random.integers(0, len(turns) // 2 + 1))
        seen += lanes.positions(turns[:count]).tolist()
        progress = lanes.progress(lanes.taken + count)
    assert sorted(seen) == list(range(rows))
