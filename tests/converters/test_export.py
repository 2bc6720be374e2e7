import datetime as dt
import json
import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import DamageError, ShardfmtError, StorageError, UsageError
from shardfmt.converters.export.export import export
from tests.converters.reading import MDS_PYTHON, mds_peer, needs_mds, saved
from tests.storage.conftest import s3, s3_port  # noqa: F401
from tests.support import ROOT, cli, contents, plain, public_files, user_columns, write

JSON_LIKE = [
    {
        "text": "caf\u00e9\n\u2028" * n,
        "maybe": [None, "a", "b"][n],
        "n": 2**53 + n,
        "x": [0.1, float("nan"), float("inf")][n],
        "flag": n == 1,
        "mixed": [1, "1", ["\ud83d", 2**70]][n],
        "tokens": np.arange(n + 1, dtype=np.uint16),
        "labels": list(range(n)),
        "matrix": np.full((n + 1, 2), 0.1, np.float32),
        "turns": [{"role": "user", "weights": np.ones((1, 1))}] * n,
    }
    for n in range(3)
]
BINARY = [r | {"image": b"\xff\n" * n, "price": Decimal("1.25")} for n, r in enumerate(JSON_LIKE)]
DATED = [record | {"at": dt.datetime(2024, 1, 2, 3)} for record in BINARY]


def values(data):
    return plain(user_columns(data))


def converted(source, tmp_path):
    return shardfmt.convert(source, tmp_path / "again", workers=1, overwrite=True)


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", JSON_LIKE, shard_size=1)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.parquet"]
)
def test_export_then_convert_gives_the_same_values(tmp_path, name):
    data = write(tmp_path / "data", DATED if name == "a.parquet" else JSON_LIKE, shard_size=1)
    export(data._reader, tmp_path / "new" / name, ids=True)
    assert os.listdir(tmp_path / "new") == [name]
    assert (tmp_path / "new" / name).read_bytes().startswith(b"{") == (name == "a.jsonl")
    again = converted(tmp_path / "new" / name, tmp_path)
    assert plain(list(again)) == plain(list(data))
    assert name != "a.parquet" or again.schema == data.schema


@pytest.mark.parametrize("path", [*public_files("arrow/*")])
def test_public_files_survive_each_format_or_are_refused_by_column(tmp_path, path):
    if "duplicate_fieldnames" in path.name:
        return
    data = shardfmt.convert(path, tmp_path / "data", workers=1)
    for name in ("a.parquet", "a.jsonl"):
        try:
            export(data._reader, tmp_path / name)
        except UsageError as error:
            assert "cannot keep" in str(error)
        else:
            assert repr(values(converted(tmp_path / name, tmp_path))) == repr(values(data))


def test_the_command_exports_chosen_columns(data, tmp_path):
    out = tmp_path / "a.pq"
    result = cli("export", tmp_path / "data", "--out", out, "--column", "n", "--ids")
    assert result.stdout == f"{out}: 3 samples\n"
    assert pq.read_table(out).to_pylist() == [{"n": s["n"], "__id__": s["__id__"]} for s in data]


@pytest.mark.parametrize(
    ("format", "column", "message"),
    [("jsonl", "image", "JSON cannot keep"), ("mds", "at", "MDS can keep only as a pickle")],
)
def test_values_that_a_format_would_change_are_refused(tmp_path, format, column, message):
    reader = write(tmp_path / "data", DATED)._reader
    with pytest.raises(UsageError, match=f"'{column}' holds .*{message}"):
        export(reader, tmp_path / "out", format=format, mds_python=sys.executable)
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    "values",
    [pa.array([[], []], pa.list_(pa.int8(), 0)), pa.array([0] * 9 + [2**62], pa.timestamp("s"))],
    ids=["vectors of no length", "a very late time"],
)
def test_a_column_that_parquet_would_not_give_back_is_refused(tmp_path, values):
    data = shardfmt.convert(pa.table({"v": values}), tmp_path / "data", workers=1)
    with pytest.raises(UsageError, match=r"'v' holds .*Parquet cannot keep"):
        export(data._reader, tmp_path / "a.parquet")


