import threading

import pytest

import shardfmt
from shardfmt import Writer
from shardfmt.storage.local import LocalStore
from tests.support import contents, write


def numbers(path, version=None):
    return [sample["n"] for sample in shardfmt.open(path, version=version)]


@pytest.fixture(autouse=True)
def shards_at_once(monkeypatch):
    monkeypatch.setattr("shardfmt.write.shards._CHUNK_SIZE", 1)


def running(path, n, **options):
    """A writer that has put a shard in the folder, and has not closed."""
    writer = Writer(path, shard_size=1, **options)
    writer.write_batch({"n": [n]})
    return writer


def test_it_keeps_the_newest_and_pinned_versions_and_the_files_that_they_share(tmp_path):
    for n in range(4):
        write(tmp_path, [{"n": n}], version=n, append=n == 3)
    (tmp_path / "shards/notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert shardfmt.gc(tmp_path) == {"versions": [], "files": [], "bytes": 0}
    planned = shardfmt.gc(tmp_path, keep=1, pin=[0], dry_run=True)
    assert contents(tmp_path) == before

    assert shardfmt.gc(tmp_path, keep=1, pin=[0]) == planned
    assert planned["versions"] == ["1", "2"]
    assert sorted(before.keys() - contents(tmp_path).keys()) == planned["files"] != []
    assert planned["bytes"] == sum(len(before[name]) for name in planned["files"])
    assert [numbers(tmp_path, each["version"]) for each in shardfmt.versions(tmp_path)] == [
        [0],
        [2, 3],
    ]
    assert "shards/notes.txt" not in planned["files"]


def test_it_spares_running_writers_and_closed_parts_even_if_an_old_version_has_their_files(
    tmp_path,
):
    for n in (1, 2, 3, 4):
        write(tmp_path, [{"n": n}], version=n)
    running(tmp_path, 1, version="parts", part=0, parts=2).close()
    writers = [
        running(tmp_path, 9, version="parts", part=1, parts=2),
        running(tmp_path, 2, version="one"),
    ]
    assert sum("shards/" in name for name in shardfmt.gc(tmp_path, keep=1)["files"]) == 1
    for writer in writers:
        writer.close()
    assert [numbers(tmp_path, name) for name in ("parts", "one")] == [[1, 9], [2]]


def test_a_dead_jobs_files_go_after_the_grace_period(tmp_path):
    write(tmp_path, [{"n": 0}])
    clean = contents(tmp_path)
    running(tmp_path, 1, version="v", part=0, parts=3).close()
    running(tmp_path, 2, version="v", part=1, parts=3)
    assert shardfmt.gc(tmp_path)["files"] == []
    shardfmt.gc(tmp_path, grace_hours=0)
    assert contents(tmp_path) == clean


def test_a_writer_that_was_taken_for_dead_does_not_publish(tmp_path):
    write(tmp_path, [{"n": 0}])
    writer = running(tmp_path, 1, version="v")
    shardfmt.gc(tmp_path, grace_hours=0)
    with pytest.raises(shardfmt.StorageError, match="took this writer for dead"):
        writer.close()
    assert numbers(tmp_path) == [0]


def test_a_writer_that_needs_a_file_in_mid_sweep_waits_and_writes_it_again(tmp_path, monkeypatch):
    for n in (1, 2):
        write(tmp_path, [{"n": n}], version=n)
    writer = threading.Thread(target=lambda: running(tmp_path, 1, version="again").close())
    delete_all = LocalStore.delete_all

    def write_first(store, names):
        if any("shards/" in name for name in names):
            writer.start()
            writer.join(1)
        delete_all(store, names)

    monkeypatch.setattr(LocalStore, "delete_all", write_first)
    shardfmt.gc(tmp_path, keep=1)
    writer.join()
    assert numbers(tmp_path, "again") == [1]


def test_stored_plans_stay_as_long_as_a_version_with_their_fingerprint(tmp_path, monkeypatch):
    plans = []
    for n in range(3):
        plans.append(
            tmp_path / f"plans/{write(tmp_path, [{'n': n}], version=n).fingerprint}-{n:032}.plan"
        )
        plans[-1].parent.mkdir(exist_ok=True)
        plans[-1].write_bytes(b"")
    reads, read = [], LocalStore.read
    monkeypatch.setattr(
        LocalStore, "read", lambda s, name, *a: reads.append(name) or read(s, name, *a)
    )
    shardfmt.gc(tmp_path, keep=2)
    assert [plan.exists() for plan in plans] == [False, True, True]
    assert sorted(reads) == [f"versions/{number:06}.json" for number in (1, 2, 3)]
    write(tmp_path, [{"n": 2}], overwrite=True)
    assert [plan.exists() for plan in plans] == [False, False, True]
