"""Mixes whose sources have one fingerprint, but other files or other joined columns."""

from itertools import islice

import numpy as np
import pytest

from shardfmt import Budget, Mix, Pack
from tests.support import loader, plain, write

COUNT = 200


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    records = [{"input_ids": np.arange(1, 3 + n % 20)} for n in range(COUNT)]
    return [
        write(tmp_path_factory.mktemp(name), records, compression=name) for name in ("zstd", "none")
    ]


def both(first, second):
    return Mix({first: 1, second: 1}, by="repeats")


@pytest.mark.parametrize("changes", [{}, {"seed": 1}, {"layout": Pack(48)}])
def test_a_dataset_mixes_with_its_uncompressed_copy(twins, tmp_path, changes):
    def batches(mix):
        options = {"batch_size": 4, "shuffle": True, "layout": Pack(32)}
        before, after = loader(mix, **options), loader(mix, **options | changes)
        first = list(islice(before, 5))
        after.load_state_dict(before.state_dict(), allow_changes=True)
        return plain([*first, *after])

    copy = write(tmp_path, twins[0])
    assert copy.fingerprint == twins[0].fingerprint == twins[1].fingerprint
    assert batches(both(*twins)) == batches(both(twins[0], copy))


def test_an_earlier_selection_may_be_from_the_other_twin(twins):
    old = twins[0].select(range(150))
    before, after = (loader(each, batch_size=10) for each in (old, twins[1].select(range(100))))
    next(iter(before))
    after.load_state_dict(before.state_dict(), allow_changes=True, earlier=[old])
    assert [int(n) for batch in after for n in batch["__index__"]] == list(range(10, 100))


def test_a_trace_names_each_twin(twins):
    stream = loader(both(*twins), batch_size=32)
    next(iter(stream))
    found = {(each["source"], each["dataset"]) for each in stream.samples_at(0)}
    assert found == {(n, each._reader.store.location) for n, each in enumerate(twins)}


def test_each_join_of_one_dataset_keeps_the_budget_by_its_own_column(twins, tmp_path):
    data, ids = twins[0], twins[0].column("__id__")
    views = [
        data.join(write(tmp_path / str(cost), ({"__id__": each, "cost": cost} for each in ids)))
        for cost in (1, 5)
    ]
    batches = list(loader(both(*views), batch_size=Budget(20, column="cost"), shuffle=True))
    assert max(int(batch["cost"].sum()) for batch in batches) == 20
    assert sum(len(batch["cost"]) for batch in batches) == 2 * COUNT
