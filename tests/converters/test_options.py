import json
import random

import numpy as np
import pyarrow as pa
import pytest

import shardfmt
from shardfmt import InputError, UsageError
from tests.support import cli, contents, plain, user_columns, write_jsonl


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 4000)


def ids(data):
    return [sample["__id__"] for sample in data]


def set_aside(folder):
    (file,) = folder.glob("*.bad-rows.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_filter_map_and_columns_apply_in_turn_and_keep_the_sources_ids(tmp_path):
    vectors = pa.array([[n, 0.5] for n in range(6)], pa.list_(pa.float32(), 2))
    table = pa.table({"n": range(6), "v": vectors, "note": ["x"] * 6})
    data = shardfmt.convert(
        table,
        tmp_path / "out",
        filter=lambda record: record["n"] % 2,
        map=lambda record: record | {"text": "a" * record["n"]},
        columns=["v"],
        tokenizer="bytes",
    )
    assert plain(user_columns(data)) == [
        {"v": [n, 0.5], "input_ids": [97] * n + [256]} for n in (1, 3, 5)
    ]
    assert data.schema.field("v").type == vectors.type
    assert ids(data) == ids(shardfmt.convert(table, tmp_path / "plain"))[1::2]
    assert len(shardfmt.convert(table, tmp_path / "none", filter=lambda _: False, map=dict)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"map": lambda r: {"m": 1 / r["n"]}},
            r"line 2: map raised ZeroDivisionError.*options\.py",
        ),
        ({"filter": lambda r: r["m"]}, "line 1: filter raised KeyError"),
        ({"map": lambda r: None}, "line 1: after map, the record is of type NoneType"),
        ({"columns": ["m"]}, "No record has the column 'm'. Choose from 'n'"),
        ({"schema": {"n": "int8"}}, "line 3: 'n' holds 300, which does not fit int8"),
        ({"schema": pa.schema([pa.field("m", "int8", False)])}, "line 1: 'm' is missing or null"),
        ({"tokenizer": "bytes", "skip_bad_rows": True}, "Every row is bad.*line 1: 'text' is miss"),
    ],
)
def test_a_fault_names_its_place_and_nothing_is_committed(tmp_path, options, message):
    source = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}, {"n": 0}, {"n": 300}])
    with pytest.raises(InputError, match=message):
        shardfmt.convert(source, tmp_path / "out", **options)
    assert not (tmp_path / "out/versions").exists()


