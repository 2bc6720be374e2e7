"""Steering through the loader: one position, skipping, changes on resuming, and `samples_at`."""

import copy
import json
import logging
import random
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardfmt import Mix, Pack, StreamingDataLoader, StreamingDataset, UsageError
from tests.support import loader, plain, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")

SAMPLES, STEPS = 19, 12
LENGTHS = [1 + n * 5 % 11 for n in range(SAMPLES)]
WORKERS = {
    "no workers": {},
    "persistent workers": {"num_workers": 2, "torch_options": {"persistent_workers": True}},
}
with_any_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), LENGTHS, shard_size=500)


def only_index(row):
    return row["__index__"]


def indices(data, **options):
    defaults = {"batch_size": 4, "shuffle": True, "steps": STEPS, "transform": only_index}
    return loader(data, collate_fn=list, **defaults | options)


def flat(batches):
    return [each for batch in batches for each in batch]


def tokens_in(batches):
    return [t for batch in batches for t in batch["input_ids"].flatten().tolist() if t]


def test_a_run_is_full_batches_in_an_order_that_does_not_depend_on_its_length(data):
    run = indices(data)
    assert (len(run), len(run.dataset)) == (STEPS, STEPS * 4)
    batches = list(run)
    assert [len(batch) for batch in batches] == [4] * STEPS
    first, second = flat(batches)[:SAMPLES], flat(batches)[SAMPLES : 2 * SAMPLES]
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert first != second
    assert list(islice(indices(data, steps=10**12), STEPS)) == batches
    run.set_epoch(1)
    assert (list(run), len(run)) == ([], STEPS)


@with_any_workers
def test_every_pass_skip_and_load_moves_the_one_position(data, workers):
    expected, chance = list(indices(data, steps=60)), random.Random(0)
    run, step = indices(data, steps=60, **workers), 0
    passes, saved = [iter(run)], (run.state_dict(), 0)
    while step < 30:
        action = chance.choice(["next"] * 6 + ["begin", "skip", "save", "load", "epoch"])
        if action == "next":
            assert next(chance.choice(passes)) == expected[step]
            step += 1
        elif action == "begin":
            passes = [passes[-1], iter(run)]
        elif action == "skip":
            run.skip(skipped := chance.randrange(4))
            step += skipped
        elif action == "save":
            saved = json.loads(json.dumps(run.state_dict())), step
        elif action == "load":
            run.load_state_dict(saved[0])
            step = saved[1]
        else:
            run.set_epoch(chance.randrange(3))
    assert list(copy.deepcopy(run)) == expected[step:]
    assert [*passes[0], *passes[-1], *run] == expected[step:]


def test_the_length_and_the_batch_size_may_change_on_resuming(data):
    run = indices(data, steps=3)
    seen = flat(run)
    for steps, size in ((2, 4), (5, 3), (6, 1)):
        state, run = run.state_dict(), indices(data, steps=steps, batch_size=size)
        run.load_state_dict(state)
        assert len(run) == steps
        seen += flat(run)
    assert sorted(seen) == list(range(SAMPLES))


@with_any_workers
def test_skipping_within_and_across_epochs_keeps_the_other_batches(data, workers):
    whole = indices(data, steps=None)
    epochs = [list(whole) for _ in range(4)]
    run, seen = indices(data, steps=None, **workers), []
    batches = iter(run)
    run.skip(1)
    for batch in batches:
        seen.append(batch)
        run.skip(1 if len(seen) == 1 else 3)
    assert seen == [epochs[0][1], epochs[0][3]]
    run.set_epoch(1)
    assert list(run) == epochs[1][2:]
    run.skip(6)
    resumed = indices(data, steps=None)
    resumed.load_state_dict(run.state_dict())
    assert list(run) == list(resumed) == epochs[3][1:]


@pytest.mark.parametrize("skipped", [1, 2, 3, 7, 9])
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_loop_that_sets_its_epochs_gets_no_skipped_step_back(data, skipped, is_in_loop):
    whole, run, seen = indices(data, steps=None), indices(data, steps=None), []
    expected = [batch for _ in range(4) for batch in whole]
    first = indices(data, steps=None)
    first.skip(2)
    run.load_state_dict(first.state_dict())
    if not is_in_loop:
        run.skip(1)
        run.skip(skipped)
    for epoch in range(4):
        run.set_epoch(epoch)
        for batch in run:
            if is_in_loop and batch == expected[2]:
                run.skip(skipped)
            else:
                seen.append(batch)
    assert seen == expected[3 + skipped :]
    run.set_epoch(0)
    assert list(run) == expected[: len(run)]


def test_skipping_reads_nothing_and_stops_at_the_end_of_a_run(data):
    run = indices(data, steps=10**9)
    run.skip(10**9 - 1)
    assert run.stats()["requests"] == 0
    assert len(list(run)) == 1
    with pytest.raises(UsageError, match="steps"):
        run.skip(-1)


