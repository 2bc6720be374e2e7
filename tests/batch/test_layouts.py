import numpy as np
import pytest
import torch

import shardfmt
from shardfmt import Pack, Pad, StreamingDataset, UsageError
from tests.support import loader, plain, write, write_jsonl, write_tokens

X = -100


def batch(data, layout, **options):
    return plain(next(iter(loader(data, **{"batch_size": 9, "layout": layout, **options}))))


def test_packed_rows_restart_positions_and_mask_first_tokens_and_padding(tmp_path):
    data = write_tokens(tmp_path, [2, 5, 3, 0])
    assert batch(data, Pack(7, with_index=True, pad_id=99)) == {
        "input_ids": [[3, 4, 5, 6, 7, 1, 2], [8, 9, 10, 99, 99, 99, 99]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 1], [0, 1, 2, 0, 1, 2, 3]],
        "labels": [[X, 4, 5, 6, 7, X, 2], [X, 9, 10, X, X, X, X]],
        "__index__": [[1, 1, 1, 1, 1, 0, 0], [2, 2, 2, -1, -1, -1, -1]],
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strategy": "in-order"}, [[1, 2, 0, 0], [3, 4, 5, 6], [7, 8, 0, 0]]),
        (
            {"strategy": "in-order", "overlong": "truncate"},
            [[1, 2, 0, 0], [3, 4, 5, 6], [8, 0, 0, 0]],
        ),
        ({"strategy": "in-order", "overlong": "drop"}, [[1, 2, 8, 0]]),
        ({"strategy": "concat"}, [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ({"strategy": "concat", "overlong": "truncate"}, [[1, 2, 3, 4], [5, 6, 8, 0]]),
        (
            {"strategy": "concat", "max_samples": 1},
            [[1, 2, 0, 0], [3, 4, 5, 6], [7, 0, 0, 0], [8, 0, 0, 0]],
        ),
        ({"max_samples": 2}, [[1, 2, 7, 0], [3, 4, 5, 6], [8, 0, 0, 0]]),
    ],
)
def test_strategies_policies_and_the_cap(tmp_path, options, expected):
    data = write_tokens(tmp_path, [2, 5, 1])
    assert batch(data, Pack(4, keys=["input_ids"], **options)) == {"input_ids": expected}


@pytest.mark.parametrize("layout", [Pack(4, overlong="error"), Pad(4), Pad(max_length=4)])
def test_an_overlong_sample_is_refused_before_the_first_batch(tmp_path, layout):
    with pytest.raises(UsageError, match="Sample 1 has 5 tokens, but a row holds 4"):
        StreamingDataset(write_tokens(tmp_path, [2, 5, 1]), batch_size=1, layout=layout)


def test_what_is_left_out_is_counted(tmp_path):
    data = write_tokens(tmp_path, [2, 5, 0, 7])

    def counts(overlong):
        plan = StreamingDataset(data, batch_size=1, layout=Pack(4, overlong=overlong)).plan()
        return [plan[f"{key}_samples"] for key in ("dropped", "truncated", "empty")], plan[
            "dropped_tokens"
        ]

    assert counts("drop") == ([2, 0, 1], 12)
    assert counts("truncate") == ([0, 2, 1], 4)


@pytest.mark.parametrize("width", [255, 256, 257, 65_536, 70_000])
def test_positions_and_tokens_are_right_at_the_edges_of_narrow_types(tmp_path, width):
    data = write_tokens(tmp_path, [width, width - 3, 2])
    made = next(iter(loader(data, batch_size=2, layout=Pack(width, pad_id=2**31 + 5))))
    assert {held.dtype for held in made.values()} == {torch.int64}
    assert made["position_ids"].tolist() == [[*range(width)], [*range(width - 3), 0, 1, 0]]
    assert made["input_ids"].flatten().tolist() == [*range(1, 2 * width), 2**31 + 5]


