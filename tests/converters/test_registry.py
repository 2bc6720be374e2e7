"""A format is one module and one line in the registry. This module is such a format."""

import gzip
import sys

import pytest

import shardfmt
from shardfmt.converters.export.export import export
from shardfmt.converters.files.lines import text_file
from shardfmt.converters.formats import REGISTRY
from shardfmt.converters.formats.format import Format
from shardfmt.converters.formats.records import ChunkMaker
from shardfmt.errors import RecordError
from tests.converters.reading import saved
from tests.support import user_columns

RECORDS = [{"key": "a", "value": "1"}, {"key": "b", "value": "2"}]
TEXT = "a=1\nb=2\n"


def parse_pair(line):
    key, equals, value = line.partition("=")
    if not equals:
        raise RecordError("it has no =.")
    return {"key": key, "value": value}


def read_pairs(lines):
    for block in lines.blocks():
        texts = block.decode().splitlines()
        place = lines.places(range(len(texts)), lines.passed)
        maker = ChunkMaker(place, texts.__getitem__, lines.skip_bad_rows, lines.done)
        yield from maker.parse(texts, parse_pair)


def write_pairs(export):
    rows = (row for block in export.blocks() for row in block.to_pylist())
    export.path.write_text("".join("{key}={value}\n".format(**row) for row in rows))


PAIRS = Format(
    lambda content, options: text_file(content, read_pairs, options.skip_bad_rows),
    endings=(".pairs",),
    is_text=True,
    recognises=lambda content, suggested: content.head().startswith(b"a="),
    write=write_pairs,
)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_format", sys.modules[__name__])
    monkeypatch.setitem(REGISTRY, "pairs", "toy_format:PAIRS")


def converted(source, tmp_path, **options):
    return shardfmt.convert(source, tmp_path / "out", workers=1, overwrite=True, **options)


def test_a_new_format_is_found_by_its_content_its_ending_its_folder_and_its_name(tmp_path):
    packed = gzip.compress(TEXT.encode("utf-16"))
    assert user_columns(converted(saved(tmp_path / "a.dat", packed), tmp_path)) == RECORDS
    path = saved(tmp_path / "in/a.pairs", "b=2\n")
    assert user_columns(converted(path, tmp_path)) == RECORDS[1:]
    assert user_columns(converted(path.parent, tmp_path)) == RECORDS[1:]
    path = saved(tmp_path / "a.txt", "b=2\n")
    assert user_columns(converted(path, tmp_path, format="pairs")) == RECORDS[1:]


def test_a_new_format_names_its_bad_rows_and_is_exported(tmp_path):
    path = saved(tmp_path / "a.pairs", "a=1\noops\nb=2\n")
    with pytest.raises(shardfmt.InputError, match=r"a\.pairs, line 2: it has no ="):
        converted(path, tmp_path)
    with pytest.warns(UserWarning, match="1 bad row"):
        data = converted(path, tmp_path, skip_bad_rows=True)
    export(data._reader, tmp_path / "b.pairs")
    assert (tmp_path / "b.pairs").read_text() == TEXT
