"""`Pad` with several columns of tokens, held to a model in plain Python."""

import pickle
import random
from itertools import islice

import pytest

import shardfmt
from shardfmt import Budget, Mix, Pack, Pad, StreamingDataset, UsageError
from tests.support import loader, plain, write

X, PAD = -100, 9
FIELDS = ["chosen", "rejected", "documents"]


def random_records(dice, count, first=0):
    def tokens():
        return [dice.randrange(10, dice.choice([200, 70_000])) for _ in range(dice.randrange(9))]

    records = []
    for number in range(first, first + count):
        chosen = [*tokens(), 10]
        mask = [*(dice.random() < 0.5 for _ in chosen[1:]), True]
        records.append(
            {
                "number": number,
                "chosen_ids": chosen,
                "__chosen_loss_mask__": mask if number == first or dice.random() < 0.7 else None,
                "chosen_weights": [token / 2 for token in chosen],
                "rejected_ids": [11] if number == first else tokens(),
                "documents_ids": [[12]] * (number == first)
                + [tokens() for _ in range(dice.randrange(4))],
            }
        )
    return records


def sequences(record, field):
    ids = record[f"{field}_ids"]
    return ids if field == "documents" else [ids]


def excess(record, limits):
    lengths = [(len(each), limits[f]) for f in limits for each in sequences(record, f)]
    return sum(max(0, length - limit) for length, limit in lengths)