def test_per_token_columns_are_packed_alongside(tmp_path):
    records = [
        {
            "input_ids": [1, 2],
            "labels": [X, 2],
            "weight": [0.5, 1.5],
            "attention_mask": [1, 1],
            "title": "a",
        },
        {
            "input_ids": [3, 4, 0],
            "labels": [3, 4, 0],
            "weight": [2.5, 3.5, 0],
            "attention_mask": [1, 1, 0],
        },
    ]
    assert batch(write(tmp_path, records), Pack(6, strategy="in-order")) == {
        "input_ids": [[1, 2, 3, 4, 0, 0]],
        "position_ids": [[0, 1, 0, 1, 2, 0]],
        "labels": [[X, 2, X, 4, X, X]],
        "weight": [[0.5, 1.5, 2.5, 3.5, 0, 0]],
    }


def test_labels_of_their_own_length_are_refused_by_pack_and_padded_by_pad(tmp_path):
    data = write(
        tmp_path, [{"input_ids": [1, 2], "labels": [7]}, {"input_ids": [3], "labels": [8, 9, 6]}]
    )
    with pytest.raises(UsageError, match=r"'labels'.*cannot be packed"):
        batch(data, Pack(4))
    assert batch(data, Pack(4), columns=["input_ids"])["labels"] == [[X, 2, X, X]]
    assert batch(data, Pad())["labels"] == [[7, X, X], [8, 9, 6]]


@pytest.mark.parametrize(("layout", "width"), [(Pad(), 3), (Pad(multiple_of=4), 4), (Pad(6), 6)])
def test_padding_is_masked_by_position_and_not_by_token(tmp_path, layout, width):
    data = write(tmp_path, [{"tokens": [0, 5, 0]}, {"tokens": [0]}])
    assert batch(data, layout) == {
        "input_ids": [[0, 5] + [0] * (width - 2), [0] * width],
        "attention_mask": [[1] * 3 + [0] * (width - 3), [1] + [0] * (width - 1)],
    }


def test_pad_passes_on_labels_and_the_columns_that_are_named(tmp_path):
    records = [
        {"chosen": [1, 2], "rejected": [3], "label": 1, "name": "a", "vector": [0.5, 1.5]},
        {"chosen": [4], "rejected": [5, 6, 7], "label": 0, "name": "b", "vector": [2.5, 3.5]},
    ]
    data, layout = write(tmp_path, records), Pad(column="chosen", pad_id=9)
    assert list(batch(data, layout)) == ["input_ids", "attention_mask", "label"]
    assert batch(data, layout, columns=["rejected", "name", "vector"]) == {
        "input_ids": [[1, 2], [4, 9]],
        "attention_mask": [[1, 1], [1, 0]],
        "rejected": [[3, 9, 9], [5, 6, 7]],
        "rejected_mask": [[1, 0, 0], [1, 1, 1]],
        "name": ["a", "b"],
        "vector": [[0.5, 1.5], [2.5, 3.5]],
    }
    assert batch(data, layout, batch_size=3, tail="fill")["label"] == [1, 0, X]


def test_filler_is_the_end_token_and_then_padding(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "hi"}])
    data = shardfmt.convert(source, tmp_path / "out", tokenizer="bytes")
    ranks = {"rank": 1, "world_size": 2}
    assert batch(data, Pack(3, with_index=True), **ranks) == {
        "input_ids": [[256, 257, 257]],
        "position_ids": [[0, 1, 2]],
        "labels": [[X, X, X]],
        "__index__": [[-1, -1, -1]],
    }
    assert batch(
        data, Pad(3, keys=["input_ids", "attention_mask", "labels"], with_index=True), **ranks
    ) == {
        "input_ids": [[256, 257, 257]],
        "attention_mask": [[1, 0, 0]],
        "labels": [[X, X, X]],
        "__index__": [-1],
    }


def test_shards_of_different_widths_and_columns_stream_together(tmp_path):
    records = [{"other": 1}] * 3 + [{"input_ids": [n, 3]} for n in (1, 300, 70_000, -4)]
    files = [
        write_jsonl(tmp_path / f"{n}.jsonl", [r | {"pad": "x" * 2**22}])
        for n, r in enumerate(records)
    ]
    data = shardfmt.convert(files, tmp_path / "out", workers=1)
    assert len(data._reader.shard_schemas) > 3
    assert batch(data, Pack(8, strategy="concat"))["input_ids"] == [
        [1, 3, 300, 3, 70_000, 3, -4, 3]
    ]
    assert batch(data, Pad())["input_ids"] == [[0, 0]] * 3 + [[n, 3] for n in (1, 300, 70_000, -4)]


