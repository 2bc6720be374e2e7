"""What `select`, `exclude` and `join` take and refuse, and how much they read."""

import json
import multiprocessing
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import shardfmt
from shardfmt import Pack, Pad, StreamingDataset, UsageError
from shardfmt.converters.export.export import export
from shardfmt.read import ids as id_reading
from shardfmt.read import join, shared
from shardfmt.storage.activity import Activity
from tests.support import ROOT, contents, loader, plain, write

COUNT = 300


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDFMT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`data` has 1 MB of tokens, and `scores` has its ids."""
    folder, random = tmp_path_factory.mktemp("views"), np.random.default_rng(0)
    records = (
        {"n": n, "tag": None if n % 3 else "a", "input_ids": random.integers(1, 50_000, 1500 + n)}
        for n in range(COUNT)
    )
    ids = write(folder / "data", records, shard_size="150kB").column("__id__")
    write(folder / "scores", ({"__id__": each, "score": n / COUNT} for n, each in enumerate(ids)))
    return folder


@pytest.fixture
def data(folder):
    return shardfmt.open(folder / "data")


@pytest.fixture
def scores(folder):
    return shardfmt.open(folder / "scores")


def indices(view):
    return view.column("__index__").tolist()


def bytes_read(work):
    activity = Activity()
    activity.run(work)
    return (activity.take_counts() or {}).get("bytes_fetched", 0)


def size_of(folder):
    return sum(map(len, contents(folder).values()))


def test_the_same_samples_are_the_same_view_however_they_were_chosen(data):
    mask = np.arange(COUNT) % 3 == 0
    ways = [
        *(mask, mask.tolist(), torch.tensor(mask), pa.array(mask, mask=~mask)),
        *(range(0, COUNT, 3), slice(None, None, 3), set(range(0, COUNT, 3))),
        *(np.arange(-COUNT, 0, 3), np.flatnonzero(mask).astype(np.uint16)[::-1]),
        *(pc.field("tag") == "a", pc.field("__index__").isin(range(0, COUNT, 3))),
    ]
    views = [*map(data.select, ways), data.exclude(data.column("__id__")[~mask])]
    assert all(indices(view) == list(range(0, COUNT, 3)) for view in views)
    assert len({view.fingerprint for view in views} - {data.fingerprint}) == 1
    assert data.select(mask | ~mask).fingerprint == data.fingerprint
    assert "100 of 300 samples" in repr(views[0])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (np.ones(COUNT - 1, bool), r"The mask has 299 flags, but .*data has 300 samples"),
        (pc.field("scor") > 1, r"has no column 'scor'.\nIts columns are 'n' \(int64\)"),
        (pc.field("tag") > 1, "does not fit"),
        (pc.field("n") + 1, "needs true or false"),
        (pc.field(0) > 1, "Give its columns by name"),
        (pc.field("n") / (pc.field("n") - 7) > 0, "fails on one of the samples 0 to"),
        (pc.field("n") < 0, r"No sample passes \(n < 0\), so the selection from .*data is empty"),
        (np.zeros(COUNT, bool), "No flag is true"),
        ([], "No positions are given"),
        ([1, COUNT], "There is no sample 300"),
        (np.arange(COUNT) % 2, "For a mask, give booleans"),
        ([0.5], "not float64 values"),
        (np.ones((COUNT, 1), bool), r"of the shape \(300, 1\)"),
        (["0" * 32], r"To keep some ids, pass pc.field\('__id__'\).isin"),
        ("n > 3", "such as pc.field"),
        (len, "such as pc.field"),
    ],
)
def test_a_bad_selection_is_refused_with_its_cause(data, where, message):
    with pytest.raises(UsageError, match=message):
        data.select(where)


def test_a_mask_for_a_view_has_a_flag_for_each_of_its_own_samples(data):
    view = data.select([4, 9, 200])
    assert indices(view.select([True, False, True])) == [4, 200]
    with pytest.raises(UsageError, match=r"300 flags, but this view of .* has 3 samples"):
        view.select(np.ones(COUNT, bool))


def test_a_repeated_position_counts_once_with_a_warning(data):
    with pytest.warns(UserWarning, match="3 positions name only 2 different samples"):
        assert indices(data.select([7, 2, 7])) == [2, 7]


def test_an_expression_may_name_nested_fields_and_columns_with_any_name(tmp_path):
    names = ["a.b", 'say "x"', "größe\n\\", "n"]
    records = ({"meta": {"n": n}} | dict.fromkeys(names, n) for n in range(3))
    data = write(tmp_path / "data", records)
    for field in [*map(pc.field, names), pc.field("meta", "n")]:
        assert indices(data.select(field == 1)) == [1]


def test_expressions_that_print_alike_do_not_share_a_result(data):
    for middle in (100, 101):
        chosen = [*range(30), middle, *range(200, 230)]
        assert indices(data.select(pc.field("n").isin(chosen))) == chosen


def test_exclude_takes_out_every_sample_with_an_id(tmp_path):
    data = write(tmp_path / "data", [{"n": n % 3} for n in range(6)])
    ids = data.column("__id__")
    assert indices(data.exclude([ids[0].upper(), "0" * 32])) == [1, 2, 4, 5]
    assert (
        indices(data.exclude(ids[1])) == indices(data.exclude(pa.array(ids[1:2]))) == [0, 2, 3, 5]
    )
    assert len(data.exclude([])) == 6
    with pytest.raises(UsageError, match="Every sample has one of the excluded ids"):
        data.exclude(ids)
    with pytest.raises(UsageError, match="An id is 32 hex digits"):
        data.exclude([3])


def test_ids_and_joined_columns_are_read_without_the_samples(folder, data, scores):
    last, little = data[-1]["__id__"], size_of(folder / "data") // 20
    assert 0 < bytes_read(lambda: data.exclude([last])) < little
    assert 0 < bytes_read(lambda: data.find("0" * 32)) < little
    assert 0 < bytes_read(lambda: data.join(scores).select(pc.field("score") > 0.5)) < little
    assert 0 < bytes_read(lambda: data.join(scores).to_arrow(columns=["score"])) < little


def select_and_count(folder):
    data, found = shardfmt.open(folder), []
    return bytes_read(lambda: found.extend(indices(data.select(pc.field("n") > 9)))), found


def test_processes_that_share_a_cache_read_an_expressions_columns_once(folder, monkeypatch):
    monkeypatch.setattr(shared, "_RUNS_IN_A_PART", 2)
    with multiprocessing.Pool(4) as pool:
        sizes, found = zip(*pool.map(select_and_count, [folder / "data"] * 4), strict=True)
    assert found == (list(range(10, COUNT)),) * 4
    assert sum(sizes) == pytest.approx(size_of(folder / "data"), rel=0.05)


def test_a_damaged_result_in_the_cache_is_computed_again(folder, tmp_path):
    first = select_and_count(folder / "data")
    (kept,) = (tmp_path / "cache").glob("*/*.range")
    kept.write_bytes(kept.read_bytes()[:-1] + b"\x55")
    assert select_and_count(folder / "data") == first


def test_a_state_loads_only_under_the_same_selection(data):
    def of(where):
        return loader(data.select(where), batch_size=2, layout=Pad(8, overlong="truncate"))

    state = of(range(10)).state_dict()
    of(pc.field("n") < 10).load_state_dict(state)
    with pytest.raises(shardfmt.ShardfmtError, match="selection"):
        of(range(1, 11)).load_state_dict(state)


def test_a_plan_counts_only_the_selected_samples(data):
    layout = Pack(1510, overlong="error")
    with pytest.raises(UsageError, match="Sample 11 has 1,511 tokens"):
        StreamingDataset(data, batch_size=1, layout=layout)
    plan = StreamingDataset(data.select(range(10)), batch_size=1, layout=layout).plan()
    assert (plan["samples"], plan["tokens"]) == (10, sum(range(1500, 1510)))


def test_a_view_is_exported_with_its_joined_columns(data, scores, tmp_path):
    view = data.join(scores).select([3, 150])
    export(view._reader, tmp_path / "out.jsonl", columns=["n", "score"])
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"n": 3, "score": 0.01}, {"n": 150, "score": 0.5}]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_datasets_of_older_formats_can_be_selected_and_joined(tmp_path, name):
    old = shardfmt.open(ROOT / "tests" / "golden" / name)
    samples = plain(list(old))
    added = [{"__id__": each["__id__"], "even": each["__index__"] % 2 == 0} for each in samples]
    view = old.join(write(tmp_path / "even", added)).select(pc.field("even"))
    expected = [each | {"even": True} for each in samples[::2]]
    assert plain(list(view)) == plain(list(StreamingDataset(view, batch_size=1))) == expected
    assert plain(list(old.exclude([samples[0]["__id__"]]))) == samples[1:]


def test_a_join_names_the_first_sample_whose_id_differs(data, tmp_path, monkeypatch):
    monkeypatch.setattr(id_reading, "_COMPARED_AT_ONCE", 64)
    ids = data.column("__id__").tolist()
    cases = {
        f"sample 200 has the id {ids[200]} in the first, but has the id {ids[201]} in the second": [
            *ids[:200], *ids[201:], ids[200]
        ],
        f"sample 299 has the id {ids[-1]} in the first, but is missing .* 300 and 299": ids[:-1],
        "(?s)sample 300 is missing in the first.*lanes=world_size.*filler": [*ids, ids[0]],
    }  # fmt: skip
    for number, (message, theirs) in enumerate(cases.items()):
        other = write(tmp_path / str(number), ({"__id__": each, "x": 1} for each in theirs))
        with pytest.raises(UsageError, match=message):
            data.join(other)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_take_does_not_read_a_mask_as_positions(data, kind):
    with pytest.raises(TypeError, match=r"For a mask, use select\(\)"):
        data.take(kind([n % 2 == 0 for n in range(COUNT)]))


def test_a_join_refuses_a_column_that_both_have(data, scores):
    with pytest.raises(UsageError, match=r"both have 'score'.\nPass columns=\['n', 'tag',"):
        scores.join(data.join(scores))
    assert scores.join(data.join(scores), columns=["n"]).schema.names == ["score", "n"]
    with pytest.raises(UsageError, match="has no column 'x'"):
        data.join(scores, columns=["x"])
    with pytest.raises(UsageError, match=r"takes a Dataset from shardfmt\.open"):
        data.join("scores")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("only_selected", [False, True])
def test_joined_columns_are_packed_beside_the_tokens(data, tmp_path, only_selected):
    view = data.select(range(5, 200, 9))
    added = (
        {"__id__": each["__id__"], "labels": np.where(ids % 2, -100, ids), "weight": ids / 2}
        for each in (view if only_selected else data)
        for ids in [each["input_ids"]]
    )
    view = view.join(write(tmp_path / "added", added))
    batches = list(loader(view, batch_size=2, layout=Pack(4096), shuffle=True))
    assert all(torch.equal((each["weight"] * 2).long(), each["input_ids"]) for each in batches)
    labels = torch.cat([batch["labels"].flatten() for batch in batches])
    expected = [t for sample in view for t in sample["input_ids"][1:].tolist() if t % 2 == 0]
    assert sorted(labels[labels >= 0].tolist()) == sorted(expected)


def test_large_lists_for_just_the_selected_samples_are_packed_too(tmp_path):
    data = write(tmp_path / "data", ({"input_ids": np.arange(12_000 + n)} for n in range(5)))
    view = data.select([1, 3])
    added = ({"__id__": each["__id__"], "weight": each["input_ids"] / 2} for each in view)
    view = view.join(write(tmp_path / "added", added))
    assert view._reader.large_columns == {"weight"}
    (batch,) = loader(view, batch_size=1, layout=Pack(24_004))
    assert torch.equal((batch["weight"] * 2).long(), batch["input_ids"])


def test_tokens_of_just_the_selected_samples_must_come_first_in_a_join(data, scores, tmp_path):
    tokens, view = write(tmp_path / "tokens", data[:3]), scores.select(range(3))
    with pytest.raises(UsageError, match="Join the two the other way round"):
        StreamingDataset(view.join(tokens), batch_size=1, layout=Pad())
    (batch,) = loader(tokens.join(view), batch_size=3, layout=Pad(), columns=["input_ids", "score"])
    assert batch["score"].tolist() == pytest.approx([0, 1 / COUNT, 2 / COUNT])


def test_a_join_has_the_pad_and_end_tokens_of_the_tokens_that_it_adds(tmp_path):
    records = pa.table({"text": ["a", "bcd"], "n": [1, 2]})
    tokens = shardfmt.convert(records, tmp_path / "tokens", tokenizer="bytes")
    other = write(tmp_path / "other", ({"__id__": each["__id__"], "x": 1} for each in tokens))
    batches = [
        list(loader(each, batch_size=2, layout=Pad())) for each in (tokens, other.join(tokens))
    ]
    assert plain(batches[0]) == plain(batches[1]) and batches[0][0]["input_ids"][0, -1] > 255
    assert other.join(tokens, columns=["n"])._reader.manifest.tokenizer is None


def test_a_budget_and_a_second_column_of_tokens_may_be_joined(data, tmp_path):
    added = (
        {"__id__": each["__id__"], "seconds": 1.0 + each["n"] % 5, "title_ids": [each["n"] + 1] * 2}
        for each in data
    )
    view = data.join(write(tmp_path / "added", added)).select(range(0, COUNT, 7))
    budget = shardfmt.Budget(10, column="seconds")
    batches = list(loader(view, batch_size=budget, columns=["n"], shuffle=True))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == indices(view)
    assert max(int((1 + batch["n"] % 5).sum()) for batch in batches) <= 10
    layout = Pad(column=["input_ids", "title_ids"], with_index=True)
    (batch,) = loader(view, batch_size=len(view), layout=layout, shuffle=True)
    assert batch["title_input_ids"][:, 0].tolist() == (batch["__index__"] + 1).tolist()


def test_a_join_keeps_the_order_of_the_dataset_that_leads(data, scores, monkeypatch):
    def order(source, **options):
        options |= {"batch_size": 1, "shuffle": True, "window_size": 100_000}
        return [plain(row["__index__"]) for row in StreamingDataset(source, **options)]

    padded = {"layout": Pad(4, overlong="truncate", with_index=True)}
    assert order(data.join(scores)) == order(data) != order(scores) == order(scores.join(data))
    assert order(scores.join(data), **padded) == order(data, **padded)
    monkeypatch.setattr(join, "_BURSTING_BYTES", 100_000)
    assert order(scores.join(data)) == order(data)


def test_damage_in_a_joined_dataset_names_its_file(data, folder, tmp_path):
    copy = shutil.copytree(folder / "scores", tmp_path / "scores")
    view = data.join(shardfmt.open(copy))
    (file,) = (copy / "shards").iterdir()
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    file.write_bytes(damaged)
    with pytest.raises(shardfmt.DamageError, match=file.name):
        list(StreamingDataset(view, batch_size=1))
    assert len(list(StreamingDataset(view, batch_size=1, columns=["n"]))) == COUNT
