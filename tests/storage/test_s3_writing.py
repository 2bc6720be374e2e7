import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import InputError, StorageError, UsageError, Writer
from tests.storage.proxy import MIXED
from tests.storage.server import MINIO
from tests.support import contents, user_columns, write, write_jsonl


def is_commit(request):
    return request.method == "PUT" and "/versions/" in request.path


def is_upload(request):
    return request.method == "PUT" and "/shards/" in request.path


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.units._SMALLEST_UNIT", 500_000)
    random = np.random.default_rng(0)
    records = [{"n": n, "text": random.bytes(200).hex()} for n in range(1500)]
    table, folder = pa.Table.from_pylist(records), tmp_path / "in"
    (folder / "more").mkdir(parents=True)
    (folder / "b.jsonl.gz").write_bytes(
        gzip.compress(write_jsonl(folder / "a.jsonl", records).read_bytes())
    )
    pq.write_table(table, folder / "more/c.parquet", row_group_size=400)
    for name, make in [("d.arrow", pa.ipc.new_file), ("e.arrows", pa.ipc.new_stream)]:
        with make(folder / "more" / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=500)
    (folder / "empty.jsonl").touch()
    return folder


@pytest.mark.parametrize("workers", [1, 2])
def test_converting_from_s3_to_s3_through_faults_gives_the_local_bytes(
    s3, sources, tmp_path, workers
):
    shardfmt.convert(sources, tmp_path / "out", workers=1)
    s3.proxy.fail_a_fifth()
    choose = s3.proxy.choose

    def without_unchecked_flips(request):
        """Nothing can check the bytes of a source, and moto does not check uploads."""
        is_unchecked = "/in/" in request.path or (request.method == "PUT" and not MINIO)
        return None if (fault := choose(request)) == "flip" and is_unchecked else fault

    s3.proxy.choose = without_unchecked_flips
    assert len(shardfmt.convert(s3.upload(sources, "in"), s3.url("out"), workers=workers)) == 7500
    assert s3.contents("out") == contents(tmp_path / "out")


@pytest.mark.parametrize("pattern", ["*.jsonl", "**/*.[ap]*", "m?re/*", "**"])
def test_a_glob_matches_the_same_files_as_on_disk(s3, sources, tmp_path, pattern):
    write_jsonl(sources / ".hidden.jsonl", [{"n": -1}])
    url = s3.upload(sources, "in")
    ours = shardfmt.convert(f"{url}/{pattern}", tmp_path / "a", workers=1)
    assert (
        ours.fingerprint
        == shardfmt.convert(f"{sources}/{pattern}", tmp_path / "b", workers=1).fingerprint
    )


def test_a_folder_of_more_than_one_page_is_read_whole(s3):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: s3.put(f"in/_{n:04}", b""), range(1001)))
    s3.put("in/z.jsonl", b'{"n": 1}')
    for _ in range(2):
        assert user_columns(shardfmt.convert(s3.url("in"), s3.url("in/out"), overwrite=True)) == [
            {"n": 1}
        ]


def test_a_bad_line_on_s3_is_located(s3, tmp_path):
    s3.put("a.jsonl", b"{}\n{\n")
    with pytest.raises(InputError, match=f"{s3.url('a.jsonl')}, line 2"):
        shardfmt.convert(s3.url("a.jsonl"), tmp_path / "out")


def test_a_source_that_changes_while_it_is_read_is_refused(s3, tmp_path):
    s3.put("a.jsonl", b'{"n": 1}\n' * 100_000)

    def change(request):
        if request.headers.get("Range", "bytes=0-")[6] != "0":
            s3.put("a.jsonl", b'{"n": 2}\n' * 100_000)

    s3.proxy.choose = change
    with pytest.raises(StorageError, match=r"a\.jsonl changed while it was being read"):
        shardfmt.convert(s3.url("a.jsonl"), tmp_path / "out")