def test_a_matrix_of_tokens_works_as_it_is(tmp_path):
    with shardfmt.Writer(tmp_path) as writer:
        writer.write_batch({"input_ids": np.arange(6, dtype=np.uint16).reshape(3, 2)})
    assert batch(tmp_path, Pack(6))["input_ids"] == [[0, 1, 2, 3, 4, 5]]
    assert batch(tmp_path, Pad())["input_ids"] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "--tokenizer"),
        ({"ids": [1]}, r"Pack\(..., column=\) with one of 'ids'"),
        ({"input_ids": [0.5]}, "no lists of integers"),
        ({"input_ids": [1, None]}, "hold nulls"),
    ],
)
def test_a_dataset_without_usable_tokens_says_what_to_pass(tmp_path, record, message):
    with pytest.raises(UsageError, match=message):
        StreamingDataset(write(tmp_path, [record]), batch_size=1, layout=Pack(8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pack(0), "seq_len"),
        (lambda: Pack(8, strategy="greedy"), "'best-fit', 'in-order', 'concat'"),
        (lambda: Pack(8, keys=["attention_mask"]), "attend across samples"),
        (lambda: Pack(8, keys=["ids"]), "Each of keys"),
        (lambda: Pack(8, keys=[]), "keys is empty"),
        (lambda: Pad(10, multiple_of=4), "not a multiple"),
        (lambda: Pad(8, max_length=8), "not both"),
    ],
)
def test_bad_layouts_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize("layout", [Pack(6), Pad()])
def test_a_column_that_one_sample_spoils_is_not_left_out_in_silence(tmp_path, layout):
    records = [{"input_ids": [1, 2, 3], "mask": [0, 1, 1]}, {"input_ids": [4, 5], "mask": [1]}]
    data = write(tmp_path, records)
    with pytest.warns(UserWarning, match="'mask'.*sample 1 has 1 values for 2 tokens.*left out"):
        assert "mask" not in batch(data, layout)
    with pytest.raises(UsageError, match="sample 1 has 1 values for 2 tokens"):
        batch(data, Pack(6), columns=["mask"])


@pytest.mark.parametrize("options", [{"tail": "drop"}, {"layout": Pack(2, overlong="drop")}])
def test_an_epoch_without_batches_gets_a_warning(tmp_path, options):
    with pytest.warns(UserWarning, match="An epoch has no batches"):
        assert list(loader(write_tokens(tmp_path, [3, 4]), batch_size=3, **options)) == []


@pytest.mark.parametrize("cells", [1, 40, 2**19])
@pytest.mark.parametrize("fixed", [None, 16])
def test_padded_batches_are_the_same_however_many_are_built_at_once(
    tmp_path, monkeypatch, cells, fixed
):
    def padded(lists, fill):
        width = fixed or -(-max(1, *map(len, lists)) // 2) * 2
        return [[*each, *[fill] * (width - len(each))] for each in lists]

    monkeypatch.setattr("shardfmt.batch.kernel._CELLS_AT_ONCE", cells)
    records = [
        {
            "input_ids": [*range(n, n + a)],
            "other": [*range(n, n + b)],
            "score": None if n == 9 else n,
        }
        for n, (a, b) in enumerate(np.random.default_rng(0).integers(0, 14, (50, 2)).tolist())
    ]
    keys = ["input_ids", "position_ids", "labels"]
    layout = Pad(fixed, multiple_of=2, keys=keys, with_index=True, pad_id=300)
    options = {"batch_size": 3, "shuffle": True, "columns": ["other", "score"]}
    batches = list(loader(write(tmp_path, records), layout=layout, **options))
    assert len(batches) == 17
    for made in batches:
        tokens, other, score = zip(*(records[n].values() for n in made["__index__"]), strict=True)
        assert torch.is_tensor(made["score"]) == (None not in score)
        assert plain(made) == {
            "input_ids": padded(tokens, 300),
            "position_ids": padded([range(len(each)) for each in tokens], 0),
            "labels": padded(tokens, X),
            "other": padded(other, 300),
            "other_mask": padded([[1] * len(each) for each in other], 0),
            "score": list(score),
            "__index__": made["__index__"].tolist(),
        }
