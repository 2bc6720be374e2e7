"""Resuming where a joined column decides the rows, which no fingerprint shows."""

import random

import pytest

import shardfmt
from shardfmt import Budget, Pad, UsageError
from tests.support import loader, write

PAIRS = {"column": ["chosen", "rejected"], "with_index": True}
WAYS = {
    "budget": {"batch_size": Budget(12, column="size")},
    "budget, led by the other side": {"batch_size": Budget(12, column="own"), "columns": ["size"]},
    "budget of pairs": {"batch_size": Budget(12), "layout": Pad(**PAIRS)},
    "grouped pairs": {"batch_size": 1, "layout": Pad(group_by_length=True, **PAIRS)},
}


def grown(path, count):
    first = len(shardfmt.open(path)) if path.exists() else 0
    numbers = range(first, first + count)
    return write(path, ({"n": n, "own": 1 + n % 5, "chosen": [1]} for n in numbers), append=True)


def sized(data, path, sizes):
    pairs = zip(data.column("__id__"), sizes, strict=True)
    records = ({"__id__": each, "size": size, "rejected": [2] * size} for each, size in pairs)
    return data.join(write(path, records, append=True))


def taken(batches, count=None):
    steps = zip(range(len(batches) if count is None else count), batches, strict=False)
    return [batch["__index__"].tolist() for _, batch in steps]


@pytest.mark.parametrize("way", ["budget", "budget of pairs", "grouped pairs"])
@pytest.mark.parametrize("seed", range(3))
def test_other_sizes_need_the_old_join_and_then_repeat_nothing(tmp_path, way, seed):
    dice, data = random.Random(seed), grown(tmp_path / "data", 40)
    sizes = [dice.randint(1, 6) for _ in data]
    old, new = sized(data, tmp_path / "old", sizes), sized(data, tmp_path / "new", sizes[::-1])
    first, second = (loader(each, shuffle=True, **WAYS[way]) for each in (old, new))
    before = taken(first, 5)
    with pytest.raises(UsageError, match="allow_changes"):
        second.load_state_dict(first.state_dict())
    with pytest.raises(UsageError, match=r"joined columns.*\n.*earlier="):
        second.load_state_dict(first.state_dict(), allow_changes=True)
    second.load_state_dict(first.state_dict(), allow_changes=True, earlier=[old])
    assert [[piece["index"] for piece in second.samples_at(n)] for n in range(5)] == before
    after = [batch["__index__"].tolist() for batch in second]
    assert sorted(n for batch in before + after for n in batch) == list(range(40))


def test_a_join_whose_leader_was_replaced_is_refused(tmp_path):
    data = grown(tmp_path / "data", 20)
    old, new = (sized(data, tmp_path / str(size), [size] * 20) for size in (1, 2))
    layout = Pad(column=["rejected", "chosen"], with_index=True)
    first, second = (loader(each, batch_size=2, layout=layout) for each in (old, new))
    taken(first, 2)
    with pytest.raises(UsageError, match="2 has now replaced"):
        second.load_state_dict(first.state_dict(), allow_changes=True, earlier=[old])
    second.load_state_dict(first.state_dict(), allow_changes=True)
    assert taken(second, 1) == [[0, 1]]


@pytest.mark.parametrize("way", WAYS)
def test_the_same_join_serves_another_seed_and_the_old_one_an_append(tmp_path, way):
    old = sized(grown(tmp_path / "data", 30), tmp_path / "sizes", [1, 2, 3] * 10)
    first, second = (loader(old, shuffle=True, seed=seed, **WAYS[way]) for seed in (0, 1))
    before = taken(first, 2)
    second.load_state_dict(first.state_dict(), allow_changes=True)
    before += taken(second, 1)

    data = grown(tmp_path / "data", 6)
    sized(data.select(range(30, 36)), tmp_path / "sizes2", [4] * 6)
    shardfmt.merge([tmp_path / "sizes2"], tmp_path / "sizes", append=True)
    third = loader(data.join(shardfmt.open(tmp_path / "sizes")), shuffle=True, **WAYS[way])
    third.load_state_dict(second.state_dict(), allow_changes=True, earlier=[old])
    after = [batch["__index__"].tolist() for batch in third]
    assert sorted(n for batch in before + after for n in batch) == list(range(36))
