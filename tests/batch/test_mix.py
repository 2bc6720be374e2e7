import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tokenizers

import shardfmt
from shardfmt import Mix, Pack, Pad, UsageError
from shardfmt.plan.interleave import Interleave, scaled
from tests.support import cli, loader, plain, write


def source(path, number, lengths):
    """Its tokens count up from its number times 100,000."""
    ends = np.cumsum([number * 100_000 + 1, *lengths])
    records = [{"input_ids": np.arange(a, a + n)} for a, n in zip(ends, lengths, strict=False)]
    return write(path / str(number), records, shard_size=400)


def real_rows(batches):
    pairs = (pair for b in batches for pair in zip(b["input_ids"], b["__source__"], strict=True))
    return [
        (number, tuple(t for t in plain(row) if t))
        for row, number in plain(list(pairs))
        if number >= 0
    ]


def draw(path, seed):
    dice = random.Random(seed)
    lengths = [
        [dice.randint(1, 20) for _ in range(dice.choice([1, 4, 30]))]
        for _ in range(dice.randint(1, 3))
    ]
    layout = dice.choice(
        [
            None,
            Pad(with_index=True),
            Pack(12, with_index=True),
            Pack(12, strategy="concat", with_index=True),
        ]
    )
    weights = {source(path, n, each): dice.choice([0.3, 1, 2.5]) for n, each in enumerate(lengths)}
    mix = Mix(weights, by=dice.choice(["samples", "repeats", "tokens"][: 3 if layout else 2]))
    options = {"layout": layout, "shuffle": dice.random() < 0.7, "window_size": 2000}
    options |= {"batch_size": dice.randint(1, 4), "tail": dice.choice(["pad", "fill"])}

    def cluster(ranks, state=None, **more):
        loaders = [
            loader(mix, rank=rank, world_size=ranks, **options, **more) for rank in range(ranks)
        ]
        for each in loaders if state else ():
            each.load_state_dict(json.loads(json.dumps(state)))
        return loaders

    return cluster, lengths, dice


@pytest.mark.parametrize("seed", range(40))
def test_ranks_are_equal_and_samples_are_used_equally_often_to_within_one(tmp_path, seed):
    cluster, lengths, dice = draw(tmp_path, seed)
    loaders, uses = cluster(dice.randint(1, 4)), Counter()
    quotas = [each["rows"] for each in loaders[0].dataset.plan()["sources"]]
    for _ in range(5):
        ranks = [list(each) for each in loaders]
        assert len({tuple(len(b["input_ids"]) for b in batches) for batches in ranks}) == 1
        assert len(ranks[0]) == len(loaders[0])
        rows = [row for batches in ranks for row in real_rows(batches)]
        assert Counter(number for number, _ in rows) == dict(enumerate(quotas))
        assert all(token // 100_000 == number for number, row in rows for token in row)
        uses.update(token for _, row in rows for token in row)
        for number, each in enumerate(lengths):
            counts = [uses[number * 100_000 + 1 + n] for n in range(sum(each))]
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("seed", range(14))
def test_a_mix_resumes_at_every_step_and_does_not_depend_on_workers(tmp_path, seed):
    cluster, _, dice = draw(tmp_path, seed)
    loaders = cluster(2)
    for each in loaders:
        each.set_epoch(2)
    states = [loaders[0].state_dict()]
    steps = [
        (plain(pair), states.append(loaders[0].state_dict()))[0]
        for pair in zip(*loaders, strict=True)
    ]
    assert plain(list(cluster(2, states[0], num_workers=2)[1])) == [pair[1] for pair in steps]
    for step, state in enumerate(states):
        assert plain(list(zip(*cluster(2, state), strict=True))) == steps[step:]
        rest = [row for each in cluster(dice.choice([1, 3]), state) for row in real_rows(each)]
        assert sorted(rest) == sorted(row for pair in steps[step:] for row in real_rows(pair))


@pytest.mark.parametrize("by", ["samples", "tokens"])
def test_the_shares_hold_along_the_epoch_on_every_rank(tmp_path, by):
    sources = [source(tmp_path, n, [length] * 300) for n, length in enumerate([2, 6, 12])]
    mix = Mix(
        dict(zip(sources, [6, 3, 1], strict=True)), by=by, size=7200 * (1 if by == "samples" else 5)
    )
    for rank in range(3):
        each = loader(
            mix,
            batch_size=8,
            layout=Pack(12, with_index=True),
            shuffle=True,
            rank=rank,
            world_size=3,
        )
        numbers = np.array([number for number, _ in real_rows(each)])
        amounts = np.array([6, 2, 1] if by == "samples" else [12, 12, 12])
        for stretch in np.array_split(numbers, 4):
            shares = np.bincount(stretch) * amounts
            np.testing.assert_allclose(shares / shares.sum(), [0.6, 0.3, 0.1], atol=0.02)


def test_positions_are_exact_beyond_64_bit_products():
    values = np.array([0, 1, 10**12 - 1, 987_654_321_987, -5])
    assert scaled(values, 7 * 10**11 + 1, 10**12 + 3).tolist() == [
        v * (7 * 10**11 + 1) // (10**12 + 3) for v in values.tolist()
    ]
    blend = Interleave([3, 0, 11, 5])
    places = np.concatenate([blend.positions_of(n, np.arange(blend.quotas[n])) for n in (0, 2, 3)])
    assert blend.numbers(places).tolist() == sorted(places) == list(range(19))
    # Saved states depend on this very order.
    assert places.tolist() == [9, 13, 16, 2, 3, 6, 7, 8, 10, 11, 12, 14, 17, 18, 0, 1, 4, 5, 15]


@pytest.mark.parametrize(("weights", "ranks"), [([1, 1], 2), ([3, 1], 4), ([1, 1], 16)])
def test_ranks_that_share_a_lane_each_get_every_source_in_its_order(tmp_path, weights, ranks):
    sources = [write(tmp_path / str(n), [{"n": 0}] * 800 * w) for n, w in enumerate(weights)]
    mix = Mix(dict(zip(sources, weights, strict=True)))
    for rank in range(ranks):
        rows = list(shardfmt.StreamingDataset(mix, batch_size=4, rank=rank, world_size=ranks))
        second = [row["__index__"] for row in rows if row["__source__"] == 1]
        assert len(second) / len(rows) == pytest.approx(weights[1] / sum(weights), abs=0.15)
        assert second == sorted(second)


def test_sources_with_and_without_labels_pack_together(tmp_path):
    chats = write(
        tmp_path / "chats", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "title": 1}]
    )
    text = write(tmp_path / "text", [{"tokens": [70_000, 5], "title": "a"}])
    mix = Mix({chats: 1, text: 1})
    batch = next(iter(loader(mix, batch_size=2, layout=Pack(3))))
    assert sorted(batch["labels"].tolist()) == [[-100, -100, 3], [-100, 5, -100]]
    with pytest.raises(UsageError, match="Make them agree"):
        loader(mix, batch_size=2, layout=Pad())
    batch = plain(
        next(
            iter(
                loader(
                    mix, batch_size=2, layout=Pad(keys=["input_ids", "attention_mask", "labels"])
                )
            )
        )
    )
    assert sorted(zip(*batch.values(), strict=True)) == [
        ([1, 2, 3], [1, 1, 1], [-100, -100, 3]),
        ([70_000, 5, 0], [1, 1, 0], [70_000, 5, -100]),
    ]
    samples = plain(list(shardfmt.StreamingDataset(mix, batch_size=1, columns=["tokens"])))
    assert {s["__source__"]: s["tokens"] for s in samples} == {0: None, 1: [70_000, 5]}