def modelled(rows, limits, fixed_depth, step):
    """The batch of some records, in which None is filler. With a depth, the limits are widths."""

    def padded(field, lists, fill, filler):
        lists = [filler if each is None else each[: limits.get(field)] for each in lists]
        width = limits[field] if fixed_depth else -(-max(1, *map(len, lists)) // step) * step
        return [each + [fill] * (width - len(each)) for each in lists]

    def keys(field, lists):
        ones = [None if each is None else [1] * len(each) for each in lists]
        return {
            f"{field}_input_ids": padded(field, lists, PAD, [PAD]),
            f"{field}_attention_mask": padded(field, ones, 0, [1]),
        }

    def labels(row):
        mask = row["__chosen_loss_mask__"] or [True] * len(row["chosen_ids"])
        return [token if flag else X for token, flag in zip(row["chosen_ids"], mask, strict=True)]

    documents = [row["documents_ids"] if row else [] for row in rows]
    depth = fixed_depth or max(1, *map(len, documents))
    places = [[*each, *[None] * depth][:depth] for each in documents]
    flat = keys("documents", [document for each in places for document in each])
    return {
        **keys("chosen", [row and row["chosen_ids"] for row in rows]),
        "chosen_labels": padded("chosen", [row and labels(row) for row in rows], X, []),
        "chosen_weights": padded("chosen", [row and row["chosen_weights"] for row in rows], 0, []),
        **keys("rejected", [row and row["rejected_ids"] for row in rows]),
        **{k: [v[n : n + depth] for n in range(0, len(v), depth)] for k, v in flat.items()},
        "documents_mask": [[document is not None for document in each] for each in places],
    }


@pytest.mark.filterwarnings("ignore:.*(truncated before|no batches)")
@pytest.mark.parametrize("seed", range(12))
def test_each_column_is_cut_padded_and_labelled_on_its_own(tmp_path, each_kernel, seed):
    dice = random.Random(seed)
    parts = [random_records(dice, dice.randrange(1, 30), 100 * n) for n in range(1 + seed % 2)]
    data = [write(tmp_path / str(n), part, shard_size=900) for n, part in enumerate(parts)]
    records = {record["number"]: record for part in parts for record in part}
    depth = max(len(record["documents_ids"]) for record in records.values())
    if seed % 3 == 1:
        kept = [[n for n in range(len(part)) if not n or dice.random() < 0.5] for part in parts]
        data = [each.select(own) for each, own in zip(data, kept, strict=True)]
        numbers = [100 * source + n for source, own in enumerate(kept) for n in own]
        records = {number: records[number] for number in numbers}
    step, is_fixed = dice.choice([1, 2]), seed % 4 == 2
    limited = FIELDS if is_fixed else dice.sample(FIELDS, dice.randrange(4))
    limits = {field: dice.choice([4, 6, 8]) for field in limited}
    overlong = dice.choice(["truncate", "drop"]) if len(data) == 1 else "truncate"
    layout = Pad(
        **{"length" if is_fixed else "max_length": limits},
        column=FIELDS,
        overlong=overlong,
        multiple_of=step,
        group_by_length=dice.random() < 0.3,
        pad_id=PAD,
        with_index=True,
    )
    options = {
        "batch_size": dice.randrange(1, 5),
        "layout": layout,
        "columns": ["number", "chosen_weights"],
        "shuffle": dice.random() < 0.7,
        "tail": dice.choice(["pad", "fill"]),
        "world_size": dice.randrange(1, 4),
        "window_size": 2000,
        "num_workers": 2 * (seed == 3),
    }
    source = Mix(dict.fromkeys(data, 1), by="repeats") if len(data) > 1 else data[0]

    seen, counts = [], set()
    for rank in range(options["world_size"]):
        batches = loader(source, rank=rank, **options)
        counts |= {len(batches), len(made := plain(list(batches)))}
        for batch in made:
            pairs = zip(batch.pop("number"), batch.pop("__index__"), strict=True)
            rows = [records[number] if index >= 0 else None for number, index in pairs]
            assert (batch.pop("__source__", None) is None) == (len(data) == 1)
            assert batch == modelled(rows, limits, depth if is_fixed else 0, step)
            seen += [row["number"] for row in rows if row]

    over = [record for record in records.values() if excess(record, limits)]
    dropped = over if overlong == "drop" else []
    assert len(counts) == 1
    assert sorted(seen) == [n for n, record in records.items() if record not in dropped]
    total = dict.fromkeys(FIELDS, 0)
    plan = batches.dataset.plan()
    assert plan["samples"] == len(records)
    assert plan["tokens"] == sum(excess(record, total) for record in records.values())
    assert plan["dropped_samples"] == len(dropped)
    assert plan["truncated_samples"] == len(over) - len(dropped)
    assert plan["dropped_tokens"] == sum(excess(r, total if dropped else limits) for r in over)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pairs"), random_records(random.Random(0), 40))


def stream(data, layout, **options):
    return StreamingDataset(data, **{"batch_size": 3, "layout": layout, **options})


def batch(data, layout, **options):
    return plain(next(iter(shardfmt.StreamingDataLoader(stream(data, layout, **options)))))


def test_a_state_resumes_on_other_ranks_but_not_with_other_limits(pairs):
    def made(limit, **ranks):
        layout = Pad(column=FIELDS, max_length={"chosen": limit}, overlong="drop", with_index=True)
        return loader(pairs, batch_size=3, layout=layout, shuffle=True, **ranks)

    first = made(6)
    seen = next(iter(first))["__index__"].tolist()
    for rank in range(2):
        later = made(6, rank=rank, world_size=2)
        later.load_state_dict(first.state_dict())
        seen += [index for each in later for index in each["__index__"].tolist() if index >= 0]
    assert sorted(seen) == [n for n, sample in enumerate(pairs) if len(sample["chosen_ids"]) <= 6]
    with pytest.raises(UsageError, match="chosen_ids"):
        made(7).load_state_dict(first.state_dict())


def test_the_map_view_gives_the_streams_rows_and_single_ones_stack(pairs):
    layout = Pad(column=FIELDS, max_length={"rejected": 5}, overlong="drop", group_by_length=True)
    dataset = stream(pairs, layout, shuffle=True)
    view, rows = pickle.loads(pickle.dumps(dataset.as_map())), plain(list(dataset))
    assert plain(view.__getitems__([8, 7, 6])) == rows[8:5:-1]
    shapes = {tuple(tuple(each.shape) for each in view[n].values()) for n in range(len(view))}
    assert len(shapes) == 1


def test_a_target_becomes_the_labels_of_an_encoder_decoder_model(tmp_path):
    records = [{"en_ids": [1, 2, 3], "fr_ids": [4]}, {"en_ids": [5], "fr_ids": [6, 7, 8]}]
    layout = Pad(column="en", target="fr", max_length={"fr": 2}, overlong="truncate")
    assert batch(write(tmp_path, records), layout, tail="fill") == {
        "input_ids": [[1, 2, 3], [5, 0, 0], [0, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 0, 0]],
        "labels": [[4, X], [6, 7], [X, X]],
    }


def test_stored_labels_of_their_own_length_take_a_limit_and_keep_their_mask(tmp_path):
    record = {"input_ids": [1, 2], "labels": [3, 4, 5, 6], "loss_mask": [0, 1, 1, 1], "label": 7}
    layout = Pad({"input_ids": 4, "labels": 3}, overlong="truncate")
    assert batch(write(tmp_path, [record]), layout) == {
        "input_ids": [[1, 2, 0, 0]],
        "attention_mask": [[1, 1, 0, 0]],
        "labels": [[X, 4, 5]],
        "label": [7],
    }


def test_columns_named_after_a_field_state_its_labels_and_padding(tmp_path):
    record = {
        "a_input_ids": [1, 2, 0],
        "a_attention_mask": [1, 1, 0],
        "a_labels": [X, 5, 6],
        "b_input_ids": [3, 4, 7],
    }
    assert batch(write(tmp_path, [record]), Pad(column=["a", "b"])) == {
        "a_input_ids": [[1, 2, 0]],
        "a_attention_mask": [[1, 1, 0]],
        "a_labels": [[X, 5, X]],
        "b_input_ids": [[3, 4, 7]],
        "b_attention_mask": [[1, 1, 1]],
    }


@pytest.mark.parametrize("name", ["a_attention_mask", "a_position_ids"])
@pytest.mark.parametrize("value", [0.5, float("nan")])
def test_a_mask_or_a_position_that_is_no_whole_number_is_refused(tmp_path, name, value):
    record = {"a_input_ids": [1, 2], "b_input_ids": [3], name: [1.0, value]}
    with pytest.raises(UsageError, match=f"{name!r} .* holds {value}, which is no whole number"):
        batch(write(tmp_path, [record]), Pad(column=["a", "b"]))


def test_an_empty_dataset_gives_no_batches(tmp_path):
    assert list(loader(write(tmp_path, []), batch_size=2, layout=Pad(column=FIELDS))) == []


def test_truncating_a_columns_labels_away_gets_a_warning(tmp_path):
    record = {"a_ids": [1, 2, 3], "__a_loss_mask__": [False, False, True], "b_ids": [4]}
    layout = Pad(column=["a", "b"], max_length={"a": 2}, overlong="truncate")
    with pytest.warns(UserWarning, match="truncated before the first label.* longer than 2 tokens"):
        batch(write(tmp_path, [record]), layout)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pack(8, column=FIELDS), "holds one column of tokens"),
        (lambda: Pack(8, column="documents"), "list of documents"),
        (lambda: Pad(8, column=FIELDS, overlong="split"), "belong in one row"),
        (lambda: Pad(column=FIELDS, max_length={"documents": 2}), "in 'documents_ids', whose"),
        (lambda: Pad(column=FIELDS, max_length={"choosen": 2}), "named 'choosen'"),
        (lambda: Pad(max_length={"chosen": 0}), r"max_length\['chosen'\] must be a whole"),
        (lambda: Pad(column=FIELDS, loss_mask="number"), "for each token of none of"),
        (lambda: Pad(target="chosen"), "only the target 'chosen_ids'"),
        (lambda: Pad(column=[]), "column is empty"),
        (lambda: Pad(), "one or more of 'chosen_ids', 'rejected_ids', 'documents_ids'"),
    ],
)
def test_what_has_no_meaning_is_refused(pairs, make, message):
    with pytest.raises(UsageError, match=message):
        stream(pairs, make())


