import bz2
import gzip
import json
import lzma

import pytest
import zstandard

import shardfmt
from shardfmt import InputError
from shardfmt.converters.source import File
from tests.converters.reading import places, read, saved, set_aside
from tests.support import plain, public_files, python, user_columns, write_jsonl

RECORDS = [{"text": "caf\u00e9 \u2028 \U0001f600", "n": 1}, {"text": "two\nlines", "n": 2}]
TEXT = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

SAVED_AS = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "no last newline": TEXT.encode()[:-1],
    "blank lines": ("\n" + TEXT.replace("\n", "\n \r\n")).encode(),
    "utf-8 mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode()[:9]) + gzip.compress(TEXT.encode()[9:]),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zstd": zstandard.compress(TEXT.encode()[:9]) + zstandard.compress(TEXT.encode()[9:]),
}


def converted(tmp_path, data, **options):
    (tmp_path / "a.jsonl").write_bytes(data)
    return shardfmt.convert(tmp_path / "a.jsonl", tmp_path / "out", workers=1, **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_however_a_file_was_saved_it_gives_the_same_records(tmp_path, form):
    assert user_columns(converted(tmp_path, SAVED_AS[form])) == RECORDS


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zstd", "utf-16"])
def test_a_cut_file_is_refused(tmp_path, form):
    with pytest.raises(InputError, match=r"a\.jsonl cannot be read to its end"):
        converted(tmp_path, SAVED_AS[form][:-5])


@pytest.mark.parametrize("unit", range(1, 40, 3))
def test_a_file_cut_anywhere_gives_each_line_once(tmp_path, monkeypatch, unit):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", unit)
    monkeypatch.setattr("shardfmt.converters.files.lines.READ_SIZE", 7)
    assert user_columns(converted(tmp_path, SAVED_AS["blank lines"] * 2)) == RECORDS * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "this is not JSON"),
        (b'{"a": 1} {"a": 2}', "this is not JSON"),
        (b"[1]", "this is an array"),
        (b"null", "this is null"),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (b'{"n": ' + b"1" * 5000 + b"}", "too many digits"),
        (b'{"n": ' + b"[" * 300 + b"]" * 300 + b"}", "nests more than 200"),
        (b'{"n": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nests more than 200"),
        (b'{"n": 1}', "'text' is missing or null"),
        (b'{"text": 5}', "'text' is of type int"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
    ],
    ids=lambda value: str(value[:20]),
)
@pytest.mark.parametrize("unit", [500, 10**7])
def test_a_bad_line_stops_the_run_with_its_file_and_number(
    tmp_path, monkeypatch, line, message, unit
):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", unit)
    monkeypatch.setattr("shardfmt.converters.files.lines.READ_SIZE", 200)
    good = b'{"text": "fine"}\n\n' * 40
    with pytest.raises(InputError, match=rf"a\.jsonl, line 81: .*{message}"):
        converted(tmp_path, good + line + b"\n" + good, tokenizer="bytes")
    with pytest.raises(shardfmt.StorageError):
        shardfmt.open(tmp_path / "out")


def test_numbers_beyond_the_standard_are_kept(tmp_path):
    data = converted(tmp_path, b'{"x": NaN, "y": -Infinity, "n": 18446744073709551617}\n')
    assert plain(user_columns(data)) == [{"x": "NaN", "y": float("-inf"), "n": 2**64 + 1}]


def test_types_come_from_all_the_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 10**6)
    records = [{"a": None, "t": [], "v": 1}] * 100_000 + [{"a": "x", "t": [{"id": 1}], "v": "1"}]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    assert user_columns(shardfmt.convert(source, tmp_path / "out", workers=1)) == records


def test_a_huge_line_between_two_short_ones_gives_three_samples(tmp_path):
    records = [{"text": "a"}, {"text": "b" * 20_000_000}, {"text": "c"}]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    assert user_columns(shardfmt.convert(source, tmp_path / "out", workers=1)) == records


def test_an_empty_file_gives_an_empty_dataset(tmp_path):
    assert len(converted(tmp_path, b"", tokenizer="bytes")) == 0


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("path", public_files("training/*.jsonl"))
def test_public_files_read_back(tmp_path, path):
    expected = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert without_nulls(user_columns(shardfmt.convert(path, tmp_path))) == without_nulls(expected)


@pytest.mark.parametrize("pieces", [1, 4])
def test_bad_lines_are_set_aside_with_their_places(tmp_path, pieces):
    bad = [b"{oops", b"[1]", b'{"a": "\xe9"}', b'{"a": ' + b"[" * 300 + b"]" * 300 + b"}"]
    lines = [line for n, each in enumerate(bad) for line in (each, b"", b'{"n": %d}' % n)]
    path = saved(tmp_path / "a.jsonl", b"\n".join(lines))
    assert read(path, pieces, skip_bad_rows=True) == [{"n": n} for n in range(4)]
    assert places(path, pieces, skip_bad_rows=True) == [f"line {n}" for n in (3, 6, 9, 12)]
    assert set_aside(path, pieces) == [
        (f"line {3 * n + 1}", line.decode(errors="backslashreplace")) for n, line in enumerate(bad)
    ]


def test_a_piece_counts_the_lines_before_it_once_and_only_so_far(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.jsonl", '{"n": 1}\n{broken\n' * 300)
    monkeypatch.setattr("shardfmt.converters.files.lines._MOST_COUNTED", 2000)
    opened, original = [], File.open
    monkeypatch.setattr(File, "open", lambda file: opened.append(file) or original(file))
    found = [place for place, _ in set_aside(path, 3)]
    assert found[:200] == [f"line {n}" for n in range(2, 401, 2)]
    assert found[200:] == [f"line {n} after byte 3400" for n in range(2, 201, 2)]
    assert len(opened) == 4


def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        path = saved(tmp_path / "a.jsonl", gzip.compress('{"a": "\u20ac"}'.encode(encoding)))
        assert read(path, encoding="cp1252") == [{"a": "\u20ac"}]


@pytest.mark.parametrize(
    "files",
    [
        [[{"t": []}], [{"t": [{"id": 1}]}]],
        [[{"ner": [[0, 4, "P"]]}]],
        [[{"v": 1}], [{"v": "1"}]],
        [[{"n": 9007199254740993}, {"n": None}], [{"n": 2**64}]],
        [[{"n": 9007199254740993}], [{"n": 0.5}]],
        [[{"at": "2023-10-14T00:00:00"}]],
        [[{"b": True}, {"b": None}], [{"b": 1}]],
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["jsonl", "json"])
def test_values_that_other_libraries_change_are_kept(tmp_path, files, form):
    for number, records in enumerate(files):
        text = json.dumps(records) if form == "json" else "\n".join(map(json.dumps, records))
        saved(tmp_path / f"in/{number}.{form}", text)
    data = shardfmt.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert repr(user_columns(data)) == repr([record for file in files for record in file])


def test_converting_does_not_import_pandas(tmp_path):
    """Arrow imports it on first meeting a Python value, at the cost of 20 MB of records."""
    record = {"text": "a", "n": 1, "x": 0.5, "ok": True, "list": [{"a": None}, {"a": "b"}]}
    source = write_jsonl(tmp_path / "a.jsonl", [record, {}])
    script = "import shardfmt, sys; shardfmt.convert(*sys.argv[1:]); print('pandas' in sys.modules)"
    assert python("-c", script, source, tmp_path / "out").stdout == "False\n"
