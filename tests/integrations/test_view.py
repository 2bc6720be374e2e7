"""The map view on its own. `test_trainers.py` puts it under the real trainers."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, default_collate

import shardfmt
from shardfmt import Mix, Pack, Pad, StreamingDataset, UsageError
from shardfmt.plan.history import Position
from shardfmt.plan.numbering import Numbering
from shardfmt.read.reader import Reader
from tests.support import loader, plain, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")

LAYOUTS = [
    None,
    Pad(32, with_index=True),
    Pad(8, overlong="split", group_by_length=4, with_index=True),
    Pack(16, with_index=True),
    Pack(16, strategy="concat", with_index=True),
    Pack(16, strategy="in-order", overlong="truncate", with_index=True),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(0, 30, 53)
    return write_tokens(tmp_path_factory.mktemp("data"), lengths, shard_size=500)


@pytest.fixture(scope="module")
def mix(data, tmp_path_factory):
    other = write_tokens(tmp_path_factory.mktemp("other"), [3, 9, 20, 5, 7], shard_size=500)
    return Mix({data: 2, other: 1})


def real(rows):
    return [repr(plain(row)) for row in rows if np.max(plain(row["__index__"])) >= 0]


@settings(max_examples=120)
@example(layout=None, ranks=2, batch_size=2, tail="pad", shuffle=True, is_mix=False, epoch=0)
@given(
    layout=st.sampled_from(LAYOUTS),
    ranks=st.integers(1, 4),
    batch_size=st.integers(1, 5),
    tail=st.sampled_from(["pad", "fill", "drop"]),
    shuffle=st.booleans(),
    is_mix=st.booleans(),
    epoch=st.integers(0, 2),
)
def test_in_any_order_the_view_holds_the_rows_that_the_ranks_stream(
    data, mix, layout, ranks, batch_size, tail, shuffle, is_mix, epoch
):
    options = {"layout": layout, "batch_size": batch_size, "tail": tail, "shuffle": shuffle}
    source, options = mix if is_mix else data, options | {"world_size": ranks, "window_size": 3000}
    datasets = [StreamingDataset(source, rank=rank, **options) for rank in range(ranks)]
    views = [dataset.as_map() for dataset in datasets]
    for dataset in datasets:
        dataset.set_epoch(epoch)
    length, streamed = len(views[0]), [row for dataset in datasets for row in dataset]
    assert ranks == 1 or length % (ranks * batch_size) == 0

    batches = [range(length)[start : start + batch_size] for start in range(0, length, batch_size)]
    in_order = [
        row for k, each in enumerate(batches) for row in views[k % ranks].__getitems__(each)
    ]
    assert Counter(real(in_order)) == Counter(real(streamed))
    assert real(in_order) == real(in_order[: views[0].total_dataset_length])
    order = np.random.default_rng(0).permutation(length).tolist()
    assert plain(views[0].__getitems__(order)) == plain([in_order[i] for i in order])


@given(ranks=st.integers(1, 9), batch_size=st.integers(1, 9), lanes=st.sampled_from([None, 1, 3]))
def test_spread_filler_leaves_no_rank_without_a_sample(data, ranks, batch_size, lanes):
    options = {"batch_size": batch_size, "world_size": ranks, "lanes": lanes}
    dataset = StreamingDataset(data, shuffle=True, rank=0, **options)
    numbering = Numbering(dataset._share(Position()), spread=True)
    positions, filler = numbering.rows(np.arange(len(numbering)))
    assert sorted(positions[~filler]) == list(range(len(data)))
    assert batch_size == 1 or not filler[::batch_size].any()


def test_an_unshuffled_view_is_in_dataset_order(data):
    view = StreamingDataset(data, batch_size=4, rank=1, world_size=2).as_map()
    assert [row["__index__"] for row in view] == [*range(53), -1, -1, -1]
    assert view[-4]["__index__"] == 52


@pytest.mark.parametrize("layout", [Pad(), Pad(multiple_of=8, max_length=24, overlong="truncate")])
def test_rows_from_all_over_collate(data, layout):
    view = StreamingDataset(data, batch_size=2, layout=layout, shuffle=True).as_map()
    width = default_collate([view[i] for i in range(len(view))])["input_ids"].shape[1]
    batches = list(DataLoader(view, batch_size=2, shuffle=True))
    assert max(batch["input_ids"].shape[1] for batch in batches) == width
    assert min(batch["input_ids"].shape[1] for batch in batches) < width


@pytest.fixture
def decoded(monkeypatch):
    sizes, decode = [], Reader.decode

    def counting(self, spans, number, data):
        sizes.append(int(spans.raw_size[number]))
        return decode(self, spans, number, data)

    monkeypatch.setattr(Reader, "decode", counting)
    return sizes


def test_a_rank_decodes_its_share_and_a_random_sampler_each_block_once(tmp_path, decoded):
    data = write_tokens(tmp_path, [50] * 2001, shard_size=5000)
    total = int(data._reader.runs.raw_size.sum())
    options = {"batch_size": 4, "shuffle": True, "window_size": total // 16, "world_size": 4}
    view = StreamingDataset(data, rank=1, **options).as_map()
    own = [range(start, start + 4) for start in range(4, len(view), 16)]
    for first, most in [(0, 0.45), (len(own) * 3 // 4, 0.25)]:
        decoded.clear()
        list(DataLoader(pickle.loads(pickle.dumps(view)), batch_sampler=own[first:]))
        assert 0 < sum(decoded) < most * total
    decoded.clear()
    list(DataLoader(view, batch_size=1, sampler=np.random.default_rng(0).permutation(500) * 4 + 3))
    assert sum(decoded) < 1.3 * total


def test_reading_out_of_order_at_a_high_cost_gets_a_warning(data, monkeypatch):
    monkeypatch.setattr("shardfmt.torch.map_view._COSTLY", 1000)
    view = StreamingDataset(data, batch_size=4, layout=Pad()).as_map()
    with pytest.warns(UserWarning, match='train_sampling_strategy="sequential"'):
        list(DataLoader(view, batch_size=4, shuffle=True))


def test_persistent_workers_follow_the_epoch_of_the_view_and_of_its_dataset(data):
    options = {"batch_size": 4, "layout": Pad(with_index=True), "shuffle": True}
    dataset, reference = StreamingDataset(data, **options), loader(data, **options)
    view = dataset.as_map()
    view.__getitems__(range(4))  # The workers inherit a stream that is under way.
    batches = DataLoader(view, batch_size=4, num_workers=2, persistent_workers=True)
    for epoch, owner in enumerate([view, dataset, view]):
        owner.set_epoch(epoch)
        assert plain(list(batches)) == plain(list(reference))


def test_a_datasets_epoch_reaches_a_view_that_only_workers_read(data):
    options = {"batch_size": 4, "layout": Pad(with_index=True), "shuffle": True}
    view = pickle.loads(pickle.dumps(StreamingDataset(data, **options).as_map()))
    rows, reference = Subset(view, range(len(view))), loader(data, **options)
    batches = DataLoader(rows, batch_size=4, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        view._dataset.set_epoch(epoch)
        assert plain(list(batches)) == plain(list(reference))


@pytest.mark.parametrize("attention", ["segment_ids", "causal_mask"])
def test_rows_carry_the_attention_that_the_loader_adds(data, attention):
    dataset = StreamingDataset(data, batch_size=4, layout=Pack(16, attention=attention))
    expected = list(shardfmt.StreamingDataLoader(dataset, num_workers=1))
    assert len(expected[0]) == 4
    for rows in (dataset, dataset.as_map()):
        assert plain(list(DataLoader(rows, batch_size=4))) == plain(expected)


def test_attention_that_cannot_be_added_is_refused(data):
    dataset = StreamingDataset(data, batch_size=4, layout=Pack(16, attention="cu_seqlens"))
    assert "cu_seqlens" in next(iter(shardfmt.StreamingDataLoader(dataset)))
    for attempt in (dataset.as_map, dataset.__iter__):
        with pytest.raises(UsageError, match="describes a whole batch"):
            attempt()
    with pytest.raises(UsageError, match="still holds that tensor"):
        list(shardfmt.StreamingDataLoader(dataset, collate_fn=len))


def test_the_usual_call_on_a_loaders_sampler_chooses_the_epoch(data):
    ours, expected = (loader(data, batch_size=4, shuffle=True) for _ in range(2))
    ours.sampler.set_epoch(3)
    expected.set_epoch(3)
    assert plain(list(ours)) == plain(list(expected))
