"""Batches under a `Budget`, from datasets on disk."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad, StreamingDataset, UsageError
from tests.support import loader, plain, write, write_tokens

SECONDS = Budget(60, column="seconds")
SMALL_WINDOWS = {"shuffle": True, "window_size": 30_000}


def clips_of(path, seconds, **columns):
    with shardfmt.Writer(path, shard_size=10_000) as writer:
        writer.write_batch(pa.table({"seconds": seconds, **columns}))
    return shardfmt.open(path)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    random = np.random.default_rng(0)
    records = (
        {"seconds": seconds, "input_ids": [n + 1] * int(seconds), "audio": random.bytes(40)}
        for n, seconds in enumerate(random.uniform(1, 30, 1500).tolist())
    )
    return write(tmp_path_factory.mktemp("budget") / "clips", records, shard_size=10_000)


def on_ranks(source, ranks, state=None, **options):
    loaders = [loader(source, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for each in loaders if state else ():
        each.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps_of(loaders):
    return list(zip(*loaders, strict=True))


def samples_in(steps):
    """Each real batch's samples."""
    batches = (tuple(batch["__index__"].tolist()) for step in steps for batch in step)
    return [batch for batch in batches if batch != (-1,)]


def flat(batches):
    return sorted(sample for batch in batches for sample in batch)


@pytest.mark.parametrize("seed", range(12))
def test_every_token_comes_once_in_equally_many_batches_within_the_limit(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, random.choice([4, 40, 200]), random.choice([1, 9, 300]))
    lengths[0] += 1
    data = write_tokens(tmp_path / "data", lengths, shard_size=1500)
    ranks, limit, step = (int(random.choice(n)) for n in ([1, 2, 5], [24, 100, 999], [1, 8]))
    overlong = ["split", "truncate", "drop"][seed % 3]
    options = {
        "batch_size": Budget(limit, column="input_ids" if seed % 4 == 3 else None),
        "layout": Pad(multiple_of=step, overlong=overlong),
        "shuffle": seed % 5 > 0,
        "seed": seed,
        "window_size": int(random.choice([3000, 10**6])),
    }
    widest, starts = limit // step * step, np.cumsum([1, *lengths])
    cut = {
        "split": lengths,
        "truncate": lengths.clip(0, widest),
        "drop": lengths * (lengths <= widest),
    }
    expected = [
        token for a, n in zip(starts, cut[overlong], strict=False) for token in range(a, a + n)
    ]
    loaders = on_ranks(data, ranks, **options)
    for _ in range(2):
        steps = steps_of(loaders)
        assert {len(each) for each in loaders} == {len(steps)}
        batches = [batch for step in steps for batch in step]
        assert all(0 < batch["input_ids"].numel() <= limit for batch in batches)
        tokens = [t for b in batches for t in b["input_ids"][b["attention_mask"] == 1].tolist()]
        assert sorted(token for token in tokens if token) == expected
    assert loaders[0].dataset.plan()["dropped_tokens"] == lengths.sum() - len(expected)


@pytest.mark.parametrize("shuffle", [True, False])
def test_another_world_size_deals_the_same_batches_with_similar_lengths_in_a_step(clips, shuffle):
    options = {"batch_size": SECONDS, "shuffle": shuffle}
    alone = samples_in(steps_of(on_ranks(clips, 1, **options)))
    assert flat(alone) == list(range(len(clips)))
    for ranks in 3, 4:
        steps = steps_of(on_ranks(clips, ranks, **options))
        assert sorted(samples_in(steps)) == sorted(alone)
        longest = np.array([[float(batch["seconds"].max()) for batch in step] for step in steps])
        rows = np.array([[len(batch["seconds"]) for batch in step] for step in steps])
        assert (rows * longest).max() <= 60
        # Batches that are dealt at random differ by about 14 s.
        assert np.ptp(longest, axis=1).mean() < 2
        assert np.ptp(longest[:, 0]) > 20


def test_each_epoch_has_other_batches_but_equally_many(clips):
    batches = loader(clips, batch_size=SECONDS, shuffle=True)
    first, second = (set(samples_in(steps_of([batches]))) for _ in range(2))
    assert len(first) == len(second) == len(batches)
    assert len(first & second) < len(first) / 4


def test_a_rank_without_a_last_batch_gets_one_row_of_filler(tmp_path):
    data = clips_of(tmp_path / "data", [20.0] * 9)
    steps = steps_of(on_ranks(data, 2, batch_size=SECONDS))
    assert [[len(batch["seconds"]) for batch in step] for step in steps] == [[3, 3], [3, 1]]
    assert steps[1][1]["__index__"].tolist() == [-1]
    assert len(steps_of(on_ranks(data, 2, batch_size=SECONDS, tail="drop"))) == 1


