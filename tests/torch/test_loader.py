import copy
import gc
import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardfmt
from shardfmt import Pack, StreamingDataLoader, StreamingDataset, UsageError
from tests.support import loader, plain, python, write, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 30, 50)
    return write_tokens(tmp_path_factory.mktemp("data"), lengths, shard_size=500)


def shuffled(data, **options):
    return loader(data, **{"batch_size": 4, "shuffle": True, "window_size": 3000, **options})


def indices(batches):
    return [plain(batch["__index__"]) for batch in batches]


def epoch(data, number):
    each = shuffled(data)
    each.set_epoch(number)
    return indices(each)


def only_index(row):
    return row["__index__"]


def test_five_samples_on_two_ranks_make_two_batches_each_with_marked_filler(tmp_path):
    data = write(tmp_path, [{"n": n} for n in range(5)])
    ranks = [list(loader(data, batch_size=2, rank=rank, world_size=2)) for rank in range(2)]
    assert [indices(batches) for batches in ranks] == [[[0, 2], [4]], [[1, -1], [3]]]
    assert ranks[1][0]["n"].tolist() == [1, 1]


def test_ranks_yield_equal_batches_with_fewer_samples_than_ranks(tmp_path):
    data = write(tmp_path, [{"n": n} for n in range(3)])
    ranks = [loader(data, batch_size=2, rank=r, world_size=4, num_workers=2) for r in range(4)]
    assert [indices(each) for each in ranks] == [[[0]], [[1]], [[2]], [[-1]]]


def test_samples_longer_than_a_row_give_equal_counts_and_every_token_once(tmp_path):
    lengths = [10 + n % 10 for n in range(100)]
    data, seen = write_tokens(tmp_path, lengths), []
    for rank in range(4):
        each = loader(data, batch_size=4, layout=Pack(10), shuffle=True, rank=rank, world_size=4)
        batches = list(each)
        assert len(batches) == len(each) == 10
        seen += [token for b in batches for token in b["input_ids"].flatten().tolist() if token]
    assert sorted(seen) == list(range(1, sum(lengths) + 1))


def test_saving_and_loading_twice_equals_an_unbroken_run(data):
    seen, state = [], None
    for count in (3, 4, None):
        each = shuffled(data)
        if state:
            each.load_state_dict(state)
        seen += indices(islice(each, count))
        state = json.loads(json.dumps(each.state_dict()))
    assert seen == epoch(data, 0)
    following = shuffled(data)
    following.set_epoch(1)
    assert state == following.state_dict()


def test_resume_at_every_step_with_four_workers_some_of_them_finished(data):
    saving = shuffled(data, num_workers=3)
    states = [saving.state_dict() for _ in saving]
    resuming = shuffled(data, num_workers=4, torch_options={"persistent_workers": True})
    for step, state in enumerate(states, 1):
        resuming.load_state_dict(state)
        assert indices(resuming) == epoch(data, 0)[step:]
    assert indices(resuming) == epoch(data, 1)


@pytest.mark.parametrize(
    ("method", "persistent"),
    [("fork", False), ("fork", True), ("spawn", True), ("forkserver", True)],
)
def test_epochs_differ_and_do_not_depend_on_how_workers_start(data, method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    expected = [epoch(data, 0), epoch(data, 1)]
    assert expected[0] != expected[1]

    ours = shuffled(
        data, num_workers=2, transform=only_index, collate_fn=list, torch_options=options
    )
    assert [list(ours), list(ours)] == expected

    dataset = copy.deepcopy(pickle.loads(pickle.dumps(ours.dataset)))
    theirs = DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=list, **options)
    for number in (0, 1, 0):
        dataset.set_epoch(number)
        assert list(theirs) == expected[number]


def test_copies_of_a_dataset_keep_their_own_epoch(data):
    dataset = shuffled(data).dataset
    dataset.set_epoch(2)
    copies = [copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))]
    dataset.set_epoch(3)
    assert [indices(StreamingDataLoader(each)) for each in copies] == [epoch(data, 2)] * 2


def test_a_loader_in_use_can_be_pickled_and_copied(data):
    each = shuffled(data, num_workers=1, torch_options={"persistent_workers": True})
    assert indices(each) == epoch(data, 0)
    for other in (copy.deepcopy(each), pickle.loads(pickle.dumps(each))):
        assert plain(list(other)) == plain(list(StreamingDataLoader(_at(each.dataset, 1))))


def _at(dataset, number):
    dataset = copy.deepcopy(dataset)
    dataset.set_epoch(number)
    return dataset


def test_several_loaders_run_side_by_side(data, tmp_path):
    dataset = shuffled(data).dataset
    other = loader(write(tmp_path, [{"n": n} for n in range(52)]), batch_size=4, num_workers=2)
    loaders = [StreamingDataLoader(dataset), StreamingDataLoader(dataset, num_workers=2), other]
    for number in range(2):
        first, second, third = zip(*zip(*loaders, strict=True), strict=True)
        assert indices(first) == indices(second) == epoch(data, number)
        assert indices(third) == np.arange(52).reshape(13, 4).tolist()


