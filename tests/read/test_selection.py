"""`Selection` against a plain mask."""

import pickle

import numpy as np
import pytest

from shardfmt.read.selection import PAGE, Selection


def draw_mask(random):
    """Stretches that are full, empty, sparse or dense, and end on and off the edges of pages."""
    sizes = random.choice([1, 7, PAGE - 1, PAGE, 2 * PAGE + 3], random.integers(1, 6))
    return np.concatenate([random.random(n) < random.choice([0, 0.01, 0.9, 1]) for n in sizes])


@pytest.mark.parametrize("seed", range(40))
def test_a_selection_answers_as_its_mask_does(seed):
    random = np.random.default_rng(seed)
    mask, other = draw_mask(random), draw_mask(random)
    chosen = np.flatnonzero(mask)
    selection = pickle.loads(pickle.dumps(Selection.of_flags(np.array_split(mask, 3))))
    indices, numbers = random.permutation(len(mask)), random.permutation(len(chosen))
    assert selection.count == len(chosen)
    assert np.array_equal(selection.contains(indices), mask[indices])
    assert np.array_equal(selection.before(indices), chosen.searchsorted(indices))
    assert np.array_equal(selection.positions(numbers), chosen[numbers])
    start, stop = sorted(random.integers(0, len(mask) + 1, 2))
    assert np.array_equal(selection.flags(start, stop), mask[start:stop])

    def digest_of(positions):
        return Selection.of_positions(positions).digest

    theirs, second = np.flatnonzero(other), Selection.of_flags([other])
    assert selection.digest == digest_of(chosen[numbers])
    assert (selection & second).digest == digest_of(np.intersect1d(chosen, theirs))
    assert (selection - second).digest == digest_of(np.setdiff1d(chosen, theirs))
    assert Selection.first(stop).digest == digest_of(np.arange(stop))
    assert selection.digest != digest_of(np.setxor1d(chosen, indices[:1]))


def test_a_billion_samples_but_for_a_few_take_little_memory():
    selection = Selection.first(10**9) - Selection.of_positions(np.array([5, 10**8]))
    assert selection.count == 10**9 - 2
    assert selection.positions(np.array([5, 10**8])).tolist() == [6, 10**8 + 2]
    assert len(pickle.dumps(selection)) < 5e6


def test_the_digest_that_saved_states_hold_stays_the_same():
    assert (
        Selection.of_positions(np.array([0, 3, 5000])).digest == "0b2293ebbbf15795a3f5ac5e23bd2761"
    )