def test_a_state_resumes_the_same_batches_through_changes_of_world_size(clips):
    options = {"batch_size": SECONDS, **SMALL_WINDOWS}
    whole = samples_in(steps_of(on_ranks(clips, 3, **options)))
    state, seen = None, []
    for ranks, count in (3, 7), (3, 20), (2, 33), (5, 1), (1, 40), (4, 10**6):
        loaders = on_ranks(clips, ranks, state, **options)
        seen += samples_in(step for _, *step in zip(range(count), *loaders, strict=False))
        state = loaders[0].state_dict()
    assert seen[:81] == whole[:81]
    assert sorted(seen) == sorted(whole)


def test_a_state_of_another_budget_is_refused(clips):
    state = loader(clips, batch_size=SECONDS).state_dict()
    with pytest.raises(UsageError, match=r"(?s)limit=60.*limit=61"):
        loader(clips, batch_size=Budget(61, column="seconds")).load_state_dict(state)


def with_noise(row):
    return row | {"noise": torch.rand(())}


@pytest.mark.parametrize("layout", [None, Pad(with_index=True)], ids=["plain", "Pad"])
def test_workers_and_seeded_transforms_change_nothing(clips, layout):
    options = {"batch_size": Budget(900), "layout": layout, **SMALL_WINDOWS}
    options |= {"transform": with_noise, "seed_transform": True}
    expected = list(loader(clips, **options))
    assert plain(list(loader(clips, num_workers=2, **options))) == plain(expected)

    def noise(batches):
        pairs = (zip(b["__index__"].tolist(), b["noise"].tolist(), strict=True) for b in batches)
        return {index: value for batch in pairs for index, value in batch if index >= 0}

    assert len(set(noise(expected).values())) == len(clips)
    assert noise(batch for each in on_ranks(clips, 2, **options) for batch in each) == noise(
        expected
    )


def failing_on_long_clips(row):
    if row["seconds"] > 50:
        raise ValueError("damaged")
    return row


@pytest.mark.parametrize("layout", [None, Pad(with_index=True)], ids=["plain", "Pad"])
def test_a_batch_whose_only_sample_fails_becomes_one_row_of_filler(tmp_path, layout):
    data = clips_of(tmp_path / "data", [60, *[10] * 12], input_ids=[[1, 2]] * 13)
    options = {"transform": failing_on_long_clips, "on_error": "filler", "layout": layout}
    columns = ["seconds", "input_ids"]
    batches = list(loader(Mix({data: 1}), batch_size=SECONDS, columns=columns, **options))
    assert sorted(len(batch["input_ids"]) for batch in batches) == [1, 6, 6]
    assert flat(samples_in([batches])) == list(range(1, 13))


def test_filler_from_another_batch_stays_within_the_budget(tmp_path):
    def failing_on_short_clips(row):
        if row["seconds"] < 50:
            raise ValueError("damaged")
        return row

    data = clips_of(tmp_path / "data", [*[10] * 6, 60])
    options = {"transform": failing_on_short_clips, "on_error": "filler", "columns": ["seconds"]}
    batches = loader(data, batch_size=SECONDS, **options)
    assert [batch["seconds"].tolist() for batch in batches] == [[60], [60]]
    assert batches.stats()["transform_errors"] == 6


def test_a_run_by_steps_has_no_filler_and_goes_through_the_samples_again(clips):
    options = {"batch_size": SECONDS, "shuffle": True, "columns": ["seconds"]}
    batches = samples_in(steps_of(on_ranks(clips, 2, steps=320, **options)))
    assert len(batches) == 640
    assert np.bincount(flat(batches[:256])).max() == 1
    assert set(np.bincount(flat(batches), minlength=len(clips))) == {1, 2}


def test_another_budget_goes_on_with_just_the_samples_that_are_left(clips):
    first = on_ranks(clips, 2, batch_size=SECONDS, **SMALL_WINDOWS)
    seen = samples_in(step for _, *step in zip(range(50), *first, strict=False))
    second = on_ranks(clips, 3, batch_size=Budget(200, column="seconds"), **SMALL_WINDOWS)
    for each in second:
        each.load_state_dict(first[0].state_dict(), allow_changes=True)
    steps = steps_of(second)
    assert 190 < max(len(b["seconds"]) * b["seconds"].max() for s in steps for b in s) <= 200
    assert flat(seen + samples_in(steps)) == list(range(len(clips)))


def test_per_batch_draws_a_steps_batches_from_one_source_with_similar_lengths(clips, tmp_path):
    mix = Mix({clips: 1, clips_of(tmp_path / "short", np.linspace(1, 5, 1500)): 1}, per_batch=True)
    steps = steps_of(on_ranks(mix, 3, batch_size=SECONDS, shuffle=True, columns=["seconds"]))
    sources = [{int(batch["__source__"][0]) for batch in step} - {-1} for step in steps]
    assert set(map(frozenset, sources)) == {frozenset([0]), frozenset([1])}
    assert np.mean([np.ptp([batch["seconds"].max() for batch in step]) for step in steps]) < 2