@with_any_workers
@pytest.mark.parametrize("steps", [None, 40])
def test_changes_need_the_flag_and_then_repeat_no_token(data, caplog, workers, steps):
    options = {"batch_size": 2, "shuffle": True, "steps": steps}
    ids = list(data.column("__id__"))
    before, now = data.exclude(ids[:1]), data.exclude(ids[:2])
    first = loader(before, layout=Pack(5, strategy="concat"), **options)
    seen = tokens_in(islice(first, 3))
    second = loader(now, layout=Pack(8), **options, **workers)
    next(iter(second))  # So that persistent workers have started under another history.
    with pytest.raises(UsageError, match="allow_changes"):
        second.load_state_dict(first.state_dict())
    with pytest.raises(UsageError, match="earlier"):
        second.load_state_dict(first.state_dict(), allow_changes=True)
    with pytest.raises(UsageError, match="earlier takes a list of open datasets"):
        second.load_state_dict(first.state_dict(), allow_changes=True, earlier=["folder"])
    with caplog.at_level(logging.INFO, "shardfmt"):
        second.load_state_dict(first.state_dict(), allow_changes=True, earlier=[before])
    assert "Pack(8" in caplog.text
    left = sorted({t for sample in now for t in sample["input_ids"].tolist()} - set(seen))
    later = tokens_in(second)
    assert sorted(later if steps is None else later[: len(left)]) == left


def test_a_state_from_before_the_first_step_takes_changes(data):
    run = indices(data, seed=1)
    run.load_state_dict(indices(data).state_dict(), allow_changes=True)
    assert list(run) == list(indices(data, seed=1))


def test_samples_at_gives_what_each_rank_got_and_will_get(data, tmp_path):
    other = write_tokens(tmp_path, [4] * 7)
    sources, got, state = [data, other], {}, None
    for ranks, length, steps in ((2, 6, 3), (3, 9, 7)):
        options = {"batch_size": 2, "layout": Pack(length), "shuffle": True, "steps": steps}
        for rank in range(ranks):
            run = loader(Mix({data: length, other: 3}), rank=rank, world_size=ranks, **options)
            if state:
                run.load_state_dict(state, allow_changes=True)
            foreseen, batches = run.samples_at(steps - 1), list(run)
            for step, batch in enumerate(batches, steps - len(batches)):
                for row, tokens in enumerate(batch["input_ids"].tolist()):
                    got[step, rank, row] = [t for t in tokens if t]
        state = run.state_dict()
        assert foreseen == run.samples_at(steps - 1)
    traced = {}
    for piece in flat(map(run.samples_at, range(7))):
        sample = sources[piece["source"]][piece["index"]]
        assert sample["__id__"] == piece["id"]
        tokens = sample["input_ids"][piece["start"] :][: piece["length"]].tolist()
        traced.setdefault((piece["step"], piece["rank"], piece["row"]), []).extend(tokens)
    assert traced == got
    assert run.samples_at(1, rank=1) == [each for each in run.samples_at(1) if each["rank"] == 1]


def noise(row):
    return row["__index__"], float(torch.rand(()))


def test_a_seeded_transform_differs_between_the_passes_of_a_run(data):
    rows = flat(indices(data, transform=noise, seed_transform=True))
    assert len(set(rows)) == len(rows) > SAMPLES
    resumed = indices(data, transform=noise, seed_transform=True)
    resumed.skip(5)
    assert flat(resumed) == rows[20:]


def unless_three(row):
    if row["__index__"] == 3:
        raise ValueError("Unreadable.")
    return row


def test_a_row_that_fails_becomes_filler_in_a_run_by_steps(data):
    run = indices(data, batch_size=1, steps=40, transform=unless_three, on_error="filler")
    seen = [only_index(row) for row in flat(run)]
    assert seen == [-1 if n == 3 else n for n in flat(indices(data, batch_size=1, steps=40))]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_a_run_and_may_lengthen_it(data, workers):
    def stateful(steps, **options):
        dataset = indices(data, steps=steps, **options).dataset
        return StatefulDataLoader(dataset, 4, num_workers=workers, collate_fn=list)

    stopped, resumed = stateful(5), stateful(STEPS)
    before = list(islice(stopped, 3))
    resumed.load_state_dict(state := stopped.state_dict())
    assert [*before, *resumed] == list(indices(data))
    if not workers:
        (other := stateful(STEPS, seed=1)).load_state_dict(state)
        with pytest.raises(UsageError, match="Only a StreamingDataLoader can take changes"):
            list(other)


def test_a_run_by_steps_refuses_a_view_and_a_second_epoch(data):
    dataset = StreamingDataset(data, batch_size=4, steps=3)
    with pytest.raises(UsageError, match="run by steps"):
        dataset.as_map()
    dataset.set_epoch(1)
    with pytest.raises(UsageError, match="has no epoch 1"):
        list(DataLoader(dataset, 4))
    assert len(list(StreamingDataLoader(dataset))) == 3


@pytest.mark.filterwarnings("ignore:.*single process")
def test_a_fresh_loader_is_a_template_for_any_distributed_checkpoint(data, tmp_path):
    """`dcp.load` loads only the keys that the loader's own state has, and needs them all."""
    run = indices(data, steps=None)
    whole = plain(list(indices(data, steps=None)))
    released = run.state_dict() | {"plan_version": 1, "progress": [[1, 8]]}
    run.load_state_dict(indices(data, steps=None, seed=1).state_dict(), allow_changes=True)
    run.skip(2)
    for name, saved in {"released": released, "changed": run}.items():
        dcp.save({"loader": saved}, checkpoint_id=tmp_path / name)
        dcp.load({"loader": (fresh := indices(data, steps=None))}, checkpoint_id=tmp_path / name)
        assert list(fresh) == (whole[2:] if saved is released else list(run))
