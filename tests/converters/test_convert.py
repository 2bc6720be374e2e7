import os
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import InputError, UsageError
from tests.support import contents, python, user_columns, write_jsonl


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough for several units."""
    random = np.random.default_rng(0)
    records = ({"n": n, "text": random.bytes(random.integers(1, 900)).hex()} for n in range(22_000))
    return write_jsonl(tmp_path_factory.mktemp("large") / "large.jsonl", records)


def test_the_bytes_do_not_depend_on_the_workers(large, tmp_path):
    table = pa.table(
        {
            "text": [f"row {n}" * 100 if n % 9 else "" for n in range(15_000)],
            "flag": [True, None, False] * 5000,
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False)
    sources, done = [large, tmp_path / "a.parquet", table], []
    for workers in (1, 2, 3):
        out = tmp_path / str(workers)
        data = shardfmt.convert(
            sources, out, tokenizer="bytes", workers=workers, progress=lambda *p: done.append(p)
        )
        assert contents(out) == contents(tmp_path / "1")
        assert (
            done[0][0] == 0
            and done[-1][0] == done[-1][1]
            and done == sorted(done)
            and len(done) > 20
        )
        done.clear()
    assert data.to_arrow(columns=["n"])["n"].to_pylist() == [*range(22_000), *[None] * 30_000]


def test_an_error_in_a_worker_names_the_first_bad_line(large, tmp_path):
    lines = large.read_bytes().splitlines(keepends=True)
    lines[15_000] = lines[21_999] = b"oops\n"
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(InputError, match=r"a\.jsonl, line 15001: "):
        shardfmt.convert(tmp_path / "a.jsonl", tmp_path / "out", workers=3)


def test_a_script_needs_no_main_guard(large, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, shardfmt\nprint(len(shardfmt.convert(*sys.argv[1:], workers=2)))"
    )
    result = python(script, large, tmp_path / "out")
    assert (result.stdout, result.stderr) == ("22000\n", "")


def test_a_killed_conversion_does_not_open_and_a_rerun_equals_a_clean_run(large, tmp_path):
    out = tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "shardfmt",
        "convert",
        *[large] * 30,
        "--out",
        out,
        "--workers=2",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while not list(out.glob("shards/*")):
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGKILL)
        assert process.stdout.read() == b""  # It ends once the workers have gone too.
    with pytest.raises(shardfmt.StorageError, match="has not finished"):
        shardfmt.open(out)
    shardfmt.convert(large, out, workers=1)
    shardfmt.convert(large, tmp_path / "clean", workers=1)
    assert contents(out) == contents(tmp_path / "clean")


def test_folders_and_globs_are_read_in_sorted_order(tmp_path):
    folder = tmp_path / "in [1]"
    (folder / "sub").mkdir(parents=True)
    for name in ("sub/c.jsonl", "b.jsonl", "a.jsonl", ".hidden.jsonl", "_SUCCESS", "README.md"):
        write_jsonl(folder / name, [{"name": name}])
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"by their endings: 'README\.md'\. "):
            data = shardfmt.convert(folder, folder / "out", overwrite=True)
        assert [sample["name"] for sample in data] == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    data = shardfmt.convert(f"{tmp_path}/in*/**/[bc].jsonl", tmp_path / "out")
    assert user_columns(data) == [{"name": "b.jsonl"}, {"name": "sub/c.jsonl"}]


@pytest.mark.filterwarnings("ignore:1 bad row", "error:Skipped")
@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.jsonl"])
def test_datasets_that_lie_among_their_sources_are_not_read_as_more_of_them(tmp_path, pattern):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\nbad\n')
    for out in ("first", "first", "more/second", "more/third"):
        data = shardfmt.convert(tmp_path / pattern, tmp_path / out, skip_bad_rows=True, workers=1)
        assert user_columns(data) == [{"n": 1}]
    for datasets in ("more", "more/*"):
        with pytest.raises(InputError, match="is a shardfmt dataset already"):
            shardfmt.convert(tmp_path / datasets, tmp_path / "copy")


def test_linked_folders_are_read_too(tmp_path):
    for name in ("in", "elsewhere"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "a.jsonl", [{"name": name}])
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    data = shardfmt.convert(tmp_path / "in", tmp_path / "out")
    assert [sample["name"] for sample in data] == ["in", "elsewhere"]


def test_missing_sources_are_named_before_anything_is_written(tmp_path):
    (tmp_path / "empty").mkdir()
    for source, message in [("none*.jsonl", "no such file"), ("empty", "holds no files")]:
        with pytest.raises(InputError, match=message):
            shardfmt.convert(tmp_path / source, tmp_path / "out")
    with pytest.raises(UsageError, match=r"use shardfmt\.Writer"):
        shardfmt.convert([{"text": "a"}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_saved_hugging_face_dataset_gives_only_the_files_that_it_lists(tmp_path, recwarn):
    folder, table = tmp_path / "saved/train", pa.table({"n": [1, 2]})
    folder.mkdir(parents=True)
    for name in ("data-00000-of-00001", "data-00000-of-00002", "cache-0123"):
        with pa.ipc.new_stream(folder / f"{name}.arrow", table.schema) as writer:
            writer.write_table(table)
    (folder / "state.json").write_text(
        '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'
    )
    (folder / "dataset_info.json").write_text("{}")
    assert shardfmt.convert(folder.parent, tmp_path / "out").to_arrow().equals(table)
    assert not recwarn

    (folder.parent / "dataset_dict.json").write_text("{}")
    with pytest.raises(InputError, match="holds the splits 'train'"):
        shardfmt.convert(folder.parent, tmp_path / "other")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "seems to hold the splits 'test', 'train'"),
        (["lang=en/a.jsonl", "lang=de/a.jsonl"], "named by 'lang', which is not made a column"),
        (["a.jsonl"], "a.jsonl is empty"),
    ],
)
def test_a_folder_that_may_not_give_what_was_meant_gets_a_warning(tmp_path, names, message):
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / "in" / name, [{"n": 1}] * (len(names) - 1))
    with pytest.warns(UserWarning, match=message):
        shardfmt.convert(tmp_path / "in", tmp_path / "out")