def test_large_samples_come_whole(tmp_path):
    records = [{"seconds": n % 7 + 1, "audio": bytes([n]) * 100_000} for n in range(40)]
    data = write(tmp_path / "data", records)
    steps = steps_of(on_ranks(data, 3, batch_size=Budget(20, column="seconds"), shuffle=True))
    assert flat(samples_in(steps)) == list(range(40))
    for batch in (batch for step in steps[:-1] for batch in step):
        assert batch["audio"] == [records[n]["audio"] for n in batch["__index__"]]


def test_a_mix_keeps_its_shares_and_gives_each_batch_one_source(clips, tmp_path):
    short = clips_of(tmp_path / "short", np.linspace(1, 5, 500))
    mix = Mix({clips: 1, short: 1}, size=3000)
    steps = steps_of(on_ranks(mix, 2, batch_size=SECONDS, shuffle=True, columns=["seconds"]))
    batches = [batch for step in steps for batch in step]
    assert all(len(batch["__source__"].unique()) == 1 for batch in batches)
    assert all(len(batch["seconds"]) * batch["seconds"].max() <= 60 for batch in batches)
    sources = Counter(source for batch in batches for source in batch["__source__"].tolist())
    assert (sources[0], sources[1]) == (1500, 1500)


def test_a_selection_is_batched_alone_and_what_it_leaves_out_may_have_any_size(tmp_path):
    seconds = [None, 99.0, *np.linspace(1, 30, 200).tolist()]
    view = clips_of(tmp_path / "data", seconds).select(pc.field("seconds") < 20)
    steps = steps_of(on_ranks(view, 2, batch_size=SECONDS, shuffle=True))
    assert flat(samples_in(steps)) == [n for n, each in enumerate(seconds) if each and each < 20]


