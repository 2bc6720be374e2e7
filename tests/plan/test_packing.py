import numpy as np
import pytest

from shardfmt import Pack, Pad
from shardfmt.plan import packing, windows
from shardfmt.plan.randomness import random_for
from shardfmt.plan.rules import rules_of


def one_by_one_best_fit(lengths, width):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [n for n, room in enumerate(rooms) if room >= length]
        if fitting:
            rooms[min(fitting, key=rooms.__getitem__)] -= length
        else:
            rooms.append(width - length)
    return sorted(rooms)


@pytest.mark.parametrize("seed", range(40))
def test_best_fit_over_the_histogram_leaves_the_same_gaps_as_one_piece_at_a_time(seed):
    random = np.random.default_rng(seed)
    width = int(random.integers(1, 70))
    lengths = random.integers(1, random.integers(1, width + 1) + 1, random.integers(1, 300))
    arranged = rules_of(Pack(width)).arrange(lengths, None)
    used = [
        lengths[arranged.order[first : first + count]].sum()
        for first, count in zip(arranged.first, arranged.count, strict=True)
    ]
    assert sorted(width - np.array(used)) == one_by_one_best_fit(lengths.tolist(), width)


def test_best_fit_fills_rows_of_skewed_lengths():
    lengths = np.random.default_rng(0).lognormal(4.5, 1, 50_000).astype(int).clip(5, 2048)
    assert lengths.sum() / (packing.best_fit(np.bincount(lengths), 2048, None).rows * 2048) > 0.999


def test_in_order_starts_a_row_only_when_the_next_piece_does_not_fit():
    assert packing.in_order(np.cumsum([0, 4, 4, 2, 9, 2, 1, 1]), 10, None).tolist() == [3, 1, 3]
    assert packing.in_order(np.cumsum([0, 4, 4, 2, 9, 2, 1, 1]), 10, 2).tolist() == [2, 1, 1, 2, 1]


@pytest.mark.parametrize("strategy", ["best-fit", "in-order", "concat"])
@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
@pytest.mark.parametrize("most", [None, 1, 3])
def test_the_number_of_rows_is_known_beforehand_for_every_shuffle(strategy, overlong, most):
    layout = Pack(16, strategy=strategy, overlong=overlong, max_samples=most)
    for seed in range(15):
        random = np.random.default_rng(seed)
        lengths = random.integers(0, random.choice([1, 5, 17, 60]), random.integers(1, 80))
        for shuffle in (None, random_for(seed), random_for(seed, 1)):
            arranged = rules_of(layout).arrange(lengths, shuffle)
            assert len(arranged.count) == rules_of(layout).count(lengths)[0]
            assert arranged.count.max(initial=0) <= (most or 16)
            assert arranged.pieces.length.sum() == lengths.sum()


def test_grouping_by_length_saves_most_padding_at_any_batch_size():
    lengths = np.random.default_rng(0).integers(1, 500, 20_000)
    for size in (7, 32):
        padding = []
        for grouped in (False, True):
            order = rules_of(Pad(group_by_length=grouped)).arrange(lengths, random_for(0)).order
            batches = lengths[order][: len(order) // size * size].reshape(-1, size)
            padding.append((batches.max(axis=1, keepdims=True) - batches).sum())
        assert padding[1] < padding[0] / 10


def test_each_shuffled_window_draws_from_all_over_the_dataset():
    grouped = windows.group(np.full(1000, 10), 100, random_for(0))
    assert sorted(grouped.members) == list(range(1000))
    assert all((grouped.runs(w) // 100).tolist() == list(range(10)) for w in range(len(grouped)))


def test_seed_and_epoch_are_hashed_together_and_not_added():
    assert random_for(0, 1).permutation(50).tolist() != random_for(1, 0).permutation(50).tolist()
