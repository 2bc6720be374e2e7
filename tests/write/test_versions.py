"""Parts, versions, appending and merging."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch

import shardfmt
from shardfmt import InputError, StorageError, UsageError, Writer
from shardfmt.storage.local import LocalStore
from tests.support import cli, contents, loader, plain, write, write_jsonl, write_tokens


def numbers(path, version=None):
    return [sample["n"] for sample in shardfmt.open(path, version=version)]


def put(path, values, **options):
    with Writer(path, **options) as writer:
        writer.write_batch({"n": values})


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "TORCHELASTIC_"))]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_version_appears_when_its_last_part_closes_in_part_order(tmp_path, order):
    put(tmp_path, [0])
    old = shardfmt.open(tmp_path)
    for part in order:
        assert numbers(tmp_path) == [0]
        put(tmp_path, [[1, 2], [], [300]][part], version="next", part=part, parts=3)
    assert numbers(tmp_path) == numbers(tmp_path, "next") == [1, 2, 300]
    assert [s["n"] for s in old] == numbers(tmp_path, old.version) == [0]
    assert not (tmp_path / "pending").exists()


def test_the_bytes_do_not_depend_on_the_attempt_or_on_who_closes_last(tmp_path):
    for attempt, order in [("a", [0, 1]), ("b", [1, 0])]:
        for part in order:
            put(tmp_path / attempt, [part], part=part, parts=2, attempt=attempt)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def close_together(path, part, barrier, options):
    with Writer(path, part=part, parts=6, **options) as writer:
        writer.write({"n": part})
        barrier.wait()


@pytest.mark.parametrize("options", [{"version": 7}, {"append": True}, {"overwrite": True}])
def test_parts_that_close_at_once_publish_once(tmp_path, options):
    context = multiprocessing.get_context("fork")
    for round_number in range(5):
        path, barrier = tmp_path / str(round_number), context.Barrier(6)
        put(path, [-1])
        parts = [
            context.Process(target=close_together, args=(path, n, barrier, options))
            for n in range(6)
        ]
        for action in ("start", "join"):
            for process in parts:
                getattr(process, action)()
        assert [process.exitcode for process in parts] == [0] * 6
        assert numbers(path) == [-1] * ("append" in options) + list(range(6))
        assert shardfmt.versions(path)[-1]["number"] == 2


def test_committing_reads_no_shard_and_readers_need_few_run_tables(tmp_path, monkeypatch):
    opened = []

    def watched(method):
        return lambda store, name, *span: opened.append(name) or method(store, name, *span)

    for method in ("open", "read"):
        monkeypatch.setattr(LocalStore, method, watched(getattr(LocalStore, method)))
    for part in range(20):
        with Writer(tmp_path, part=part, parts=20) as writer:
            writer.write({"input_ids": [part + 1] * (part % 3)})
    assert opened and not [name for name in opened if "shards/" in name]
    assert len(shardfmt.open(tmp_path)._reader.manifest.runs) == 1
    batch = next(
        iter(loader(tmp_path, batch_size=1, layout=shardfmt.Pack(19, strategy="in-order")))
    )
    assert batch["input_ids"].tolist() == [[n + 1 for n in range(20) for _ in range(n % 3)]]


def test_a_part_that_raises_publishes_nothing_and_can_be_run_again_alone(tmp_path):
    put(tmp_path, [9], version=1, part=1, parts=2)
    with pytest.raises(KeyError), Writer(tmp_path, version=1, part=1, parts=2) as writer:
        writer.write({"n": 8})
        raise KeyError
    put(tmp_path, [1], version=1, part=0, parts=2)
    with pytest.raises(StorageError, match="of 2 parts, is missing parts 1"):
        shardfmt.open(tmp_path, version=1)
    put(tmp_path, [2], version="1", part=1, parts=2)
    assert numbers(tmp_path, 1) == [1, 2]


@pytest.mark.parametrize(
    ("dead", "restart"),
    [
        ({"TORCHELASTIC_RUN_ID": "a"}, {"TORCHELASTIC_RUN_ID": "b"}),
        ({"TORCHELASTIC_RUN_ID": "a"}, {"TORCHELASTIC_RESTART_COUNT": "1"}),
        ({"SLURM_JOB_ID": "5", "TORCHELASTIC_RUN_ID": "none"}, {"SLURM_RESTART_COUNT": "1"}),
    ],
)
def test_a_dead_jobs_parts_are_never_mixed_into_its_restart(tmp_path, monkeypatch, dead, restart):
    for name, value in dead.items():
        monkeypatch.setenv(name, value)
    put(tmp_path, [-1], version="v", part=1, parts=2)
    for name, value in restart.items():
        monkeypatch.setenv(name, value)
    put(tmp_path, [-2], version="v", part=1, parts=3)
    put(tmp_path, [1], version="v", part=0, parts=2)
    with pytest.raises(StorageError, match="no version 'v'"):
        shardfmt.open(tmp_path, version="v")
    put(tmp_path, [2], version="v", part=1, parts=2)
    assert numbers(tmp_path) == [1, 2]


def test_open_waits_for_a_version_and_then_names_the_missing_parts(tmp_path):
    put(tmp_path, [0], version="v", part=0, parts=4, attempt="run-1")
    with pytest.raises(
        StorageError, match=r"after 0\.2 s\.\nAttempt 'run-1'.*missing parts 1, 2, 3"
    ):
        shardfmt.open(tmp_path, version="v", timeout=0.2)
    options = {"version": "v", "parts": 4, "attempt": "run-1"}
    timers = [
        threading.Timer(0.1 * n, put, (tmp_path, [n]), options | {"part": n}) for n in (1, 2, 3)
    ]
    for timer in timers:
        timer.start()
    assert len(shardfmt.open(tmp_path, version="v", timeout=60)) == 4
    for timer in timers:
        timer.join()


def test_parts_whose_types_clash_are_refused_and_others_are_widened(tmp_path):
    put(tmp_path, [1], part=0, parts=2)
    with pytest.raises(InputError, match=r"Part 1 .*'n' is string there, but int64 before"):
        put(tmp_path, ["1"], part=1, parts=2)
    with Writer(tmp_path, part=1, parts=2) as writer:
        writer.write({"n": 0.5, "more": True})
    assert [(s["n"], s["more"]) for s in shardfmt.open(tmp_path)] == [(1, None), (0.5, True)]


def test_a_name_is_used_once_unless_it_is_overwritten(tmp_path):
    late = Writer(tmp_path, version="v")
    put(tmp_path, [1], version="v")
    for start in (lambda: Writer(tmp_path, version="v"), late.close):
        with pytest.raises(StorageError, match="already has a version 'v'"):
            start()
    put(tmp_path, [2], version="v", overwrite=True)
    assert [numbers(tmp_path, name) for name in ("v", "@1")] == [[2], [1]]
    assert [each["version"] for each in shardfmt.versions(tmp_path)] == ["@1", "v"]
    with pytest.raises(StorageError, match=r"no version 'w'.\n`shardfmt versions` lists"):
        shardfmt.open(tmp_path, version="w")


def test_versions_and_appends_that_race_all_land(tmp_path):
    writers = [
        Writer(tmp_path, **o) for o in ({"version": "a"}, {"append": True}, {"append": True})
    ]
    for n, writer in enumerate(writers):
        writer.write({"n": n})
        writer.close()
    assert [numbers(tmp_path, name) for name in ("a", "@2", None)] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"part": 2, "parts": 2},
        {"version": ""},
        {"version": "@1"},
        {"append": True, "overwrite": True},
    ],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(UsageError):
        Writer(tmp_path, **options)


def die_at(step, path, part, options):
    """Write a part, and get killed before the file operation with this number."""
    steps = itertools.count()

    def count(event, _):
        if event in ("fsync", "os.rename", "os.link", "os.remove") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    fsync = os.fsync  # It has no audit event.
    os.fsync = lambda file: count("fsync", file) or fsync(file)
    with Writer(path, part=part, shard_size=100, **options) as writer:
        writer.write_batch({"n": list(range(10, 30))})


@pytest.mark.parametrize(
    "options", [{"version": "new", "parts": 2}, {"overwrite": True, "parts": 1}]
)
def test_a_writer_killed_at_each_stage_leaves_a_whole_version(tmp_path, options):
    new, outcomes = [5] * (options["parts"] - 1) + list(range(10, 30)), []
    for step in itertools.count():
        path, last = tmp_path / str(step), options["parts"] - 1
        put(path, [1, 2])
        if last:
            put(path, [5], part=0, **options)
        process = multiprocessing.get_context("fork").Process(
            target=die_at, args=(step, path, last, options)
        )
        process.start()
        process.join()
        outcomes.append(numbers(path) == new)
        if last or not outcomes[-1]:
            assert numbers(path, "@1") == [1, 2]
        if not outcomes[-1]:
            assert numbers(path) == [1, 2]
            put(path, list(range(10, 30)), part=last, **options)
        shardfmt.gc(path, keep=1, grace_hours=0)
        assert numbers(path) == new
        assert {n for n in contents(path) if "versions/" not in n} == set(
            shardfmt.open(path)._reader.manifest.files()
        )
        if process.exitcode == 0:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 10 and outcomes.count(True) > 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_rank_loads_its_slice_of_vectors_with_their_sources_ids(tmp_path, dtype):
    source = write(tmp_path / "text", [{"text": str(n)} for n in range(1001)])
    vectors = torch.randn(1001, 768).to(dtype)
    for part in range(3):
        ids, rows = (source.column(n, rank=part, world_size=3) for n in ("__id__", "__index__"))
        with Writer(tmp_path / "vectors", part=part, parts=3, shard_size="300kB") as writer:
            writer.write_batch({"__id__": ids, "vector": vectors[rows]})
    data = shardfmt.open(tmp_path / "vectors")
    assert [s["__id__"] for s in data] == [s["__id__"] for s in source]
    for ranks in (1, 2, 7):
        slices = [data.column("vector", rank=rank, world_size=ranks) for rank in range(ranks)]
        assert torch.equal(torch.from_numpy(np.concatenate(slices)).to(dtype), vectors)
        assert max(map(len, slices)) - min(map(len, slices)) <= 1
    assert data.column("vector", rank=1500, world_size=2000).shape == (0, 768)


def test_a_slice_fetches_only_its_blocks_and_noise_is_not_compressed(tmp_path, monkeypatch):
    vectors = np.random.default_rng(0).standard_normal((8000, 768)).astype(np.float16)
    with Writer(tmp_path) as writer:
        writer.write_batch({"vector": vectors})
    data, sizes, read = shardfmt.open(tmp_path), [], LocalStore.read
    blocks = data._reader.blocks(0)
    assert np.mean(blocks.size >= blocks.raw_size) > 0.95
    path = data._reader.store.locate(data._reader.manifest.shards[0].file)
    assert pa.ipc.open_stream(pa.input_stream(path)).read_all().num_rows == 8000

    monkeypatch.setattr(LocalStore, "read", lambda *a: sizes.append(len(got := read(*a))) or got)
    np.testing.assert_array_equal(data.column("vector", rank=1, world_size=4), vectors[2000:4000])
    assert sum(sizes) < vectors.nbytes / 4 + 2 * 300_000


def test_other_columns_load_as_arrays_or_say_why_not(tmp_path):
    records = [
        {"t": "a", "r": [1], "i": np.eye(2), "x": None},
        {"t": "b", "r": [], "i": np.eye(2), "x": 1},
    ]
    data = write(tmp_path, records)
    assert plain([data.column(name) for name in "tri"]) == [
        ["a", "b"],
        [[1], []],
        plain([np.eye(2)] * 2),
    ]
    with pytest.raises(UsageError, match=r"'x'.*holds nulls"):
        data.column("x")


def test_merging_copies_shards_as_they_are_and_checks_them(tmp_path):
    first, second = (
        write_tokens(tmp_path / "a", [2, 3]),
        write(tmp_path / "b", [{"input_ids": [70_000], "n": 1}]),
    )
    merged = shardfmt.merge([tmp_path / "a", second, first], tmp_path / "all")
    assert [s["__id__"] for s in merged] == [s["__id__"] for d in (first, second, first) for s in d]
    assert {**contents(tmp_path / "a/shards"), **contents(tmp_path / "b/shards")} == contents(
        tmp_path / "all/shards"
    )
    row = next(
        iter(
            shardfmt.StreamingDataset(
                merged, batch_size=1, layout=shardfmt.Pack(11, strategy="concat")
            )
        )
    )
    assert row["input_ids"].tolist() == [1, 2, 3, 4, 5, 70_000, 1, 2, 3, 4, 5]

    shard = next(tmp_path.glob("b/shards/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(shardfmt.DamageError, match=shard.name):
        shardfmt.merge([first, second], tmp_path / "other")


def test_null_items_in_an_appended_piece_are_not_packed_as_zeros(tmp_path):
    write_tokens(tmp_path, [2])
    with pytest.raises(UsageError, match="hold nulls"):
        loader(
            write(tmp_path, [{"input_ids": [None]}], append=True),
            batch_size=1,
            layout=shardfmt.Pack(4),
        )


def test_the_commands_add_list_merge_and_remove_versions(tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}]), tmp_path / "out"
    cli("convert", source, "--out", out, "--version", "first")
    cli("merge", out, out, "--out", out, "--append", "--version", "second")
    listed = json.loads(cli("versions", out, "--json").stdout)
    assert [(each["version"], each["samples"]) for each in listed] == [("first", 1), ("second", 3)]
    assert cli("cat", out, "--version", "first").stdout == '{"n": 1}\n'
    assert "Would remove 1 version (first)" in cli("gc", out, "--keep=1", "--dry-run").stdout
    assert "Removed 1 version" in cli("gc", out, "--keep=1").stdout
    assert "has been removed" in cli("inspect", out, "--version=first", check=False).stderr


def test_parts_of_different_rounds_or_purposes_are_not_joined(tmp_path):
    put(tmp_path, [0])
    put(tmp_path, [1], part=0, parts=2, append=True)
    with pytest.raises(StorageError, match="still waiting for the others"):
        put(tmp_path, [3], part=0, parts=2, append=True)
    put(tmp_path, [2], part=1, parts=2, append=True)
    put(tmp_path, [3], version="v", part=0, parts=2, append=True)
    put(tmp_path, [4], version="v", part=1, parts=2)
    assert numbers(tmp_path) == [0, 1, 2]


def test_an_empty_batch_has_no_say_in_the_type_and_vectors_keep_their_width(tmp_path):
    put(tmp_path, np.array([]), part=0, parts=2)
    with Writer(tmp_path, part=1, parts=2) as writer:
        for values in (np.array([]), np.ones((1, 4), np.float16), np.array([])):
            writer.write_batch({"n": values})
    assert shardfmt.open(tmp_path).schema.types == [pa.list_(pa.float16(), 4)]
    with pytest.raises(InputError, match=r"\[8\] there, but .*\[4\] before"):
        put(tmp_path, np.ones((1, 8), np.float16), append=True)


def test_a_first_version_that_died_is_explained_and_can_be_collected(tmp_path):
    with pytest.warns(UserWarning, match="Pass attempt="):
        put(tmp_path, [1], version="v", part=0, parts=2)
    with pytest.raises(StorageError, match="missing parts 1"):
        shardfmt.open(tmp_path)
    shardfmt.gc(tmp_path, grace_hours=0)
    assert contents(tmp_path) == {}