def test_different_tokenisers_are_refused_in_a_mix_a_merge_and_an_append(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<end>": 1}, "<end>"))
    table, other = pa.table({"text": ["a"]}), {"tokenizer": words, "eos_token": "<end>"}
    first = shardfmt.convert(table, tmp_path / "a", tokenizer="bytes")
    second = shardfmt.convert(table, tmp_path / "b", **other)
    for action in (
        lambda: loader(Mix({first: 1, second: 1}), batch_size=1),
        lambda: shardfmt.merge([first, second], tmp_path / "c"),
        lambda: shardfmt.convert(table, tmp_path / "a", append=True, **other),
    ):
        with pytest.raises(UsageError, match=r"tokenised with bytes, but .* another vocabulary"):
            action()


def test_different_end_tokens_are_refused_in_a_mix(tmp_path):
    tokens, text = pa.table({"input_ids": [[5, 2, 256]]}), pa.table({"text": ["a"]})
    two, alike = (shardfmt.convert(tokens, tmp_path / str(n), eos_token=n) for n in (2, 256))
    as_bytes = shardfmt.convert(text, tmp_path / "bytes", tokenizer="bytes")
    for other in (alike, as_bytes):
        with pytest.raises(UsageError, match=r"has the end token 2, but .* has 256"):
            loader(Mix({two: 1, other: 1}), batch_size=1)
    assert len(loader(Mix({alike: 1, as_bytes: 1}), batch_size=1)) == 2


def test_a_list_of_datasets_is_pointed_to_mix():
    with pytest.raises(UsageError, match=r"several datasets, pass a shardfmt\.Mix"):
        shardfmt.StreamingDataset(["a", "b"], batch_size=1)


def test_a_state_from_other_weights_and_bad_weights_are_refused(tmp_path):
    first, second, empty = (source(tmp_path, n, [1] * count) for n, count in enumerate([4, 4, 0]))
    state = loader(Mix({first: 1, second: 1}), batch_size=1).state_dict()
    with pytest.raises(UsageError, match=r"'4 rows of .*'6 rows of"):
        loader(Mix({first: 3, second: 1}), batch_size=1).load_state_dict(state)
    for weights in ({}, {first: -1}, {first: 0}, {first: "1"}, {first: 1, empty: 1}):
        with pytest.raises(UsageError):
            loader(Mix(weights), batch_size=1)
    assert len(list(loader(Mix({empty: 0, first: 2, second: 0}, by="repeats"), batch_size=1))) == 8


def test_plan_shows_each_sources_share_and_repeats(tmp_path):
    source(tmp_path, 0, [4] * 30)
    source(tmp_path, 1, [8] * 10)
    arguments = [
        tmp_path / "0",
        tmp_path / "1",
        "--weight=1",
        "--weight=1",
        "--by=tokens",
        "--seq-len=8",
    ]
    shown = cli("plan", *arguments, "--world-size=2", "--batch-size=2").stdout
    assert "66.7% of samples, 50.0% of tokens, 0.8 repeats" in shown and "1.2 repeats" in shown
