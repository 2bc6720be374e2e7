import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shardfmt
from shardfmt import InputError
from tests.converters.reading import places, read, saved, set_aside
from tests.support import public_files, user_columns, write_jsonl

TRICKY = st.text('\\"[]{},: \n\u00e9', max_size=8)
RECORDS = st.lists(
    st.fixed_dictionaries({"a": TRICKY, "b": st.lists(st.fixed_dictionaries({"c": TRICKY}))}),
    max_size=4,
)


@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(RECORDS, st.sampled_from([None, 1]), st.integers(4, 40), st.booleans())
def test_a_document_read_in_any_blocks_gives_its_records(
    tmp_path, monkeypatch, records, indent, block, is_array
):
    monkeypatch.setattr("shardfmt.converters.files.lines.READ_SIZE", block)
    values = [records] if is_array else records
    text = "\n" + "".join(json.dumps(v, indent=indent, ensure_ascii=False) for v in values) + "\n"
    assert read(saved(tmp_path / "a.json", text), format="json") == records


@pytest.mark.parametrize(
    "text",
    [
        '[{"n":1},{"n":2}]',
        '\ufeff \r\n[\r\n  {\r\n "n": 1\r\n },\r\n {"n": 2}\r\n]\r\n',
        '[{"n": 1}, {"n": 2},\n]',
        '{\n  "n": 1\n}\n{\n  "n": 2\n}\n',
        '{"n": 1}\n{"n": 2}\n',
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a"])
def test_every_layout_gives_the_same_records_under_any_name(tmp_path, text, name):
    assert read(saved(tmp_path / name, text)) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("block", [4, 10**6])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"n": 1},\n\n{"n": oops}]', "line 4, record 2: this is not JSON"),
        ('[{"n": 1},\n"text"]', "line 2, record 2: this is a string"),
        ('[{"n": 1},,{"n": 2}]', "line 1, record 2: this is not JSON"),
        ('[{"n": 1}\n{"n": 2}]', "line 1, record 1: this is not JSON"),
        ('[{"n": 1},\n{"n": 2}', "line 2: the file ends inside"),
        ('[{"n": 1},\n{"n": "cut', "line 2: the file ends inside.*Unterminated string"),
        ("[", "line 1: the file ends inside"),
        ('{\n"n": 1}\n{\n"n":', "line 3: the file ends inside"),
        ('[{"n": 1}}', "line 1: .*closes nothing"),
        ('[{"role": "user"}]\n[{"role": "user"}]', "line 2: more follows the end of the array"),
        ('// note\n[{"n": 1}]', "line 1: .*no comments"),
    ],
)
def test_a_faulty_document_is_refused_with_the_place(tmp_path, monkeypatch, text, message, block):
    monkeypatch.setattr("shardfmt.converters.files.lines.READ_SIZE", block)
    with pytest.raises(InputError, match=rf"a\.json, {message}"):
        read(saved(tmp_path / "a.json", text))


def test_bad_items_are_set_aside(tmp_path):
    path = saved(tmp_path / "a.json", '[\n{"n": 1},\n{"n": oops},\n5,\n{"n": NaN}]')
    assert repr(read(path, skip_bad_rows=True)) == "[{'n': 1.0}, {'n': nan}]"
    assert places(path, skip_bad_rows=True) == ["line 2, record 1", "line 5, record 4"]
    assert set_aside(path) == [("line 3, record 2", '{"n": oops}'), ("line 4, record 3", "5")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "advice"),
    [
        ({"v": 1, "tags": ["a"], "data": [{"n": n} for n in range(100)]}, "the items of 'data'"),
        ({f"id{n}": {"n": n} for n in range(100)}, "its values are the records"),
        ({key: {str(n): n for n in range(100)} for key in "ab"}, "it holds columns from pandas"),
    ],
)
def test_an_object_around_the_records_gets_a_warning(tmp_path, indent, document, advice):
    with pytest.warns(UserWarning, match=f"gives one sample. If {advice}"):
        assert read(saved(tmp_path / "a.json", json.dumps(document, indent=indent))) == [document]


@pytest.mark.parametrize("path", [*public_files("training/*.json"), *public_files("csv/*.json")])
def test_public_files_give_what_their_jsonl_gives(tmp_path, path):
    records = json.loads(path.read_bytes())
    data = shardfmt.convert(path, tmp_path / "a", workers=1)
    clean = shardfmt.convert(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "b", workers=1)
    assert user_columns(data) == records
    assert data.fingerprint == clean.fingerprint
