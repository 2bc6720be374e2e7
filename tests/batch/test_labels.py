"""What a record says about its labels and bounds holds under every layout."""

import json
import random
import re
import warnings
from itertools import accumulate

import numpy as np
import pytest
import torch

from shardfmt import Mix, Pack, Pad, StreamingDataset, UsageError, merge
from tests.support import cli, loader, plain, write

X = -100
ALL = ["input_ids", "attention_mask", "position_ids", "labels"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def batch(data, layout, **options):
    return plain(next(iter(loader(data, **{"batch_size": 9, "layout": layout, **options}))))


@pytest.mark.parametrize("layout", [Pack(4), Pad(), Pad(keys=ALL)])
@pytest.mark.parametrize("columns", [None, ["weight"], ["input_ids"]])
@pytest.mark.parametrize(
    "stated",
    [
        {"labels": [X, X, X, 8]},
        {"completion_mask": [0, 0, 0, 1]},
        {"assistant_masks": [False, False, False, True]},
        {"loss_mask": [0.0, 0.0, 0.0, 0.5]},
        {"completion_mask": [0, 0, 1, 1], "labels": [5, 6, X, 8]},
    ],
    ids="+".join,
)
def test_stated_labels_hold_whichever_columns_are_chosen(tmp_path, layout, columns, stated):
    data = write(tmp_path, [{"input_ids": [5, 6, 7, 8], "weight": [1, 1, 2, 2], **stated}])
    assert batch(data, layout, columns=columns)["labels"] == [[X, X, X, 8]]


def test_an_option_names_another_mask_and_another_sets_columns_aside(tmp_path):
    record = {"input_ids": [5, 6, 7, 8], "mine": [1, 1, 0, 1], "loss_mask": [1, 0, 1, 1]}
    data = write(tmp_path, [record])
    assert batch(data, Pack(4, loss_mask="mine"))["labels"] == [[X, X, X, 8]]
    assert batch(data, Pad(loss_mask="mine", ignore="loss_mask"))["labels"] == [[5, 6, X, 8]]
    assert "labels" not in batch(data, Pad(ignore=["loss_mask"]))
    with pytest.raises(UsageError, match=r"loss_mask is 'mien'.*'mine'"):
        batch(data, Pack(4, loss_mask="mien"))


def test_a_mask_that_one_sample_spoils_is_refused(tmp_path):
    records = [{"input_ids": [5, 6], "completion_mask": [0, 1]}]
    records.append({"input_ids": [7, 8], "completion_mask": [1]})
    with pytest.raises(UsageError, match=r"(?s)sample 1 has 1 values for 2.*ignore=\['completion"):
        batch(write(tmp_path, records), Pack(4), columns=["input_ids"])


def test_labels_that_cannot_be_packed_are_not_replaced_in_silence(tmp_path):
    data = write(tmp_path, [{"input_ids": [5, 6], "labels": [7]}])
    with pytest.warns(UserWarning, match="trained on in place of its 'labels'"):
        batch(data, Pack(2), columns=["input_ids"])
    assert batch(data, Pack(2, ignore=["labels"]))["labels"] == [[X, 6]]
    assert batch(data, Pad(keys=ALL), columns=["input_ids"])["labels"] == [[7]]


def test_positions_and_masks_that_are_stored_as_floats_arrive_as_integers(tmp_path):
    record = {"input_ids": [5, 6], "position_ids": [0.0, 1.0], "attention_mask": [1.0, 1.0]}
    [made] = loader(write(tmp_path / "a", [record]), batch_size=1, layout=Pad(keys=ALL))
    assert {each.dtype for each in made.values()} == {torch.int64}
    with pytest.raises(UsageError, match=r"holds 0\.5, which is no whole number"):
        batch(write(tmp_path / "b", [record | {"position_ids": [0, 0.5]}]), Pack(2))


def test_a_mix_of_one_label_a_sample_and_one_a_token_is_refused(tmp_path):
    one = write(tmp_path / "one", [{"input_ids": [5, 6], "labels": 1}])
    each = write(tmp_path / "each", [{"input_ids": [5, 6], "labels": [5, 6]}])
    with pytest.raises(UsageError, match=r"'labels' is a list of numbers in .*each, but not in"):
        batch(Mix({one: 1, each: 1}), Pad())


def test_a_mask_of_another_list_goes_with_that_list(tmp_path):
    record = {"prompt_ids": [5, 6], "completion_ids": [7, 8, 9], "completion_mask": [1, 1, 0]}
    made = batch(write(tmp_path / "a", [record]), Pad(column="prompt_ids"))
    assert made == {"input_ids": [[5, 6]], "attention_mask": [[1, 1]]}
    record = {"input_ids": [5, 6], "labels": [7, 8, 9], "loss_mask": [1, 1, 0]}
    assert batch(write(tmp_path / "b", [record]), Pad())["labels"] == [[7, 8, X]]


BOUNDS = [
    {"position_ids": [0, 1, 2, 0, 1]},
    {"seq_lengths": [3, 2]},
    {"cu_seqlens": [0, 3, 5]},
    {"seq_idx": [0, 0, 0, 1, 1]},
    {"attention_mask": [1, 1, 1, 2, 2]},
]


@pytest.mark.parametrize("stated", BOUNDS, ids="+".join)
def test_a_record_that_was_packed_elsewhere_keeps_its_bounds(tmp_path, stated):
    data = write(tmp_path, [{"input_ids": [5, 6, 7, 8, 9], **stated}])
    made = batch(data, Pack(7, attention="cu_seqlens"), columns=["input_ids"])
    assert made == {
        "input_ids": [[5, 6, 7, 8, 9, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        "labels": [[X, 6, 7, X, 9, X, X]],
        "cu_seqlens": [0, 3, 5, 7],
        "max_seqlen": 3,
    }
    with pytest.warns(UserWarning, match="sample 0 holds several sequences"):
        padded = batch(data, Pad(keys=ALL))
    assert (padded["position_ids"], padded["labels"]) == ([[0, 1, 2, 0, 1]], [[5, 6, 7, X, 9]])


@pytest.mark.parametrize(
    "positions", [[[0, 1, 1, 1, 2], [0, 1]], [[0, 1, 2, 90, 91], [0, 1]], [[0, 1, 2, 3, 4], [5, 6]]]
)
def test_stored_positions_are_kept_and_attention_has_the_true_bounds(tmp_path, positions):
    data = write(tmp_path, [{"input_ids": [9] * len(p), "position_ids": p} for p in positions])
    made = batch(data, Pack(7, attention="cu_seqlens"))
    assert made["position_ids"] == [positions[0] + positions[1]]
    assert (made["cu_seqlens"], made["labels"]) == ([0, 5, 7], [[X, 9, 9, 9, 9, X, 9]])
    assert "__starts__" not in made
    with pytest.warns(UserWarning, match="will find wrong ones. Pass attention="):
        assert batch(data, Pack(7))["position_ids"] == made["position_ids"]
    with pytest.warns(UserWarning, match="'position_ids' of its own, which the batches leave out"):
        batch(data, Pad())


@pytest.mark.parametrize("first", [0, 2])
def test_a_piece_of_a_split_sample_is_numbered_from_its_start(tmp_path, first):
    data = write(tmp_path, [{"input_ids": [9] * 6, "position_ids": [*range(first, first + 6)]}])
    assert batch(data, Pack(3))["position_ids"] == [[first, first + 1, first + 2]] * 2


def test_a_packed_sample_does_not_attend_to_the_padding_stored_before_it(tmp_path):
    data = write(tmp_path, [{"input_ids": [0, 0, 5, 6, 0], "attention_mask": [0, 0, 1, 1, 0]}])
    made = batch(data, Pack(5))
    assert (made["position_ids"], made["labels"]) == ([[0, 1, 0, 1, 2]], [[X, X, X, 6, X]])
    assert batch(data, Pad())["attention_mask"] == [[0, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    "stated",
    [
        {"seq_lengths": [2, 2]},
        {"seq_lengths": [2]},
        {"seq_lengths": [4, -1]},
        {"cu_seqlens": [0, 4]},
    ],
)
def test_bounds_that_do_not_add_up_are_refused(tmp_path, stated):
    data = write(tmp_path, [{"input_ids": [4]}, {"input_ids": [5, 6, 7], **stated}])
    with pytest.raises(UsageError, match=r"Sample 1 of .* does not add up: .* it has 3 tokens"):
        batch(data, Pack(4))
    assert batch(data, Pack(4, ignore=list(stated)))["position_ids"] == [[0, 1, 2, 0]]


@pytest.mark.parametrize("seed", range(24))
def test_every_token_gets_the_label_and_position_that_its_record_states(
    tmp_path, seed, each_kernel
):
    """Tokens name their own place, so a model of single records says what each must get."""
    dice, records, expected, token = random.Random(seed), [], {}, 1
    masks = dice.sample(["labels", "completion_mask", "assistant_masks"], dice.randint(0, 2))
    bounds = dice.choice(["position_ids", "seq_lengths", "cu_seqlens", "seq_idx"])
    for _ in range(25):
        lengths = [dice.randint(1, 7) for _ in range(dice.randint(1, 3))]
        positions = [p for length in lengths for p in range(length)]
        ids, token = list(range(token, token + sum(lengths))), token + sum(lengths)
        flags = {name: [dice.random() < 0.8 for _ in ids] for name in masks}
        for n, each in enumerate(ids):
            expected[each] = positions[n] == 0, all(flags[name][n] for name in masks)
        if "labels" in flags:
            flags["labels"] = np.where(flags["labels"], ids, X)
        stated = {
            "position_ids": positions,
            "seq_lengths": lengths,
            "cu_seqlens": [0, *accumulate(lengths)],
            "seq_idx": np.arange(len(lengths)).repeat(lengths),
        }
        records.append({"input_ids": ids, bounds: stated[bounds], **flags})
    data = write(tmp_path, records, shard_size=1500)
    layout = Pack(12, strategy=dice.choice(["best-fit", "in-order", "concat"]), with_index=True)
    options = {"batch_size": 2, "shuffle": True, "window_size": 5000, "lanes": 1, "world_size": 4}
    seen = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(split between rows|no label)")
        streamed = [
            b for rank in range(4) for b in loader(data, layout=layout, rank=rank, **options)
        ]
        view = StreamingDataset(data, layout=layout, rank=0, **options).as_map()
        by_blocks = [view[n] for n in range(len(view))]
    keys = ("input_ids", "position_ids", "labels", "__index__")
    rows = [row for b in streamed for row in zip(*(b[key].tolist() for key in keys), strict=True)]
    for row in rows + [[row[key].tolist() for key in keys] for row in by_blocks]:
        before, position = None, 0
        for token, found_position, label, index in zip(*row, strict=True):
            if index >= 0:
                starts, is_trained = expected[token]
                position = 0 if starts or before != token - 1 else position + 1
                assert (found_position, label) == (
                    position,
                    token if position and is_trained else X,
                )
                seen.append(before := token)
    assert sorted(seen) == sorted([*expected] * 2)


def test_other_lists_are_padded_with_what_they_mean(tmp_path):
    records = [
        {
            "input_ids": [1] * n,
            "chosen_labels": [2] * n,
            "rejected": [3] * (n + 2),
            "rejected_labels": [3] * (n + 2),
            "rejected_attention_mask": [1] * (n + 2),
        }
        for n in (1, 2)
    ]
    data, options = write(tmp_path, records), {"batch_size": 3, "tail": "fill"}
    made = batch(data, Pad(pad_id=9), columns=list(records[0]), **options)
    assert made["chosen_labels"] == [[2, X], [2, 2], [X, X]]
    assert made["rejected"][0] == [3, 3, 3, 9]
    assert made["rejected_labels"] == [[3, 3, 3, X], [3, 3, 3, 3], [X, X, X, X]]
    assert made["rejected_attention_mask"][0] == [1, 1, 1, 0]
    assert batch(data, Pack(4))["chosen_labels"] == [[2, 2, 2, X]]


@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=["one", "per token", "vector"])
def test_a_number_that_no_tensor_holds_is_refused_and_never_wraps_round(tmp_path, shape):
    def data(name, number):
        return write(
            tmp_path / name, [{"input_ids": [1], "hash": np.full(shape, number, "u8")[()]}]
        )

    assert np.ravel(batch(data("a", 2**63 - 1), Pad(), columns=["hash"])["hash"])[0] == 2**63 - 1
    with pytest.raises(UsageError, match=f"'hash' .* holds {2**63 + 5}, which is too large"):
        batch(data("b", 2**63 + 5), Pad(), columns=["hash"])


@pytest.mark.parametrize(
    ("first", "second", "keys", "kind"),
    [
        (lambda n: [7, 7, 7, 7], lambda n: [7] * (n + 4), {"extra", "extra_mask"}, torch.int64),
        (lambda n: [7] * n, lambda n: [7] * (n + 4), {"extra", "extra_mask"}, torch.int64),
        (lambda n: [7] * 5, lambda n: [7] * 4, {"extra", "extra_mask"}, torch.int64),
        (lambda n: n, lambda n: n / 2, {"extra"}, torch.float64),
        (lambda n: [7] * n, lambda n: np.full(n, 0.5, "f4"), {"extra"}, torch.float32),
        (lambda n: n, lambda n: "text", {"extra"}, list),
        (lambda n: [7] * n, lambda n: "text", {"extra"}, list),
    ],
)
def test_all_batches_of_a_mix_have_the_same_keys_and_types(tmp_path, first, second, keys, kind):
    sources = [
        write(tmp_path / name, [{"input_ids": [1] * n, "extra": extra(n)} for n in [1, 2, 3] * 6])
        for name, extra in (("a", first), ("b", second))
    ]
    mix, layout = Mix(dict.fromkeys(sources, 1)), Pad(with_index=True)
    mixtures = set()
    for made in loader(mix, batch_size=2, layout=layout, columns=["extra"], shuffle=True):
        mixtures.add(frozenset(made["__source__"].tolist()))
        assert set(made) == {"input_ids", "attention_mask", "__index__", "__source__", *keys}
        assert getattr(made["extra"], "dtype", list) == kind
        for row, (source, index) in enumerate(
            zip(made["__source__"], made["__index__"], strict=True)
        ):
            stored, found = plain(sources[source][index]["extra"]), plain(made["extra"][row])
            assert (found[: len(stored)] if isinstance(stored, list) else found) == stored
    assert len(mixtures) == 3


@pytest.fixture
def chats(tmp_path):
    """Prompts and replies of these lengths. With rows of 8, three are too long."""
    shapes = [(2, 3), (9, 2), (3, 0), (5, 6), (8, 1), (4, 4)]
    masks = ([0] * prompt + [1] * reply for prompt, reply in shapes)
    write(tmp_path, ({"input_ids": [1] * len(m), "completion_mask": m} for m in masks))
    return tmp_path


def said(data, layout):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        list(made := loader(data, batch_size=2, layout=layout))
        list(made)
    return [re.sub(" of .*, such as", " like", str(each.message)) for each in seen]


@pytest.mark.parametrize("layout", [Pack(8, overlong="truncate"), Pad(8, overlong="truncate")])
def test_samples_that_are_truncated_to_no_label_are_counted_and_told(chats, layout):
    plan = StreamingDataset(chats, batch_size=2, layout=layout).plan()
    assert (plan["truncated_samples"], plan["unlabelled_samples"], plan["parted_samples"]) == (
        3,
        3,
        0,
    )
    assert (plan["trained_share"], plan["labels_are_estimated"]) == (10 / 40, False)
    assert plan["examples"]["unlabelled_samples"]["sample"] == 1
    none, cut = said(chats, layout)
    assert none.startswith("1 sample like sample 2, will have no label")
    assert cut.startswith("2 samples like sample 1, will be truncated before the first label")


def test_replies_that_are_split_from_their_prompts_are_counted_and_told(chats):
    plan = StreamingDataset(chats, batch_size=2, layout=Pack(8)).plan()
    assert (plan["split_samples"], plan["parted_samples"]) == (3, 2)
    assert said(chats, Pack(8))[1].startswith("2 samples like sample 1, will be split between")
    assert 'strategy="concat" cuts anywhere' in said(chats, Pack(8, strategy="concat"))[1]
    assert len(said(chats, Pack(11))) == len(said(chats, Pack(8, overlong="drop"))) == 1


def test_the_plan_command_ends_with_the_account(chats):
    arguments = "plan", chats, "--world-size", 1, "--batch-size", 2, "--seq-len", 8
    result = cli(*arguments)
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[-4:]] == [
        "Split 3 samples, such as sample 1",
        "Trained on 29.8% of the tokens",
        "No label 2 samples, such as sample 2",
        "Prompt cut 2 samples, such as sample 1",
    ]
    assert result.stderr.count("Warning") == 2
    ignored = cli(*arguments, "--json", "--ignore", "completion_mask")
    assert (json.loads(ignored.stdout)["trained_share"], ignored.stderr) == (None, "")


def test_splitting_plain_text_with_stored_labels_gets_no_warning(tmp_path):
    write(tmp_path, [{"input_ids": [1] * n, "labels": [X] + [1] * (n - 1)} for n in (5, 30)])
    assert said(tmp_path, Pack(8)) == said(tmp_path, Pack(8, strategy="concat")) == []


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"completion_mask": [[0, 1]]}, "'completion_mask' in .* is not obeyed"),
        ({"labels": "[-100, 6]"}, "'labels' in .* is not obeyed"),
        ({"response_mask": [0, 1]}, "Pass loss_mask='response_mask'"),
    ],
)
def test_labels_or_masks_that_are_not_obeyed_get_a_warning(tmp_path, stated, message):
    data = write(tmp_path, [{"input_ids": [5, 6], **stated}])
    with pytest.warns(UserWarning, match=message):
        batch(data, Pack(2))
    assert batch(data, Pack(2, ignore=list(stated)))["labels"] == [[X, 6]]