def test_a_pass_keeps_its_epoch_when_another_is_set_while_its_workers_start(data):
    dataset = shuffled(data, transform=only_index).dataset
    batches = iter(DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=list))
    dataset.set_epoch(5)
    assert list(batches) == epoch(data, 0)


def test_an_old_pass_over_persistent_workers_goes_on_beside_a_new_one(data):
    each = shuffled(data, num_workers=2, torch_options={"persistent_workers": True})
    old = iter(each)
    first = next(old)
    unstarted = iter(each)
    new = iter(each)
    assert indices([first, *old]) == indices(unstarted) == indices(new) == epoch(data, 0)


def test_peeking_does_not_move_the_epoch_or_a_loaded_place(data):
    each = shuffled(data)
    next(iter(each))
    assert indices(islice(each, 5)) == epoch(data, 0)[:5]
    each.load_state_dict(each.state_dict())
    next(iter(each))
    assert indices(each) == epoch(data, 0)[5:]


def test_taking_exactly_len_batches_moves_to_the_next_epoch(data):
    each = shuffled(data)
    assert [indices(islice(each, len(each))) for _ in range(2)] == [epoch(data, 0), epoch(data, 1)]
    each.set_epoch(1)
    assert indices(each) == epoch(data, 1)


def test_setting_the_epoch_of_a_loaded_state_keeps_its_place(data):
    each = shuffled(data)
    each.set_epoch(3)
    list(islice(each, 5))
    resumed = shuffled(data)
    resumed.load_state_dict(each.state_dict())
    resumed.dataset.set_epoch(3)
    assert resumed.state_dict() == each.state_dict()
    assert indices(resumed) == epoch(data, 3)[5:]
    resumed.dataset.set_epoch(3)
    assert indices(resumed) == epoch(data, 3)


@pytest.mark.parametrize(
    ("change", "saved", "here"),
    [
        ({"seed": 8}, "seed: 0", "8 here"),
        ({"shuffle": False}, "shuffle: True", "False here"),
        ({"layout": Pack(32)}, "Pack(16,", "Pack(32,"),
        ({"layout": None}, "Pack(16,", "plain samples"),
        ({"window_size": 99}, "3000", "99 here"),
    ],
)
def test_a_state_from_other_options_is_refused_with_both_values(data, change, saved, here):
    state = shuffled(data, layout=Pack(16)).state_dict()
    with pytest.raises(UsageError) as error:
        shuffled(data, **{"layout": Pack(16), **change}).load_state_dict(state)
    assert saved in str(error.value) and here in str(error.value)


def test_a_state_from_other_data_is_refused_with_both_fingerprints(data, tmp_path):
    other = write_tokens(tmp_path, [3, 4])
    with pytest.raises(UsageError, match=f"{data.fingerprint}.*{other.fingerprint}"):
        shuffled(other).load_state_dict(shuffled(data).state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"plan_version": 3},
        {"epoch": -1},
        {"plan_version": 1, "progress": [[0, 1]]},
        {"plan_version": 1, "progress": [[1, 51]]},
        {"progress": 3},
    ],
)
def test_a_state_that_makes_no_sense_is_refused(data, change):
    each = shuffled(data)
    with pytest.raises(UsageError, match="state"):
        each.load_state_dict(each.state_dict() | change)


