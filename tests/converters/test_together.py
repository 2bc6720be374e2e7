"""Reruns, and processes that make the same call."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import pyarrow as pa
import pytest

import shardfmt
from shardfmt import InputError, StorageError
from shardfmt.converters.rerun import input_hash, recipe
from shardfmt.converters.rerun.code_hash import code_digest
from shardfmt.converters.run import job
from tests.converters.ranks import Watched, wait_until
from tests.support import contents, write, write_jsonl

pytestmark = pytest.mark.usefixtures("no_leaked_threads")


@pytest.fixture
def builder(tmp_path):
    return Watched(tmp_path)


def clean_run(builder, **options):
    shardfmt.convert(builder, builder.folder / "clean", workers=1, **options)
    return contents(builder.folder / "clean")


def numbers(data):
    return data.column("n").tolist()


def test_ranks_split_the_units_and_take_over_those_of_a_dead_one(builder, tmp_path):
    out = tmp_path / "out"
    builder.mark("hold", 0, 1, 2)
    ranks = [builder.rank(out, workers=1, overwrite=True) for _ in range(3)]
    wait_until(lambda: builder.started() == [0, 1, 2])
    victim = next(rank for rank in ranks if (1, rank.pid) in builder.runs())
    victim.kill()  # Nobody waits for it yet, so its id stays in use.
    builder.unmark("hold")
    assert [rank.communicate() for rank in ranks if rank is not victim] == [("30\n", "")] * 2
    victim.communicate()
    shardfmt.convert(builder, out)
    assert builder.started() == [0, 1, 1, 2, 3, 4, 5]
    assert contents(out) == clean_run(builder)


def test_a_rerun_after_a_kill_keeps_finished_units_even_after_gc(builder, tmp_path):
    out = tmp_path / "out"
    write(out, [{"n": -1}])
    builder.mark("hold", 3)
    with builder.rank(out, workers=1, version="new") as rank:
        wait_until(lambda: 3 in builder.started())
        assert shardfmt.gc(out)["files"] == []
        rank.kill()
    assert shardfmt.gc(out)["files"] == [] and numbers(shardfmt.open(out)) == [-1]
    builder.unmark("hold")
    assert len(shardfmt.convert(builder, out, workers=1, version="new")) == 30
    assert builder.started() == [0, 1, 2, 3, 3, 4, 5] and not (out / "pending").exists()


def test_units_whose_shards_have_gone_are_not_committed(builder, tmp_path):
    out = tmp_path / "out"
    builder.mark("fail", 3)
    with pytest.raises(InputError):
        shardfmt.convert(builder, out, workers=1)
    builder.unmark("fail")
    next(out.glob("shards/*")).unlink()
    with pytest.raises(StorageError, match="Run the conversion again"):
        shardfmt.convert(builder, out, workers=1)
    shardfmt.convert(builder, out, workers=1)
    assert contents(out) == clean_run(builder)


def test_an_error_reaches_the_waiting_ranks_but_not_a_later_run(builder, tmp_path):
    out = tmp_path / "out"
    builder.mark("hold", 0)
    builder.mark("fail", 0)
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(shardfmt.convert, builder, out, workers=1) for _ in range(3)]
        wait_until(lambda: len(list(out.rglob("*.done"))) == 5)
        wait_until(lambda: len(list(out.rglob("*.member"))) == 3)
        builder.unmark("hold")
    assert all("unit 0, record 6: ValueError: bad data" in str(c.exception()) for c in calls)
    builder.unmark("fail")
    assert len(shardfmt.convert(builder, out, workers=1)) == 30
    assert builder.started() == [0, 0, 1, 2, 3, 4, 5]


def test_a_silent_rank_elsewhere_loses_its_lease_and_then_returns_too(
    builder, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    builder.mark("hold", 0)
    with builder.rank(out, workers=1, append=True) as rank:
        wait_until(builder.started)
        os.kill(rank.pid, signal.SIGSTOP)
        try:
            builder.unmark("hold")
            monkeypatch.setattr("shardfmt.write.members.LEASE_SECONDS", 0.5)
            assert len(shardfmt.convert(builder, out, workers=1, append=True)) == 30
        finally:
            os.kill(rank.pid, signal.SIGCONT)
        assert rank.communicate() == ("30\n", "")
    assert contents(out) == clean_run(builder, append=True)


def test_ranks_on_one_machine_share_its_cores(builder, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.pool.cores", lambda: 3)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr("shardfmt.converters.run.schedule._ARRIVAL_SECONDS", 1000)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: shardfmt.convert(builder, tmp_path / "out"), range(3)))
    assert sorted(builder.runs()) == [(unit, os.getpid()) for unit in range(6)]


@pytest.mark.parametrize(
    "options", [{}, {"overwrite": True}, {"version": "v"}, {"validation": 0.5}]
)
def test_racing_and_late_ranks_commit_once(tmp_path, options, monkeypatch):
    if "overwrite" in options:
        monkeypatch.setenv("WORLD_SIZE", "8")

    class Random(Watched):
        def generate(self, unit):
            return (record | {"noise": os.urandom(4)} for record in super().generate(unit))

    def run(delay):
        time.sleep(delay * 0.04)
        made = shardfmt.convert(Random(tmp_path), tmp_path / "out", workers=1, **options)
        return [d.fingerprint for d in (made.values() if isinstance(made, dict) else [made])]

    options = options | {"id_fields": ["n"], "deduplicate": True}
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(run, range(8)))
    assert results == [results[0]] * 8 and Random(tmp_path).started() == list(range(6))
    names = contents(tmp_path / "out")
    assert not [name for name in names if "pending" in name or "000002" in name]


def test_a_rerun_loads_no_tokeniser_and_a_change_is_named(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 5000 + "x"}])
    out, call = tmp_path / "out", {"tokenizer": "bytes", "map": lambda record: record}
    shardfmt.convert(source, out, **call)
    before = contents(out)
    with monkeypatch.context() as patch:
        patch.delattr(recipe, "load_tokenizing")
        moved = source.rename(tmp_path / "b.jsonl")
        shardfmt.convert(moved, out, **call | {"map": lambda record: record, "workers": 3})
    for change, named in [
        ({"eos_token": 10}, "the tokeniser or its options"),
        ({"map": lambda record: {**record}}, "the map function"),
        ({"shard_size": 100, "deduplicate": True}, "deduplicate, shard_size"),
    ]:
        with pytest.raises(StorageError, match=f"already holds a dataset.* changed: {named}"):
            shardfmt.convert(moved, out, **call | change)
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(moved.rename(tmp_path / "b.txt"), out, **call)
    assert contents(out) == before


@pytest.mark.parametrize("is_large", [False, True])
def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(input_hash, "_ALWAYS_HASHED", 0 if is_large else 2**28)
    source, out = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}, {"t": "a" * 9000}]), tmp_path / "out"
    time.sleep(0.02)  # File times are coarse.
    shardfmt.convert(source, out)
    with monkeypatch.context() as patch:
        if is_large:
            patch.delattr(input_hash, "hash_stretches")
        shardfmt.convert(source, out)
    facts = source.stat()
    source.write_text(source.read_text().replace("1", "2"))
    os.utime(source, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(source, out)
    assert shardfmt.convert(source, out, overwrite=True)[0]["n"] == 2


def test_overwrite_still_mends_damage_and_removes_other_versions(tmp_path):
    table = pa.table({"n": [1]})
    shardfmt.convert(table, tmp_path)
    shard = next(tmp_path.glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert numbers(shardfmt.convert(table, tmp_path, overwrite=True)) == [1]
    for more in ({"append": True}, {"version": "v"}):
        shardfmt.convert(table, tmp_path, **more)
        assert numbers(shardfmt.convert(table, tmp_path, overwrite=True)) == [1]
        assert len(shardfmt.versions(tmp_path)) == 1


def test_overwrite_converts_again_except_under_a_launcher(builder, tmp_path, monkeypatch):
    for ranks, runs in [("1", 6), ("1", 12), ("2", 12)]:
        monkeypatch.setenv("WORLD_SIZE", ranks)
        shardfmt.convert(builder, tmp_path / "out", workers=1, overwrite=True)
        assert len(builder.runs()) == runs


def test_overwriting_an_older_name_still_makes_it_the_newest(tmp_path):
    for name, n in [("a", 1), ("b", 2), ("a", 1), ("a", 1)]:
        shardfmt.convert(pa.table({"n": [n]}), tmp_path, version=name, overwrite=True)
    assert numbers(shardfmt.open(tmp_path)) == [1] and len(shardfmt.versions(tmp_path)) == 4


def test_a_writer_removes_what_a_failed_conversion_left(builder, tmp_path):
    builder.mark("fail", 3)
    with pytest.raises(InputError):
        shardfmt.convert(builder, tmp_path / "out", workers=1)
    for name in ("out", "clean"):
        write(tmp_path / name, [{"n": 1}])
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_an_append_is_repeated_by_its_own_process_but_not_by_another(tmp_path):
    def program():
        shardfmt.convert(pa.table({"n": [0]}), tmp_path)
        for n in (1, 2, 1):
            data = shardfmt.convert(pa.table({"n": [n]}), tmp_path, append=True)
        return numbers(data)

    assert program() == [0, 1, 2, 1]
    job._APPENDS.clear()
    with pytest.warns(UserWarning, match="appended .* already"):
        assert program() == [0, 1, 2, 1]
    again = shardfmt.convert(pa.table({"n": [2]}), tmp_path, append=True, version="again")
    assert numbers(again) == [0, 1, 2, 1, 2]


def test_any_executor_gives_the_same_bytes(builder, tmp_path):
    options = {"map": lambda record: {"n": record["n"] % 20}, "deduplicate": True}
    expected = clean_run(builder, **options)
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            shardfmt.convert(
                builder, out := tmp_path / str(id(executor)), executor=executor, **options
            )
        assert contents(out) == expected
    assert len({process for _, process in builder.runs()}) == 2


def test_a_call_that_an_executor_repeats_does_and_leaves_nothing(builder, tmp_path):
    expected, calls = clean_run(builder), []

    class Repeating(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            calls.append(call := partial(function, *arguments))
            return super().submit(lambda: call() and call())

    with Repeating(2) as executor:
        shardfmt.convert(builder, tmp_path / "out", executor=executor)
    with pytest.raises(StorageError, match="no conversion under way"):
        calls[0]()
    assert contents(tmp_path / "out") == expected
    assert builder.started() == sorted([*range(6)] * 2)  # Once here, and once in the clean run.


CODE = """
import argparse, re
arguments = argparse.Namespace(least=3, rank={rank})
WORDS, PATTERN, SEEN = {{"a", "b", "c", {word!r}}}, re.compile({pattern!r}), {seen}
text = {rank}
def helper(text): return "".join(PATTERN.sub("", text) for _ in "a")
def keep(record):  # {comment}
    SEEN.append(record)
    return helper(record["text"]) in WORDS or record["n"] in {{"x", "y", arguments.least}}
"""


def test_code_counts_by_what_it_does_in_any_process():
    usual = {"rank": 0, "word": "d", "pattern": "z", "seen": [], "comment": ""}

    def digest(**changes):
        exec(CODE.format(**usual | changes), scope := {})
        return code_digest(scope["keep"])

    assert digest() == digest(rank=1, seen=[1], comment="\n")
    assert len({digest(), digest(word="e"), digest(pattern="y")}) == 3
    shown = "from shardfmt.converters.rerun.code_hash import *; print(code_digest(keep))"
    command = [sys.executable, "-c", CODE.format(**usual) + shown]
    other = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert other.strip() == digest()