def test_writing_goes_on_during_uploads_until_three_shards_wait_on_disk(s3, monkeypatch):
    monkeypatch.setattr("shardfmt.write.shards._CHUNK_SIZE", 1)
    monkeypatch.setenv("SHARDFMT_RETRY_SECONDS", "200")
    gate, written = threading.Event(), threading.Semaphore(0)
    s3.proxy.choose = lambda request: None if not is_upload(request) or gate.wait(30) else "reset"

    def job():
        with Writer(s3.url("data"), shard_size=1) as writer:
            for n in range(6):
                writer.write_batch({"n": [n]})
                written.release()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(job)
        progress = [written.acquire(timeout=timeout) for timeout in (20, 20, 1)]
        assert s3.contents("data") == {}
        gate.set()
        running.result()
    assert progress == [True, True, False]
    assert [sample["n"] for sample in shardfmt.open(s3.url("data"))] == list(range(6))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shard_that_cannot_be_uploaded_stops_the_commit(
    s3, sources, tmp_path, impatient, workers
):
    last = shardfmt.convert(sources, tmp_path / "out", workers=1)._reader.manifest.shards[-1]
    s3.proxy.fail((500, "InternalError"), lambda request: last.name in request.path)
    with pytest.raises(StorageError, match=f"Cannot write .*{last.file}"):
        shardfmt.convert(sources, s3.url("out"), workers=workers)
    with pytest.raises(StorageError, match="has not finished"):
        shardfmt.open(s3.url("out"))


@pytest.mark.parametrize("fault", [*MIXED, (409, "ConditionalRequestConflict")], ids=str)
def test_a_commit_is_right_after_any_fault_and_after_a_lost_reply(s3, tmp_path, fault):
    if fault == "flip" and not MINIO:
        pytest.skip("moto does not check uploads")
    s3.proxy.fail(fault, is_commit, times=1)
    for out in (s3.url("data"), tmp_path / "data"):
        write(out, [{"n": 1}])
    assert s3.contents("data") == contents(tmp_path / "data")
    assert any(request.fault for request in s3.proxy.requests)


@pytest.mark.parametrize("fault", [None, "lose reply"])
def test_of_racing_writers_exactly_one_wins(s3, fault):
    writers = [Writer(s3.url("data")) for _ in range(4)]
    s3.proxy.fail(fault, is_commit, times=4)
    for n, writer in enumerate(writers):
        writer.write({"n": n})
    with ThreadPoolExecutor(4) as threads:
        errors = [future.exception() for future in [threads.submit(w.close) for w in writers]]
    assert errors.count(None) == 1
    assert all("Another writer" in str(error) for error in errors if error)
    assert user_columns(shardfmt.open(s3.url("data"))) == [{"n": errors.index(None)}]


def test_a_prefix_in_use_is_refused_but_not_one_that_only_starts_alike(s3):
    s3.put("data2/notes.txt", b"mine")
    s3.put("data/", b"")
    write(s3.url("data"), [{"n": 1}])
    for path, message in [("data", "already holds a dataset"), ("data2", "is not empty")]:
        with pytest.raises(StorageError, match=message):
            Writer(s3.url(path))


def test_a_shard_size_beyond_one_request_is_refused_before_writing(s3):
    with pytest.raises(UsageError, match="at most 2GiB"):
        Writer(s3.url("data"), shard_size="5GiB")
    assert s3.proxy.requests == []


def test_parts_versions_merging_and_gc_work_through_faults(s3, tmp_path):
    url = s3.url("data")
    write(url, [{"n": -1}], version="old")
    s3.proxy.fail_a_fifth([fault for fault in MIXED if fault not in ("silence", "flip")])

    def write_part(part):
        with Writer(url, version="new", part=part, parts=4, attempt="a") as writer:
            writer.write_batch({"n": np.arange(part * 3, part * 3 + 3)})
        return shardfmt.open(url, version="new", timeout=60).column("n", rank=part, world_size=4)

    with ThreadPoolExecutor(4) as threads:
        assert np.concatenate(list(threads.map(write_part, range(4)))).tolist() == list(range(12))
    assert shardfmt.gc(url, keep=1)["versions"] == ["old"]
    assert {name.split("/")[0] for name in s3.contents("data")} == {"versions", "shards", "index"}
    merged = shardfmt.merge([url, write(tmp_path / "local", [{"n": 12}])], s3.url("merged"))
    assert merged.column("n").tolist() == list(range(13))
