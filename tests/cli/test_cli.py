import datetime as dt
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import shardfmt
from tests.support import cli, python, write, write_jsonl, write_tokens

RECORDS = [{"text": "a" * n, "n": n} for n in range(1, 41)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.mktemp("cli")
    result = cli(
        "convert",
        write_jsonl(base / "a.jsonl", RECORDS),
        "--out",
        base / "out",
        "--tokenizer",
        "bytes",
    )
    assert "40 samples, 860 tokens" in result.stdout
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
    return base / "out"


@pytest.mark.parametrize("command", [[], ["convert"], ["plan"]])
def test_help_imports_nothing_heavy(command):
    result = python("-X", "importtime", "-m", "shardfmt", *command, "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage: shardfmt" in result.stdout
    assert "typer" in imported and not imported & {"torch", "pyarrow", "numpy", "boto3"}


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(tmp_path):
    source, shown = write_jsonl(tmp_path / "a.jsonl", RECORDS * 2000), b""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "shardfmt", "convert", source, "--out", tmp_path / "out"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert all(
        part in shown for part in (b"Converting", b"100%", b"/s", b"left", b"80,000 samples")
    )


def test_inspect_shows_the_schema_the_sizes_and_a_histogram(folder):
    facts = json.loads(cli("inspect", folder, "--json").stdout)
    assert (facts["samples"], facts["columns"]) == (40, {"n": "int64", "input_ids": "list<int64>"})
    assert facts["stored_bytes"] == sum(path.stat().st_size for path in folder.glob("shards/*"))
    bins = [tuple(each.values()) for each in facts["lengths"]["input_ids"]["histogram"]]
    assert bins == [(2, 2, 1), (3, 4, 2), (5, 8, 4), (9, 16, 8), (17, 32, 16), (33, 64, 9)]
    text = cli("inspect", folder).stdout
    assert all(part in text for part in ("list<int64>", "17 - 32  16", "end token 256"))


def test_cat_prints_the_users_columns(folder):
    assert cli("cat", folder, "--head", 1).stdout == '{"n": 1, "input_ids": [97, 256]}\n'
    samples = [json.loads(line) for line in cli("cat", folder, "--ids").stdout.splitlines()]
    assert [s["__id__"] for s in samples] == [s["__id__"] for s in shardfmt.open(folder)]


def test_cat_writes_every_kind_of_value_as_json(tmp_path):
    write(
        tmp_path,
        [{"b": b"\xff", "d": dt.date(2020, 1, 2), "t": np.eye(2, dtype=int), "s": "\u00e9"}],
    )
    line = json.loads(cli("cat", tmp_path, encoding="utf-8").stdout)
    assert line == {"b": "/w==", "d": "2020-01-02", "t": [[1, 0], [0, 1]], "s": "\u00e9"}


def test_cat_stops_quietly_when_its_reader_does(tmp_path):
    write_tokens(tmp_path, [1000] * 300)
    command = [sys.executable, "-m", "shardfmt", "cat", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'{"input_ids": [1, 2,')
        process.stdout.close()
        assert process.stderr.read() == b""


def test_users_text_cannot_steer_the_terminal(tmp_path):
    record = {"\x1b[2J[red]\n": "\x1b]0;title\x07 \x9b"}
    out = tmp_path / "\x1b[31m"
    results = [cli("convert", write_jsonl(tmp_path / "a.jsonl", [record]), "--out", out)]
    results += [cli(command, out) for command in ("inspect", "verify", "cat")]
    assert json.loads(results[-1].stdout) == record
    results.append(cli("inspect", out / "none", check=False))
    assert not set("".join(r.stdout + r.stderr for r in results)) & set("\x1b\x07\x9b")
    assert "[red]" in results[1].stdout


def test_verify_passes_a_whole_dataset_and_names_a_damaged_shard(tmp_path):
    write_tokens(tmp_path, [3, 4])
    assert "is intact: 2 samples" in cli("verify", tmp_path).stdout
    shard = next(tmp_path.glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    result = cli("verify", tmp_path, check=False)
    assert (result.returncode, str(shard) in result.stderr) == (1, True)


def test_plan_tells_what_the_ranks_will_get(folder):
    cluster = ["--world-size", 3, "--batch-size", 2, "--seq-len", 32, "--overlong", "truncate"]
    plan = json.loads(cli("plan", folder, *cluster, "--json").stdout)
    layout = shardfmt.Pack(32, overlong="truncate", with_index=True)
    options = {"batch_size": 2, "layout": layout, "shuffle": True, "world_size": 3}
    datasets = [shardfmt.StreamingDataset(folder, rank=rank, **options) for rank in range(3)]
    real = [int((row["__index__"] >= 0).sum()) for dataset in datasets for row in dataset]
    assert plan == datasets[0].plan()
    assert plan["steps_per_rank"] == len(list(shardfmt.StreamingDataLoader(datasets[0])))
    assert plan["filler_rows"] == real.count(0)
    assert plan["fill"] == sum(real) / (32 * np.count_nonzero(real))
    assert "45 tokens from 9 samples" in cli("plan", folder, *cluster).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "bad.jsonl", "--out", "new"], "bad.jsonl, line 2: this is not JSON"),
        (["convert", "bad.jsonl", "--out", "."], "is not empty"),
        (["convert", "bad.jsonl", "--out", "bad.jsonl"], "is a file"),
        (["cat", "nowhere"], "nowhere holds no dataset"),
        (["plan", ".", "--world-size=2", "--batch-size=2", "--strategy=concat"], "needs --seq-len"),
    ],
)
def test_errors_are_a_message_and_not_a_traceback(tmp_path, arguments, message):
    (tmp_path / "bad.jsonl").write_text("{}\n{\n")
    result = cli(*arguments, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and message in result.stderr
    assert "Traceback" not in result.stderr
