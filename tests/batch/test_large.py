import numpy as np
import pytest

import shardfmt
from shardfmt import StreamingDataset
from shardfmt.batch import plain as large
from tests.support import loader, plain, write


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Large samples in shards of several types: labels widen, and a column appears."""
    random = np.random.default_rng(0)
    records = (
        {"image": {"bytes": random.bytes(150_000)}, "label": n**3, "ids": np.arange(n % 4)}
        | ({"late": "x"} if n > 60 else {})
        for n in range(90)
    )
    data = write(tmp_path_factory.mktemp("large"), records, shard_size="1MB")
    assert len(data._reader.shard_schemas) > 1
    return data


# With its lists of integers, which are stored narrow, the dataset is read as small samples are.
NO_LISTS = ["image", "label", "late"]


@pytest.mark.parametrize("columns", [NO_LISTS, [*NO_LISTS, "ids"]])
@pytest.mark.parametrize("lanes", [None, 1, 7])
def test_large_samples_stream_as_random_access_reads_them(data, lanes, columns):
    options = {"batch_size": 4, "shuffle": True, "window_size": "3MB", "lanes": lanes}
    ranks = [
        StreamingDataset(data, rank=r, world_size=4, columns=columns, **options) for r in range(4)
    ]
    found = [sample for rank in ranks for sample in rank]
    real = sorted((s for s in found if s["__index__"] >= 0), key=lambda s: s["__index__"])
    assert len(found) == 92
    assert plain(real) == plain(
        [{k: s[k] for k in [*columns, "__id__", "__index__"]} for s in data]
    )
    if "ids" in columns:
        assert {s["ids"].dtype for s in real} == {data[3]["ids"].dtype}


@pytest.mark.parametrize("lanes", [1, 7])
def test_a_rank_makes_values_of_only_its_own_large_samples(data, lanes, monkeypatch):
    made, to_samples = [], large.to_samples
    monkeypatch.setattr(
        large, "to_samples", lambda run, at, kind: made.extend(at) or to_samples(run, at, kind)
    )
    options = {"batch_size": 3, "shuffle": True, "lanes": lanes, "columns": NO_LISTS}
    dataset = StreamingDataset(data, rank=1, world_size=30, **options)
    assert sorted(sample["__index__"] for sample in dataset) == sorted(made)


def test_chosen_columns_of_large_samples_come_in_batches(data):
    batches = list(loader(data, batch_size=45, columns=["late"]))
    assert [set(batch) for batch in batches] == [{"late", "__id__", "__index__"}] * 2
    assert batches[1]["late"] == [None] * 16 + ["x"] * 29


@pytest.mark.parametrize("columns", [None, ["label"]])
def test_large_and_small_samples_mix(data, tmp_path, columns):
    small = write(tmp_path, ({"label": -n} for n in range(1, 31)))
    mix = shardfmt.Mix({data: 1, small: 1}, by="repeats")
    labels = [
        s["label"] for s in StreamingDataset(mix, batch_size=8, shuffle=True, columns=columns)
    ]
    assert sorted(labels) == [*range(-30, 0), *(n**3 for n in range(90))]


@pytest.mark.parametrize(("columns", "share"), [(None, 0.5), (["n"], 0)])
def test_plan_counts_the_large_values_that_a_rank_reads(tmp_path, columns, share):
    random = np.random.default_rng(0)
    data = write(tmp_path, ({"n": n, "image": random.bytes(50_000)} for n in range(40)))
    counts = loader(data, batch_size=2, columns=columns, rank=0, world_size=2).dataset.plan()
    assert counts["dataset_bytes"] == pytest.approx(2e6, rel=0.02)
    assert counts["bytes_read_per_rank"] == pytest.approx(share * 2e6, abs=40_000)
    assert counts["memory_per_rank"] == pytest.approx(share * 200_000, abs=20_000)