def test_a_state_survives_a_safe_torch_checkpoint(data, tmp_path):
    each = shuffled(data, layout=Pack(np.int64(16)), seed=np.int64(3), lanes=np.int32(2))
    next(iter(each))
    torch.save(each.state_dict(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == each.state_dict()


def test_collation_keeps_ragged_nested_and_none_values_as_lists(tmp_path):
    records = [
        {"n": 1, "x": 0.5, "ok": True, "v": [1, 2], "r": [1], "d": {"a": 1}, "m": 1, "t": "a"},
        {"n": 2, "x": 1.5, "ok": False, "v": [3, 4], "r": [2], "d": {"a": 2}, "m": None, "t": "b"},
        {"n": 3, "x": 2.5, "ok": True, "v": [5, 6], "r": [3, 4], "d": {"a": 3}, "m": 3, "t": "c"},
    ]
    batch = next(iter(loader(write(tmp_path, records), batch_size=2)))
    tensors = {key: held.dtype for key, held in batch.items() if isinstance(held, torch.Tensor)}
    assert tensors == {
        "n": torch.int64,
        "x": torch.float64,
        "ok": torch.bool,
        "v": torch.int64,
        "__index__": torch.int64,
    }
    assert {key: plain(batch[key]) for key in records[0]} == {
        key: [records[0][key], records[1][key]] for key in records[0]
    }


def test_columns_choose_what_is_read(tmp_path):
    data = write(tmp_path, [{"a": 1, "b": 2}])
    assert list(next(iter(StreamingDataset(data, batch_size=1, columns=["b"])))) == [
        "b",
        "__id__",
        "__index__",
    ]
    with pytest.raises(UsageError, match=r"no column 'c'.*'a', 'b'"):
        StreamingDataset(data, batch_size=1, columns=["c"])


def test_unshuffled_order_is_dataset_order_and_lanes_give_slices(data):
    def rank_one(**options):
        return list(
            StreamingDataset(
                data, batch_size=4, rank=1, world_size=2, transform=only_index, **options
            )
        )

    assert rank_one() == list(range(1, 50, 2))
    assert rank_one(lanes=2) == list(range(25, 50))


def test_replicas_get_the_same_batches(data):
    replicated = [indices(shuffled(data, rank=r, world_size=4, replication=2)) for r in range(4)]
    assert replicated == [indices(shuffled(data, rank=r // 2, world_size=2)) for r in range(4)]


def test_the_environment_gives_the_rank_when_it_is_needed(data, monkeypatch):
    each = shuffled(data)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert indices(each) == indices(shuffled(data, rank=1, world_size=3))
    monkeypatch.delenv("RANK")
    with pytest.raises(UsageError, match="RANK=None and WORLD_SIZE='3'"):
        len(each)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of 1 or more"),
        ({"tail": "keep"}, "tail must be one of 'pad', 'fill', 'drop'"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"world_size": 2}, "nothing says which rank"),
        ({"rank": 1}, "Pass both"),
        ({"rank": 0, "world_size": 3, "replication": 2}, "does not divide"),
        ({"layout": "pack"}, "layout must be"),
        ({"window_size": "big"}, "window_size must be a size"),
        ({"torch_options": {"shuffle": True}}, "does not take 'shuffle'"),
        ({"torch_options": {"batch_size": 5}}, "does not take 'batch_size'"),
        ({"transform": lambda row: None}, "transform returned None"),
    ],
)
def test_bad_options_are_named(data, options, message):
    with pytest.raises(UsageError, match=message):
        list(shuffled(data, **options))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("hook", ["transform", "collate_fn"])
def test_stop_iteration_in_a_users_function_does_not_end_the_epoch_quietly(data, workers, hook):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(shuffled(data, num_workers=workers, **{hook: lambda _: next(iter(()))}))


def test_an_abandoned_pass_leaves_no_thread(data):
    batches = iter(shuffled(data))
    assert len(next(batches)["__index__"]) == 4
    del batches
    gc.collect()


def test_costly_lanes_get_a_warning(data, monkeypatch):
    monkeypatch.setattr("shardfmt.plan.cautions._NOTABLE", 1000)
    with pytest.warns(UserWarning, match="With lanes=1 on 5 ranks, each rank reads"):
        iter(shuffled(data, rank=0, world_size=5, lanes=1, window_size=1))


@pytest.mark.parametrize("lanes", [None, 1, 2, 4, 6])
def test_plan_predicts_the_bytes_that_the_busiest_rank_reads(tmp_path, lanes):
    data = write_tokens(tmp_path, [5] * 600, shard_size=1000)
    loaders = [shuffled(data, rank=rank, world_size=4, lanes=lanes) for rank in range(4)]
    for each in loaders:
        list(each)
    most = max(each.stats()["bytes_fetched"] for each in loaders)
    # The plan reads no block tables, so it is an estimate, and a rough one for so few blocks.
    assert loaders[0].dataset.plan()["bytes_read_per_rank"] == pytest.approx(most, rel=0.25)


def test_the_loss_is_zero_with_gradients_on_filler_and_a_plain_mean_otherwise():
    logits = torch.randn(2, 5, 7, requires_grad=True)
    loss = shardfmt.lm_loss(logits, torch.full((2, 5), -100))
    loss.backward()
    assert loss.item() == 0 and not logits.grad.any()

    labels = torch.tensor([[-100, 1, 2, -100, 3], [-100, 4, -100, -100, -100]])
    expected = torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )
    torch.testing.assert_close(shardfmt.lm_loss(logits, labels), expected)
    torch.testing.assert_close(shardfmt.lm_loss(logits, labels, label_count=8), expected / 2)


def test_streaming_does_not_import_pandas_and_a_half_read_pass_exits_quietly(data):
    code = (
        "import sys, shardfmt\n"
        "dataset = shardfmt.StreamingDataset(sys.argv[1], batch_size=1, layout=shardfmt.Pack(8))\n"
        "batches = iter(shardfmt.StreamingDataLoader(dataset))\n"
        "next(batches)\n"
        "print('pandas' in sys.modules)"
    )
    result = python("-c", code, data._reader.store.location)
    assert (result.stdout, result.stderr) == ("False\n", "")
