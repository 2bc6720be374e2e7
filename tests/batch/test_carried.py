"""Columns with a value for each sample under `Pack`, and masks that only some samples have."""

import random
from itertools import groupby

import numpy as np
import pytest

import shardfmt
from shardfmt import Mix, Pack, Pad, UsageError
from shardfmt.read import large
from tests.support import loader, plain, write, write_jsonl, write_tokens

X = -100
CARRIED = ["images", "weight", "source", "sizes"]


def random_records(dice, count):
    def image():
        return {"bytes": dice.randbytes(dice.choice([5, 70_000])), "path": "a.jpg"}

    return [
        {
            "input_ids": [1 + number] * dice.randrange(0 if number else 1, 12 if number else 8),
            "images": [image() for _ in range(dice.randrange(1, 3))] if number % 3 < 2 else None,
            "weight": dice.random(),
            "source": dice.choice(["web", "books", None]) if number else "web",
            "sizes": [number] * 13,
        }
        for number in range(count)
    ]


def unchanged(value):
    return value


@pytest.mark.parametrize("seed", range(12))
def test_each_row_has_its_samples_values_in_order_and_filler_has_none(tmp_path, seed):
    dice = random.Random(seed)
    records = random_records(dice, dice.randrange(1, 40))
    data = write(tmp_path, records, shard_size=100_000)
    overlong = dice.choice(["drop", "truncate"])
    strategy = dice.choice(["best-fit", "in-order"])
    options = {
        "batch_size": dice.randrange(1, 4),
        "layout": Pack(8, strategy=strategy, overlong=overlong, with_index=True),
        "columns": CARRIED,
        "shuffle": dice.random() < 0.7,
        "tail": "fill",
        "world_size": dice.randrange(1, 4),
        "num_workers": 2 * (seed < 3),
        "transform": unchanged if seed % 3 == 1 else None,
        "collate_fn": unchanged if seed % 3 == 2 else None,
    }
    seen = []
    for rank in range(options["world_size"]):
        for batch in plain(list(loader(data, rank=rank, **options))):
            if isinstance(batch, list):
                batch = {key: [row[key] for row in batch] for key in batch[0]}
            samples = [[n for n, _ in groupby(row) if n >= 0] for row in batch["__index__"]]
            for name in CARRIED:
                assert batch[name] == [[records[n][name] for n in row] for row in samples]
            seen += [n for row in samples for n in row]
    longest = 8 if overlong == "drop" else 12
    assert sorted(seen) == [n for n, r in enumerate(records) if 0 < len(r["input_ids"]) <= longest]


@pytest.mark.parametrize("layout", [Pack(4), Pad(), Pad(column=["input_ids", "other"])])
def test_large_values_are_read_with_their_batch_and_only_for_this_rank(
    tmp_path, monkeypatch, layout
):
    images = [random.Random(n).randbytes(70_000) for n in range(40)]
    records = [{"input_ids": [n] * 2, "other": [1], "image": images[n]} for n in range(40)]
    data, read, each_value = write(tmp_path, records), [], large.each_value
    assert data._reader.large_columns == {"image"}

    def counted(*arguments):
        for value in each_value(*arguments):
            read.append(value)
            yield value

    monkeypatch.setattr(large, "each_value", counted)
    options = {"layout": layout, "columns": ["image"], "shuffle": True, "world_size": 2}
    delivered = []
    for batch in loader(data, batch_size=2, rank=1, **options):
        rows = batch["image"] if isinstance(layout, Pack) else [batch["image"]]
        delivered += [image for row in rows for image in row]
        numbers = batch["input_ids"].flatten()[::2].tolist()
        assert read == delivered and delivered[-len(numbers) :] == [images[n] for n in numbers]
    assert len(read) == 20


@pytest.mark.parametrize("layout", [Pack(40_000), Pad(), Pad(column=["input_ids", "other"])])
def test_long_lists_of_floats_that_lie_apart_become_tensors(tmp_path, layout):
    floats = np.random.default_rng(0).random((2, 30_000))
    record = {"input_ids": np.arange(30_000), "other": [1], "weights": floats[0]}
    data = write(tmp_path, [record | {"vector": floats[1, :20_000]}])
    assert data._reader.large_columns == {"weights", "vector"}
    (batch,) = loader(data, batch_size=1, layout=layout, columns=["weights", "vector"])
    assert np.array_equal(batch["weights"][0, :30_000], floats[0])
    assert np.array_equal(np.ravel(batch["vector"][0]), floats[1, :20_000])


def test_the_map_view_and_a_resumed_loader_carry_what_the_stream_does(tmp_path):
    data = write(tmp_path, random_records(random.Random(0), 30))
    options = {"batch_size": 2, "layout": Pack(12), "columns": CARRIED, "shuffle": True}
    dataset = shardfmt.StreamingDataset(data, **options)
    rows, view = plain(list(dataset)), dataset.as_map()
    assert plain([view[n] for n in reversed(range(len(view)))]) == rows[::-1]
    first, resumed = loader(data, **options), loader(data, **options)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert [row for batch in resumed for row in batch["images"]] == [r["images"] for r in rows[2:]]