def test_a_mask_does_not_belong_to_a_list_of_floats(tmp_path):
    data = write(tmp_path, [{"tokens": [5, 6, 7], "loss_mask": [1], "log_probs": [-0.5]}])
    with pytest.raises(UsageError, match=r"'loss_mask' in .* does not fit"):
        batch(data, Pack(4))


def test_a_target_that_the_inputs_padding_cuts_gets_a_warning(tmp_path):
    record = {"input_ids": [5, 0, 0], "attention_mask": [1, 0, 0], "labels": [11, 12, 13]}
    with pytest.warns(UserWarning, match="sample 0 has 'labels' where its 'attention_mask' is 0"):
        batch(write(tmp_path, [record]), Pad())


def test_padding_and_bounds_are_no_prompts(tmp_path):
    record = {"input_ids": [1] * 8, "labels": [1] * 8}
    padded, packed = {"attention_mask": [0, 0] + [1] * 6}, {"seq_lengths": [2, 2, 4]}
    for name, stated in (("padded", padded), ("packed", packed)):
        assert said(write(tmp_path / name, [record | stated]), Pack(4)) == []


@pytest.mark.parametrize(
    "layout", [Pack(4), Pack(4, overlong="truncate"), Pad(4, overlong="split")]
)
def test_the_trained_share_is_that_of_the_batches(chats, layout):
    dataset = StreamingDataset(chats, batch_size=9, layout=layout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = list(dataset)
    labels, tokens = (sum(int((row[k] > 0).sum()) for row in rows) for k in ("labels", "input_ids"))
    assert dataset.plan()["trained_share"] == pytest.approx(labels / tokens)


def test_labels_that_only_some_samples_have_are_told_with_a_way_that_works(tmp_path):
    masked = write(tmp_path / "a", [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}] * 2)
    labelled = write(tmp_path / "b", [{"input_ids": [1, 2], "labels": [X, 2]}])
    merged = merge([masked, labelled], tmp_path / "merged")
    with pytest.warns(UserWarning, match="have no 'labels', and are not trained on.*Mix"):
        batch(merged, Pad(), columns=["input_ids", "labels"])
    with pytest.raises(UsageError, match="two datasets, and stream a Mix"):
        batch(merged, Pack(8))
    mixed = batch(Mix({masked: 2, labelled: 1}), Pad(), batch_size=3, columns=["input_ids"])
    assert sorted(mixed["labels"]) == [[X, 2, X], [X, 6, 7], [X, 6, 7]]


def test_a_mask_that_labels_of_another_length_displace_is_told(tmp_path):
    masked = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}
    data = write(tmp_path / "stale", [masked | {"labels": [9]}, masked | {"labels": [9, 9]}])
    with pytest.warns(UserWarning, match="'loss_mask' .* is not obeyed, since 'labels'"):
        batch(data, Pad())
    assert batch(data, Pad(ignore=["labels"]), batch_size=2)["labels"] == [[X, 6, 7]] * 2
    assert batch(data, Pad(ignore=["loss_mask"]), batch_size=2)["labels"] == [[9, X], [9, 9]]
    classes = write(tmp_path / "classes", [masked | {"labels": [1, 0]}])
    assert batch(classes, Pad(), batch_size=1)["labels"] == [[1, 0]]