@pytest.mark.filterwarnings("ignore:.*truncated before")
@pytest.mark.parametrize("seed", range(4))
def test_a_budget_holds_for_each_column_and_resumes_on_other_ranks(tmp_path, seed):
    dice = random.Random(seed)
    records = random_records(dice, 60)
    limit, limits = dice.choice([24, 50]), {"documents": 6, "rejected": 5}
    layout = Pad(column=FIELDS, max_length=limits, overlong="truncate", pad_id=PAD, with_index=True)
    options = {"batch_size": Budget(limit), "layout": layout, "columns": ["chosen_weights"]}
    options |= {"shuffle": True, "seed": seed}
    data = write(tmp_path, records, shard_size=2000)
    first = loader(data, **options)
    batches = list(islice(first, dice.randrange(1, 4)))
    ranks = [loader(data, rank=rank, world_size=3, **options) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(first.state_dict())
    batches += [batch for step in zip(*ranks, strict=True) for batch in step]

    seen = []
    for batch in batches:
        assert all(tensor.numel() <= limit for tensor in batch.values())
        indices = batch.pop("__index__").tolist()
        rows = [records[index] if index >= 0 else None for index in indices]
        assert plain(batch) == modelled(rows, limits, 0, 1)
        seen += [index for index in indices if index >= 0]
    assert sorted(seen) == list(range(60))


def test_a_sample_with_many_documents_does_not_push_others_out_of_a_budget(tmp_path):
    documents = [[[4] * 8], [[5] * 8], [[6]] * 20, [[7] * 9] * 8]
    data = write(tmp_path, ({"q": [1], "docs": each} for each in documents))
    layout = Pad(column=["q", "docs"], overlong="drop", with_index=True)

    def shapes(view):
        batches = loader(view, batch_size=shardfmt.Budget(64), layout=layout)
        return {tuple(sorted(b["__index__"].tolist())): b["docs_input_ids"].shape for b in batches}

    assert shapes(data) == {(0,): (1, 1, 8), (1,): (1, 1, 8), (2,): (1, 20, 1)}
    assert shapes(data.select([0, 1])) == {(0, 1): (2, 1, 8)}


@pytest.mark.parametrize("name", ["docs_loss_mask", "docs_labels", "loss_mask"])
def test_masks_of_documents_are_refused_until_they_are_ignored(tmp_path, name):
    data = write(tmp_path, [{"q": [1], "docs": [[4, 5], [6]], name: [[0, 1], [0]]}])
    with pytest.raises(UsageError, match=f"{name}' in .* has a list for each document"):
        loader(data, batch_size=1, layout=Pad(column=["q", "docs"]))
    (batch,) = loader(data, batch_size=1, layout=Pad(column=["q", "docs"], ignore=[name]))
    assert batch["docs_input_ids"].tolist() == [[[4, 5], [6, 0]]]
