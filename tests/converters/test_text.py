import random
import re

import pytest

from shardfmt import InputError
from tests.converters.reading import places, read, saved, set_aside

TEXT = "One caf\u00e9,\n  two\u2028still \n\n \n[3] three\n"
UNITS = {
    "line": ["One caf\u00e9,", "  two\u2028still ", "[3] three"],
    "paragraph": ["One caf\u00e9,\n  two\u2028still ", "[3] three"],
}


def texts(path, pieces=1, **options):
    return [record["text"] for record in read(path, pieces, **options)]


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_line_ends_and_marks_do_not_change_the_samples(tmp_path, unit, end, encoding):
    for text in (TEXT, TEXT[:-1], TEXT + "\n\n"):
        path = saved(tmp_path / "a.txt", text.replace("\n", end).encode(encoding))
        assert texts(path, text_unit=unit) == UNITS[unit]


def test_a_whole_file_is_kept_exactly(tmp_path):
    saved(tmp_path / "a.md", "\ufeff# A\r\n\r\nb\n")
    saved(tmp_path / "b.py", '{"n": 1}\n')
    assert texts(tmp_path, format="text", text_unit="file") == ["# A\r\n\r\nb\n", '{"n": 1}\n']


@pytest.mark.parametrize("block", [1, 5, 1000])
@pytest.mark.parametrize("unit", UNITS)
def test_a_file_cut_anywhere_gives_each_sample_once(tmp_path, monkeypatch, unit, block):
    monkeypatch.setattr("shardfmt.converters.files.lines.READ_SIZE", block)
    lines = random.Random(block).choices(["", " ", "a", "bb", "a longer line"], k=60)
    path = saved(tmp_path / "a.txt", "\r\n".join(lines))
    text = "\n".join(line.strip() for line in lines)
    found = list(re.finditer(".+" if unit == "line" else ".+(\n.+)*", text))
    starts = [f"line {len(text[: match.start()].split(chr(10)))}" for match in found]
    for pieces in (1, 2, 9, 400):
        assert texts(path, pieces, text_unit=unit) == [match[0] for match in found]
        assert places(path, pieces, text_unit=unit) == starts


def test_a_line_that_is_not_utf8_is_named_or_set_aside(tmp_path):
    path = saved(tmp_path / "a.txt", b"fine\n\ncaf\xe9\n")
    with pytest.raises(InputError, match=r"a\.txt, line 3: byte 4 is not UTF-8.*--encoding"):
        read(path)
    assert set_aside(path) == [("line 3", "caf\\xe9")]
    assert texts(path, encoding="latin-1") == ["fine", "caf\u00e9"]