def test_a_selection_or_a_join_decides_what_is_carried_and_what_is_overlong(tmp_path):
    data = write_tokens(tmp_path / "tokens", [2, 9, 2, 4])
    scores = [{"__id__": sample["__id__"], "score": 10 * sample["__index__"]} for sample in data]
    view = data.join(write(tmp_path / "scores", scores)).select([0, 2, 3])
    (batch,) = loader(view, batch_size=2, layout=Pack(4, strategy="in-order"), columns=["score"])
    assert batch["score"] == [[0, 20], [30]]


@pytest.mark.parametrize("layout", [Pad(), Pad(column=["input_ids", "other"])])
def test_the_account_of_labels_counts_only_selected_samples(tmp_path, layout):
    masks = [[0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1]]
    data = write(
        tmp_path, [{"input_ids": [5] * 4, "other": [1] * 12, "loss_mask": m} for m in masks]
    )
    plans = [
        shardfmt.StreamingDataset(each, batch_size=1, layout=layout).plan()
        for each in (data, data.select([1, 3]))
    ]
    assert [(p["trained_share"], p["unlabelled_samples"]) for p in plans] == [
        (1 / 2, 1),
        (7 / 8, 0),
    ]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Pack(8, strategy="concat"), "cuts samples anywhere.*'weight'"),
        (Pack(3), "Sample 1 .* has 4 tokens.*splitting would part it from its 'weight'"),
    ],
)
def test_a_sample_that_carries_a_value_is_never_split(tmp_path, layout, message):
    data = write(tmp_path, [{"input_ids": [1] * n, "weight": n} for n in (2, 4)])
    with pytest.raises(UsageError, match=message):
        loader(data, batch_size=1, layout=layout, columns=["weight"])
    whole = loader(data, batch_size=1, layout=Pack(6), columns=["weight"])
    assert [batch["weight"] for batch in whole] == [[[4, 2]]]


def test_a_source_without_the_column_carries_none_and_may_be_split(tmp_path):
    pictures = write(tmp_path / "a", [{"input_ids": [7, 7], "image": b"x"}] * 2)
    mix = Mix({pictures: 1, write_tokens(tmp_path / "b", [6]): 1}, by="repeats")
    (batch,) = plain(list(loader(mix, batch_size=3, layout=Pack(4), columns=["image"])))
    assert sorted(zip(batch["input_ids"], batch["image"], strict=True)) == [
        ([1, 2, 3, 4], [None]),
        ([5, 6, 0, 0], [None]),
        ([7, 7, 7, 7], [b"x", b"x"]),
    ]


def test_a_class_named_labels_is_not_carried_in_the_place_of_built_labels(tmp_path):
    data = write(tmp_path, [{"input_ids": [1, 2], "labels": 1}])
    with pytest.raises(UsageError, match=r"'labels' in .* cannot be packed"):
        loader(data, batch_size=1, layout=Pack(4), columns=["labels"])
    layout = Pack(4, keys=["input_ids", "position_ids"])
    assert next(iter(loader(data, batch_size=1, layout=layout, columns=["labels"])))["labels"] == [
        [1]
    ]


@pytest.mark.parametrize("layout", [Pack(9, with_index=True), Pad(with_index=True)])
@pytest.mark.parametrize("seed", range(3))
def test_samples_without_a_mask_are_trained_on_whole(tmp_path, layout, seed):
    dice, records, trained = random.Random(seed), [], set()
    for number in range(30):
        tokens = [10 * number + place for place in range(1, dice.randrange(3, 10))]
        mask = [*(dice.randrange(2) for _ in tokens[1:]), 1] if dice.random() < 0.6 else None
        records.append({"input_ids": tokens} | ({"completion_mask": mask} if mask else {}))
        first = isinstance(layout, Pack)
        trained |= {t for n, t in enumerate(tokens) if n >= first and (not mask or mask[n])}
    data = shardfmt.convert(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", workers=1)
    with pytest.warns(UserWarning, match="have no 'completion_mask', and are trained on whole"):
        batches = loader(data, batch_size=4, layout=layout, shuffle=True)
    assert {label for each in batches for label in each["labels"].flatten().tolist()} == {
        X,
        *trained,
    }
    tokens = sum(len(record["input_ids"]) for record in records)
    assert batches.dataset.plan()["trained_share"] == pytest.approx(len(trained) / tokens)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [Pack(2), Pad(), Pad(column=["input_ids", "other"])])
def test_masks_of_samples_that_are_not_selected_do_not_matter(tmp_path, layout):
    masks = [[0, 1], None, [1], []]
    data = write(tmp_path, [{"input_ids": [1, 2], "other": [3], "loss_mask": m} for m in masks])
    (batch,) = loader(data.select([0]), batch_size=1, layout=layout)
    assert batch["labels"].tolist() == [[X, 2]]


@pytest.mark.filterwarnings("ignore:Some samples")
def test_an_empty_mask_is_not_taken_for_a_missing_one(tmp_path):
    data = write(tmp_path, [{"input_ids": [1, 2], "loss_mask": mask} for mask in ([0, 1], [])])
    with pytest.raises(UsageError, match="sample 1 has 0 values for 2 tokens"):
        list(loader(data, batch_size=1, layout=Pad()))
