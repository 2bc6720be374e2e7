import io
import json
import os
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import InputError
from tests.converters.reading import COMPRESS, read, saved, sources, tar_of
from tests.support import user_columns

RECORDS = [{"__key__": "a", "txt": "one"}, {"__key__": "b", "txt": "two"}]
TABLE = pa.Table.from_pylist(RECORDS)


def columnar(write):
    buffer = io.BytesIO()
    with write(buffer, TABLE.schema) as writer:
        writer.write_table(TABLE)
    return buffer.getvalue()


FILES = {
    "jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "json": json.dumps(RECORDS, indent=2).encode(),
    "csv": b"__key__,txt\na,one\nb,two\n",
    "tsv": b"__key__\ttxt\na\tone\nb\ttwo\n",
    "tar": tar_of([("a.txt", b"one"), ("b.txt", b"two")]),
    "parquet": columnar(pq.ParquetWriter),
    "arrow": columnar(pa.ipc.new_file),
    "arrows": columnar(pa.ipc.new_stream),
}


@pytest.mark.filterwarnings("ignore:.*is read as a table")
@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("compression", [None, *COMPRESS])
def test_content_decides_whatever_the_ending(tmp_path, form, compression):
    data = COMPRESS.get(compression, bytes)(FILES[form])
    for name in ["a", "a.dat", "a.txt", "a.gz", *(f"a.{ending}" for ending in FILES)]:
        assert read(saved(tmp_path / name, data), 2) == RECORDS, name


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("compression", COMPRESS)
def test_a_cut_compressed_file_is_refused(tmp_path, form, compression):
    path = saved(tmp_path / f"a.{form}.{compression}", COMPRESS[compression](FILES[form])[:-4])
    with pytest.raises(InputError, match=f"{path.name} cannot be read to its end"):
        read(path)


@pytest.mark.parametrize(
    ("compression", "padding"), [*((each, 0) for each in COMPRESS), ("xz", 4), ("xz", 20_000)]
)
def test_every_stream_of_a_compressed_file_is_read(tmp_path, compression, padding):
    stream = COMPRESS[compression](FILES["jsonl"] + b"\n") + bytes(padding)
    assert read(saved(tmp_path / "a", stream * 3)) == RECORDS * 3


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("place", [0, 30])
def test_damage_in_a_later_stream_is_not_taken_for_the_end(tmp_path, compression, place):
    stream = COMPRESS[compression](FILES["jsonl"] + b"\n")
    damaged = stream[:place] + stream[place + 1 :]
    with pytest.raises(InputError, match="cannot be read to its end"):
        read(saved(tmp_path / "a", stream + damaged))


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, world\n",
        "[1] A note\n{braces} too\n",
        '{"a": 1} is JSON\nand this is not\n',
        "PAR1 is a gene\n",
        "BZh is no archive\n",
        "Go.\tVa !\nRun!\tCours !\n",
    ],
)
def test_prose_that_resembles_another_format_is_text(tmp_path, text):
    assert read(saved(tmp_path / "a.txt", text)) == [{"text": t} for t in text.splitlines()]


def test_a_table_under_a_text_ending_gets_a_warning_that_format_overrules(tmp_path):
    path = saved(tmp_path / "a.txt", "hello\tbonjour\ncat\tchat\n")
    with pytest.warns(UserWarning, match="is read as a table.*--format text"):
        assert read(path) == [{"hello": "cat", "bonjour": "chat"}]
    assert read(path, format="text") == [{"text": "hello\tbonjour"}, {"text": "cat\tchat"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.html", b"<html>\n<p>Hi</p>\n", "--format"),
        ("a.bin", bytes(range(256)), "is binary"),
        ("a.jsonl", b"not JSON\nat all\n", "line 1: this is not JSON"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("shard.00000.mds", bytes(99), "MDS is read by its folder"),
    ],
)
def test_what_is_no_data_is_refused_with_its_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(saved(tmp_path / name, data))


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (["a.jsonl", "README.txt", "labels.csv", "b.tar", "info.json"], {}, ["a.jsonl"]),
        (["a.json", "labels.csv", "notes.txt"], {}, ["a.json"]),
        (["a.tar", "b.tar", "labels.csv", "info.json"], {}, ["a.tar", "b.tar"]),
        (["a.csv", "b.tsv", "notes.txt", "info.json"], {}, ["a.csv", "b.tsv"]),
        (["a.txt", "README.txt", "LICENSE"], {}, ["a.txt"]),
        (["a.parquet", "a.tar"], {"format": "tar"}, ["a.tar"]),
    ],
)
def test_a_folder_gives_its_data_and_names_what_it_skips(tmp_path, names, options, chosen):
    for name in names:
        data = FILES.get(name.partition(".")[2], b"Prose.")
        saved(tmp_path / name, b'{\n  "about": "it"\n}' if name == "info.json" else data)
    with pytest.warns(UserWarning, match=f"'{min(set(names) - set(chosen))}'"):
        found = sources(tmp_path, **options)
    assert [os.path.basename(source.split(1)[0].name) for source in found] == chosen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("copy", ["a.1.jsonl.gz", "a.1.parquet"])
@pytest.mark.parametrize("glob", ["", "*"])
def test_a_file_beside_its_likely_copy_gets_a_warning(tmp_path, copy, glob):
    for name in ("a.1.jsonl", "a.2.jsonl", "b/a.1.jsonl"):
        saved(tmp_path / name, FILES["jsonl"])
    assert len(sources(tmp_path)) == 3
    saved(tmp_path / copy, FILES["jsonl"])
    with pytest.warns(UserWarning, match=rf"a\.1\.jsonl and .*{copy} are both converted"):
        sources(tmp_path / glob)


def test_metadata_among_json_files_does_not_become_a_sample_unasked(tmp_path):
    for name in "ab":
        saved(tmp_path / f"{name}.json", json.dumps({"name": name}, indent=1))
    assert read(tmp_path) == [{"name": "a"}, {"name": "b"}]
    saved(tmp_path / "b.json", FILES["json"])
    with pytest.raises(InputError, match=r"a\.json is one JSON object, unlike"):
        read(tmp_path)
    assert len(read(tmp_path, format="json")) == 3


def test_standard_input_is_converted_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "temporary").mkdir()
    subprocess.run(
        [sys.executable, "-m", "shardfmt", "convert", "-", "--out", tmp_path / "out"],
        input=COMPRESS["gz"](FILES["csv"]),
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        check=True,
    )
    assert user_columns(shardfmt.open(tmp_path / "out")) == RECORDS
    assert not list((tmp_path / "temporary").iterdir())


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=saved, args=(tmp_path / "pipe", "a line\n"), daemon=True).start()
    assert read(tmp_path / "pipe") == [{"text": "a line"}]


def test_an_identity_changes_only_when_its_source_does(tmp_path, monkeypatch):
    def identities(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        found = sources([tmp_path / "a.txt", "-", pa.table({"t": [text]})])
        return [source.identity for source in found]

    os.utime(saved(tmp_path / "a.txt", "one"), ns=(0, 10**9))
    before = identities("one")
    assert identities("one") == before
    os.utime(saved(tmp_path / "a.txt", "two"), ns=(0, 2 * 10**9))
    assert not set(identities("two")) & set(before)