def test_a_joined_column_is_counted_and_other_values_in_it_make_another_plan(clips, tmp_path):
    def budgeted(cost):
        records = ({"__id__": each, "cost": cost} for each in clips.column("__id__"))
        joined = clips.join(write(tmp_path / str(cost), records))
        return loader(joined, batch_size=Budget(100, column="cost"), layout=Pad())

    cheap, costly = budgeted(1), budgeted(4)
    assert [len(batch["input_ids"]) for batch in cheap] == [100] * (len(clips) // 100)
    assert len(costly) == len(clips) // 25
    with pytest.raises(UsageError, match="with the sizes"):
        costly.load_state_dict(cheap.state_dict())


def test_the_column_is_read_once_for_all_who_share_a_cache(tmp_path, monkeypatch):
    def plan():
        data = shardfmt.open(tmp_path / "data", cache=tmp_path / "cache")
        return StreamingDataset(data, batch_size=SECONDS).plan()

    clips_of(tmp_path / "data", np.linspace(1, 30, 200))
    first = plan()
    monkeypatch.setattr("shardfmt.read.scan.scan", None)
    assert plan() == first


@pytest.mark.parametrize(
    ("column", "options", "longest"),
    [
        (None, {"overlong": "truncate"}, (64, 64)),
        (None, {"overlong": "truncate", "max_length": {"chosen": 16}}, (16, 64)),
        (None, {"overlong": "drop", "multiple_of": 8}, (64, 64)),
        ("chosen_ids", {"overlong": "truncate"}, (64, 79)),
    ],
)
def test_each_of_several_token_columns_stays_within_the_limit(tmp_path, column, options, longest):
    lengths = (np.random.default_rng(0).random((200, 2)) ** 4 * 79 + 1).astype(int)
    lengths[:2] = (64, 64), (79, 79)
    records = ({"chosen_ids": [1] * a, "rejected_ids": [2] * b} for a, b in lengths.tolist())
    layout = Pad(column=["chosen", "rejected"], with_index=True, **options)
    data = write(tmp_path / "pairs", records)
    batches = list(loader(data, batch_size=Budget(64, column=column), layout=layout, shuffle=True))
    kept = lengths.max(axis=1) <= (64 if options["overlong"] == "drop" else 79)
    assert flat(samples_in([batches])) == np.flatnonzero(kept).tolist()
    for name, own, limit in zip(("chosen", "rejected"), lengths.T, longest, strict=True):
        for batch in batches:
            mask = batch[f"{name}_attention_mask"]
            assert mask.sum(1).tolist() == own[batch["__index__"].tolist()].clip(0, limit).tolist()
            assert mask.numel() <= 64 or column not in (None, f"{name}_ids")
    assert max(len(batch["__index__"]) for batch in batches) >= 8


def test_lists_of_documents_stay_within_the_limit(tmp_path):
    records = ({"documents_ids": [[1] * (1 + n % 9)] * (1 + n % 4)} for n in range(100))
    data, layout = write(tmp_path / "data", records), Pad(column="documents", with_index=True)
    batches = list(loader(data, batch_size=Budget(120), layout=layout))
    assert flat(samples_in([batches])) == list(range(100))
    assert 100 < max(b[key].numel() for b in batches for key in b) <= 120


def test_plan_tells_the_steps_and_the_padding(clips):
    for budget, layout in (SECONDS, None), (Budget(256), Pad(multiple_of=8)):
        batches = loader(clips, batch_size=budget, layout=layout, **SMALL_WINDOWS)
        plan, found = batches.dataset.plan(), list(batches)
        if layout:
            sizes = [(b["attention_mask"].sum(), b["attention_mask"].numel()) for b in found]
        else:
            sizes = [(b["seconds"].sum(), len(b["seconds"]) * b["seconds"].max()) for b in found]
        filled, places = np.sum(sizes, axis=0)
        assert plan["steps_per_rank"] == len(found)
        assert plan["padding"] == pytest.approx(1 - filled / places, rel=0.05)


def test_pad_drops_and_counts_samples_whose_column_is_over_the_limit(clips):
    options = {"batch_size": Budget(25, column="seconds"), "shuffle": True}
    batches = loader(clips, layout=Pad(overlong="drop", with_index=True), **options)
    seconds = np.array([sample["seconds"] for sample in clips])
    assert flat(samples_in(steps_of([batches]))) == np.flatnonzero(seconds <= 25).tolist()
    plan, over = batches.dataset.plan(), seconds[seconds > 25]
    assert (plan["samples"], plan["dropped_samples"]) == (len(clips), len(over))
    assert plan["dropped_tokens"] == over.astype(int).sum()


@pytest.mark.parametrize(
    "kind", ["uint8", "int64", "float16", "float32", pa.decimal128(22, 2)], ids=str
)
def test_any_type_of_number_is_a_size(tmp_path, kind):
    data = clips_of(tmp_path / "data", pa.array([30, 0, 20, 30, 20, 20]).cast(kind))
    batches = samples_in(steps_of([loader(data, batch_size=SECONDS, columns=[])]))
    assert sorted(map(sorted, batches)) == [[0, 3], [1], [2, 4, 5]]


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        (
            [1.0, 61.5, 70.0],
            r"Sample 1 of \S+ has a size of 61.5 .* 2 are too large, with up to 70",
        ),
        ([1.0, float("inf")], "Sample 1 of .* size of inf"),
        ([1, 2, None], "'seconds' is null or NaN in sample 2"),
        ([float("nan"), 2.0], "'seconds' is null or NaN in sample 0"),
        ([1.0, -2.0], "'seconds' is -2.0 in sample 1"),
        (["1", "2"], "has string in 'seconds', and not numbers"),
    ],
)
def test_a_bad_size_is_refused_on_every_rank_before_the_first_batch(tmp_path, seconds, message):
    data = clips_of(tmp_path / "data", seconds)
    for rank in range(2):
        with pytest.raises(UsageError, match=message):
            StreamingDataset(data, batch_size=SECONDS, rank=rank, world_size=2)


@pytest.mark.parametrize(
    ("budget", "layout", "message"),
    [
        (Budget(20), None, "has a size of 2. in 'input_ids', but the Budget is 20"),
        (Budget(20), Pad(), "(?s)a row holds 20.*Raise the Budget"),
        (Budget(900), Pad(max_length=20), "(?s)a row holds 20.*Make the rows longer"),
        (Budget(20), Pad(32), "at least 32 tokens"),
        (Budget(20, column="seconds"), Pad(overlong="truncate"), "cannot be cut to fit"),
        (Budget(99, column="secs"), None, "(?s)no column 'secs'.*'seconds', 'input_ids'"),
        (Budget(99), Pack(32), "nothing to vary"),
    ],
)
def test_options_that_cannot_be_kept_are_refused(clips, budget, layout, message):
    with pytest.raises(UsageError, match=message):
        StreamingDataset(clips, batch_size=budget, layout=layout)


def test_torchs_loader_takes_whole_batches_and_may_not_batch_them_again(clips):
    dataset = StreamingDataset(clips, batch_size=SECONDS, shuffle=True)
    batches = DataLoader(dataset, None, collate_fn=lambda rows: tuple(r["__index__"] for r in rows))
    expected = samples_in(steps_of([shardfmt.StreamingDataLoader(dataset)]))
    dataset.set_epoch(0)
    assert (list(batches), len(batches)) == (expected, len(expected))
    with pytest.raises(UsageError, match="would batch them again"):
        next(iter(DataLoader(dataset)))
    with pytest.raises(UsageError, match="cannot keep the batches of a Budget"):
        dataset.as_map()