@pytest.mark.parametrize(
    "options",
    [{"validation": 1}, {"map": "f"}, {"schema": {"n": "whole"}}, {"schema": []}, {"executor": 2}],
    ids=str,
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        shardfmt.convert(pa.table({"n": [1]}), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_schema_types_text_mixed_values_absent_columns_and_tokens(tmp_path):
    records = [{"text": "a", "n": "07", "v": [1, 2]}, {"text": "b", "n": 8, "v": [0.5, 3]}]
    schema = {"n": "int16", "v": "list<float16>[2]", "later": "string", "input_ids": "list<int32>"}
    source = write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.warns(UserWarning, match="schema's column 'later', so .* have 'n', 'text', 'v'"):
        data = shardfmt.convert(source, tmp_path / "out", schema=schema, tokenizer="bytes")
    assert dict(zip(data.schema.names, data.schema.types, strict=True)) == {
        "n": pa.int16(),
        "v": pa.list_(pa.float16(), 2),
        "later": pa.string(),
        "input_ids": pa.list_(pa.int32()),
    }
    assert data.column("n").tolist() == [7, 8]


def test_choosing_columns_leaves_a_chat_its_system_prompt(tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    table = pa.table({"n": [1], "system": ["Be brief."], "turns": [turns]})
    chats = {"tokenizer": "bytes", "chat_field": "turns", "chat_template": "chatml"}
    for column in ("n", "system"):
        data = shardfmt.convert(table, tmp_path / column, columns=[column], **chats)
        assert data.schema.names == [column, "input_ids", "__loss_mask__"]
        assert bytes(data[0]["input_ids"].tolist()).startswith(b"<|im_start|>system\nBe brief.")


def test_id_fields_overrule_carried_ids_that_pass_through_map(tmp_path):
    table = pa.table({"__id__": ["a" * 32, "b" * 32], "text": ["same"] * 2})
    options = {"id_fields": ["text"], "deduplicate": True}
    [expected] = ids(shardfmt.convert(table, tmp_path / "plain", **options))
    assert ids(shardfmt.convert(table, tmp_path / "mapped", map=dict, **options)) == [expected]


def test_the_validation_split_is_stable_as_the_data_and_the_share_grow(tmp_path):
    def held_out(count, share, **more):
        table = pa.table({"n": range(count), **more})
        made = shardfmt.convert(table, tmp_path / f"{count}-{share}-{len(more)}", validation=share)
        train, validation = (made[name].column("n").tolist() for name in ("train", "validation"))
        assert sorted(train + validation) == list(range(count)) and train == sorted(train)
        return validation

    first = held_out(2000, 0.1)
    assert 150 < len(first) < 250 and first[:5] == [26, 29, 70, 89, 102]  # Frozen.
    assert [n for n in held_out(4000, 0.1) if n < 2000] == first
    assert set(first) < set(held_out(2000, 0.2))
    assert 150 < len(held_out(2000, 0.1, __id__=[f"{n:032x}" for n in range(2000)])) < 250


def test_the_first_of_equal_ids_stays_for_any_workers(tmp_path, small_units, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.dedupe._BYTES_A_TASK", 70_000)
    draw = random.Random(0)
    records = [{"key": draw.randrange(400), "n": n, "text": "ab" * (n % 9)} for n in range(900)]
    records += records[:150]
    firsts = sorted({r["key"]: r["n"] for r in reversed(records)}.values())
    source = write_jsonl(tmp_path / "a.jsonl", records)
    options = {"id_fields": ["key"], "deduplicate": True, "tokenizer": "bytes", "validation": 0.3}
    for workers in (1, 2):
        made = shardfmt.convert(source, tmp_path / str(workers), workers=workers, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    samples = sorted((s for data in made.values() for s in data), key=lambda s: s["n"])
    assert [s["n"] for s in samples] == firsts
    assert all(len(s["input_ids"]) == 2 * (s["n"] % 9) + 1 for s in samples)
    for split in made:
        assert shardfmt.gc(tmp_path / "1", split=split, grace_hours=0)["files"] == []


def test_bad_rows_of_every_step_are_set_aside_with_their_places(tmp_path, small_units):
    faults = {
        0: ("{", "not JSON"),
        1: ('{"text": "a"}', "id fields"),
        2: ('{"text": "boom", "n": 1}', "map raised"),
        3: ('{"text": 5, "n": 1}', "needs text"),
    }
    lines = [faults.get(n % 7, [json.dumps({"text": "ok", "n": n})])[0] for n in range(700)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    calls = []

    def change(record):
        calls.append(record)
        assert record["text"] != "boom"
        return record

    options = {"id_fields": ["n"], "map": change, "tokenizer": "bytes", "workers": 1}
    for _ in range(2):
        with pytest.warns(UserWarning, match="400 bad rows were set aside in"):
            data = shardfmt.convert(
                tmp_path / "a.jsonl", tmp_path / "out", skip_bad_rows=True, **options
            )
    assert data.column("n").tolist() == [n for n in range(700) if n % 7 > 3]
    assert len(calls) == 500
    rows = {int(row["place"].rpartition(" ")[2]) - 1: row for row in set_aside(tmp_path / "out")}
    assert sorted(rows) == [n for n in range(700) if n % 7 < 4]
    assert all(faults[n % 7][1] in row["reason"] for n, row in rows.items())
    assert rows[0]["text"] == "{" and json.loads(rows[2]["text"]) == {"text": "boom", "n": 1}

    assert shardfmt.gc(tmp_path / "out")["files"] == []
    shardfmt.convert(pa.table({"n": [1]}), tmp_path / "out", overwrite=True)
    assert not list(tmp_path.glob("out/*.jsonl"))


def test_many_bad_rows_do_not_cost_their_square(tmp_path, monkeypatch):
    from shardfmt.converters.run import steps

    tried, with_ids = [], steps.with_ids
    monkeypatch.setattr(steps, "with_ids", lambda r, f: tried.append(len(r)) or with_ids(r, f))
    table = pa.table({"n": [None if n % 2 else n for n in range(1024)]})
    with pytest.warns(UserWarning, match="512 bad rows"):
        shardfmt.convert(table, tmp_path / "out", id_fields=["n"], skip_bad_rows=True)
    assert sum(tried) < 1024 * 12


def test_the_command_takes_every_option(tmp_path):
    (tmp_path / "f.py").write_text(
        "def small(r): return r['n'] < 90\ndef twice(r): return r | {'m': 2 * r['n']}"
    )
    write_jsonl(tmp_path / "a.jsonl", [{"n": n % 100, "x": 1} for n in range(150)])
    flags = "--filter f.py:small --map f.py:twice --columns m --schema m=float32 --validation 0.2"
    result = cli("convert", "a.jsonl", "-o", "out", "--deduplicate", *flags.split(), cwd=tmp_path)
    assert "without 10 filtered records" in result.stdout and "duplicates" in result.stdout
    splits = [shardfmt.open(tmp_path / "out", split=name) for name in ("train", "validation")]
    values = np.concatenate([data.column("m") for data in splits])
    assert sorted(values) == list(range(0, 180, 2)) and values.dtype == np.float32
    assert splits[0].schema.names == ["m"]


def test_an_empty_cell_is_null_under_a_type_that_is_parsed_from_text(tmp_path):
    (source := tmp_path / "a.csv").write_text("n,day,note\n1,2020-01-02,\n,,x\n")
    schema = {"n": "int32", "day": "date32", "note": "string"}
    data = shardfmt.convert(source, tmp_path / "out", schema=schema)
    assert [(s["n"], s["day"] is None, s["note"]) for s in data] == [
        (1, False, ""),
        (None, True, "x"),
    ]
    with pytest.raises(InputError, match="line 3: 'n' is missing or null"):
        shardfmt.convert(source, tmp_path / "no", schema=pa.schema([pa.field("n", "int8", False)]))


@pytest.mark.parametrize(
    ("good", "stored", "bad", "kind"),
    [
        (float("inf"), float("inf"), 70000.0, pa.float16()),
        (" 1.5 ", 1.5, "1e40", pa.float32()),
        (" -7", -7, "0xFFFFFFFF", pa.int32()),
        (1, True, 2, pa.bool_()),
        ({"a": 1}, {"a": 1}, {"a": 1, "b": 2}, pa.struct({"a": pa.int8()})),
    ],
)
def test_a_value_that_a_schema_would_change_is_bad_at_any_depth(tmp_path, good, stored, bad, kind):
    nestings = [
        (lambda v: v, kind),
        (lambda v: [{"x": v}], pa.list_(pa.struct({"x": kind}))),
        (lambda v: {"x": [v]}, pa.struct({"x": pa.list_(kind, 1)})),
    ]
    for number, (nest, whole) in enumerate(nestings):
        table, out = pa.table({"v": [nest(good), None, nest(bad)]}), tmp_path / str(number)
        with pytest.warns(UserWarning, match="1 bad row"):
            data = shardfmt.convert(table, out, schema={"v": whole}, skip_bad_rows=True)
        assert data.to_arrow()["v"].to_pylist() == [nest(stored), None]


def test_overwriting_names_the_splits_that_it_would_leave_behind(tmp_path):
    table = pa.table({"n": range(20)})
    shardfmt.convert(table, tmp_path / "test")
    for _ in range(2):
        shardfmt.convert(table, tmp_path, validation=0.3, overwrite=True)
    for source, left in [({"train": table}, "'validation'"), (table, "'train', 'validation'")]:
        with pytest.raises(shardfmt.StorageError, match=rf"leave behind: {left}\."):
            shardfmt.convert(source, tmp_path, overwrite=True)
    shardfmt.convert(table[:1], tmp_path / "validation", overwrite=True)
    assert len(shardfmt.convert({"train": table}, tmp_path, overwrite=True)["train"]) == 20
    assert [len(shardfmt.open(tmp_path, split=s)) for s in ("validation", "test")] == [1, 20]


def test_a_function_that_keeps_state_gets_a_warning(tmp_path):
    seen = set()

    class First:
        def __init__(self):
            self.seen = set()

        def __call__(self, record):
            return record["n"] not in self.seen and not self.seen.add(record["n"])

    def first(record, known=set()):  # noqa: B006
        return record["n"] not in known and not known.add(record["n"])

    for number, keep in enumerate([lambda r: r["n"] in seen or seen.add(r["n"]), First(), first]):
        with pytest.warns(UserWarning, match="filter function keeps state in .*deduplicate"):
            shardfmt.convert(pa.table({"n": [1]}), tmp_path / str(number), filter=keep)


@pytest.mark.parametrize("name", ["__id__", "__index__"])
def test_a_sources_own_column_of_a_reserved_name_can_be_left_out_or_renamed(tmp_path, name):
    table = pa.table({"text": ["a", "a", "b"], name: [41, 42, None]})
    with pytest.raises(InputError, match=r"reserved.*--map.*--columns"):
        shardfmt.convert(table, tmp_path / "refused")
    ways = [
        ({"columns": ["text"]}, {"text": "a"}),
        ({"columns": ["text"], "map": dict}, {"text": "a"}),
        ({"map": lambda r: {"text": r["text"], "key": r.get(name)}}, {"text": "a", "key": 41}),
    ]
    found = []
    for number, (options, first) in enumerate(ways):
        data = shardfmt.convert(table, tmp_path / str(number), **options)
        assert user_columns(data)[0] == first
        found.append(ids(data))
    assert found[0] == found[1] == found[2] and len(set(found[0])) == 3
    assert found[0][2] == ids(shardfmt.convert(pa.table({"text": ["b"]}), tmp_path / "plain"))[0]
