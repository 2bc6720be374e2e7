import bz2
import gzip
import json
import lzma

import pytest
import zstandard

import shardfmt
from shardfmt import InputError
from tests.support import plain, public_files, user_columns, write_jsonl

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
    monkeypatch.setattr("shardfmt.converters.units._SMALLEST_UNIT", unit)
    monkeypatch.setattr("shardfmt.converters.jsonl._READ_SIZE", 7)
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
    monkeypatch.setattr("shardfmt.converters.units._SMALLEST_UNIT", unit)
    monkeypatch.setattr("shardfmt.converters.jsonl._READ_SIZE", 200)
    good = b'{"text": "fine"}\n\n' * 40
    with pytest.raises(InputError, match=rf"a\.jsonl, line 81: .*{message}"):
        converted(tmp_path, good + line + b"\n" + good, tokenizer="bytes")
    with pytest.raises(shardfmt.StorageError):
        shardfmt.open(tmp_path / "out")


def test_numbers_beyond_the_standard_are_kept(tmp_path):
    data = converted(tmp_path, b'{"x": NaN, "y": -Infinity, "n": 18446744073709551617}\n')
    assert plain(user_columns(data)) == [{"x": "NaN", "y": float("-inf"), "n": 2**64 + 1}]


def test_types_come_from_all_the_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.units._SMALLEST_UNIT", 10**6)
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