def test_nothing_is_replaced_unasked_or_by_half_an_export(data, tmp_path):
    out = saved(tmp_path / "new/a.jsonl", "precious")
    with pytest.raises(StorageError, match=r"exists already\. Pass --overwrite"):
        export(data._reader, out)
    with pytest.raises(StorageError, match=r"no part of an MDS dataset: .a\.jsonl"):
        export(data._reader, out.parent, format="mds", overwrite=True)
    with pytest.raises(StorageError, match="is not a file"):
        export(data._reader, out.parent, format="jsonl", overwrite=True)
    late = tmp_path / "new/late.jsonl"
    with pytest.raises(StorageError, match="exists already"):
        export(data._reader, late, progress=lambda *_: saved(late, "precious"))
    (tmp_path / "data" / data._reader.manifest.shards[-1].file).unlink()
    for path in (out, tmp_path / "new/b.parquet"):
        with pytest.raises(DamageError):
            export(data._reader, path, overwrite=True)
    assert contents(out.parent) == {"a.jsonl": b"precious", "late.jsonl": b"precious"}
    export(write(tmp_path / "other", [{"n": 1}])._reader, out, overwrite=True)
    assert out.read_text() == '{"n": 1}\n'


def test_a_missing_mds_library_is_named_and_leaves_nothing(data, tmp_path, monkeypatch):
    bare = saved(tmp_path / "data/python", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    for python, message in [(bare, "No module named.*\n.*--mds-python"), ("absent", "a program")]:
        with pytest.raises(ShardfmtError, match=message):
            export(data._reader, tmp_path / "out", format="mds", mds_python=str(python))
    assert os.listdir(tmp_path) == ["data"]


def test_a_file_is_exported_to_s3(s3, data, tmp_path):  # noqa: F811
    export(data._reader, s3.url("out/a.parquet"))
    with pytest.raises(StorageError, match="exists already"):
        export(data._reader, s3.url("out/a.parquet"))
    assert values(converted(s3.url("out"), tmp_path)) == values(data)


@needs_mds
def test_the_real_library_writes_and_reads_an_export(tmp_path):
    data, out = write(tmp_path / "data", BINARY, shard_size=1), tmp_path / "out"
    saved(out / "shard.00007.mds", "old")
    export(data._reader, out, format="mds", ids=True, overwrite=True, mds_python=MDS_PYTHON)
    assert sorted(os.listdir(tmp_path)) == ["data", "out"]
    assert sorted(os.listdir(out)) == ["index.json", "shard.00000.mds"]
    shard = json.loads((out / "index.json").read_text())["shards"][0]
    encodings = dict(zip(shard["column_names"], shard["column_encodings"], strict=True))
    assert [encodings[name] for name in ("text", "maybe", "tokens", "labels", "image")] == [
        *["str", "json", "ndarray:uint16", "json", "bytes"]
    ]
    for theirs, ours in zip(json.loads(mds_peer("show", out)), data, strict=True):
        del ours["__index__"]
        assert plain(theirs) == plain(ours) | {k: repr(ours[k]) for k in ("image", "price")}
    assert plain(list(converted(out, tmp_path))) == plain(list(data))


@needs_mds
def test_the_library_is_used_in_process_where_it_is_installed(s3, data, tmp_path):  # noqa: F811
    s3.put("out/shard.00007.mds", b"old")
    arguments = ["export", tmp_path / "data", "--out", s3.url("out"), "--format=mds", "--overwrite"]
    result = subprocess.run(
        [MDS_PYTHON, "-m", "shardfmt", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    if "ModuleNotFoundError" in result.stderr:
        pytest.skip("SHARDFMT_MDS_PYTHON lacks shardfmt's dependencies")
    assert result.returncode == 0, result.stderr
    assert sorted(s3.contents("out")) == ["index.json", "shard.00000.mds"]
    assert values(converted(s3.url("out"), tmp_path)) == values(data)
