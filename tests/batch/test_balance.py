"""`Pack(balance=True)`, from datasets on disk."""

import numpy as np
import pytest

from shardfmt import Mix, Pack
from tests.batch.test_budget import on_ranks, steps_of
from tests.support import loader, write

WIDTH = 256


@pytest.fixture(autouse=True)
def _small_model(monkeypatch):
    """Attention weighs as much in these short rows as it does in rows of 32,768 tokens."""
    monkeypatch.setattr("shardfmt.plan.costs._DOUBLING_LENGTH", WIDTH * 3 // 2)


def documents(path, count, mean):
    lengths = np.random.default_rng(0).lognormal(mean, 1.3, count).astype(int) + 1
    records = ({"input_ids": np.full(length, 1 + n % 200)} for n, length in enumerate(lengths))
    return write(path, records, shard_size=20_000)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("balance") / "data", 2000, 4)


def packed(balance, strategy="best-fit"):
    return Pack(WIDTH, balance=balance, strategy=strategy, with_index=True)


def rows_in(batches):
    rows = (tuple(row) for batch in batches for row in batch["__index__"].tolist())
    return [row for row in rows if max(row) >= 0]


def waiting(steps):
    def cost(batch):
        lengths = [
            np.unique(row[row >= 0], return_counts=True)[1] for row in batch["__index__"].numpy()
        ]
        return sum((n * (1 + n / (WIDTH * 1.5))).sum() for n in lengths)

    costs = np.array([list(map(cost, step)) for step in steps])
    return 1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum()


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("best-fit", {"batch_size": 1, "shuffle": True}),
        ("best-fit", {"batch_size": 1, "shuffle": False}),
        ("best-fit", {"batch_size": 3, "shuffle": True, "lanes": 8}),
        ("in-order", {"batch_size": 1, "shuffle": True}),
        ("concat", {"batch_size": 1, "shuffle": True}),
    ],
)
def test_balance_cuts_the_waiting_as_plan_expects_and_keeps_the_rows(data, strategy, options):
    found, rows = {}, {}
    for balance in False, True:
        loaders = on_ranks(data, 4, layout=packed(balance, strategy), **options)
        steps = steps_of(loaders)
        found[balance], rows[balance] = waiting(steps), sorted(rows_in(sum(steps, ())))
    assert rows[True] == rows[False]
    assert found[True] < found[False] / 3
    plan = loaders[0].dataset.plan()
    assert plan["waiting"] == pytest.approx(found[False], rel=0.25)
    assert plan["waiting_balanced"] == pytest.approx(found[True], abs=0.01)


def test_balance_reads_no_more(data):
    def fetched(balance):
        options = {"batch_size": 2, "shuffle": True, "window_size": 60_000}
        loaders = on_ranks(data, 3, layout=packed(balance), **options)
        steps_of(loaders)
        return [(each.stats()["bytes_fetched"], each.stats()["requests"]) for each in loaders]

    assert fetched(True) == fetched(False)
    whole = loader(data, batch_size=1).dataset.plan()["dataset_bytes"]
    assert all(0 < size < whole for size, _ in fetched(True))


def test_sources_of_unlike_cost_are_balanced_against_each_other(data, tmp_path):
    mix = Mix({data: 1, documents(tmp_path / "short", 6000, 1.5): 2}, by="repeats")
    options = {"batch_size": 1, "shuffle": True}
    without, balanced = (
        waiting(steps_of(on_ranks(mix, 4, layout=packed(b), **options))) for b in (False, True)
    )
    assert balanced < without / 3


def test_fixed_lanes_give_the_same_global_batches_on_any_world_size(data):
    def global_batches(ranks):
        options = {"batch_size": 8 // ranks, "shuffle": True, "lanes": 4, "tail": "drop"}
        steps = steps_of(on_ranks(data, ranks, layout=packed(True), **options))
        return [sorted(rows_in(step)) for step in steps]

    assert global_batches(1) == global_batches(4)


@pytest.mark.parametrize("seed", range(2))
def test_every_row_comes_once_through_resumes_on_other_clusters(data, seed):
    random = np.random.default_rng(seed)
    options = {"layout": packed(True), "shuffle": seed > 0, "seed": seed, "window_size": 100_000}
    state, seen = None, []
    for count in (*random.integers(1, 12, 8), 10**6):
        ranks, batch_size = random.integers(1, 5, 2).tolist()
        loaders = on_ranks(data, ranks, state, batch_size=batch_size, **options)
        seen += rows_in(b for _, *step in zip(range(count), *loaders, strict=False) for b in step)
        state = loaders[0].state_dict()
    assert sorted(seen) == sorted(rows_in(loader(data, batch_size=64, **options)))


def test_a_view_gives_each_row_once_whether_it_is_read_in_order_or_not(data):
    options = {"batch_size": 8, "layout": packed(True), "shuffle": True}
    view = loader(data, rank=0, world_size=3, **options).dataset.as_map()
    batches = [view.__getitems__(range(first, first + 8)) for first in range(0, len(view), 8)]
    rows = [tuple(row["__index__"].tolist()) for batch in batches for row in batch]
    assert sorted(row for row in rows if max(row) >= 0) == sorted(rows_in(loader(data, **options)))
    assert [tuple(view[n]["__index__"].tolist()) for n in (500, 3)] == [rows[500], rows[3]]
