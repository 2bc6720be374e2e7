import datetime as dt
import errno
import os

import numpy as np
import pyarrow as pa
import pytest
import zstandard

import shardfmt
from shardfmt import InputError, StorageError, UsageError, Writer
from tests.support import contents, plain, user_columns, write


def test_the_bytes_do_not_depend_on_how_records_were_batched(tmp_path):
    random = np.random.default_rng(0)
    records = [{"n": n, "tokens": random.integers(0, 50_000, n % 700)} for n in range(4000)]
    write(tmp_path / "rows", records, shard_size="1MiB")
    for size in (37, 4000):
        with Writer(tmp_path / str(size), shard_size="1MiB") as writer:
            for start in range(0, 4000, size):
                writer.write_batch(pa.Table.from_pylist(records[start : start + size]))
        assert contents(tmp_path / str(size)) == contents(tmp_path / "rows")


def test_buffers_may_be_reused_after_a_write(tmp_path):
    record, matrix = {"v": np.zeros(2), "l": [{"a": 0}]}, np.zeros((1, 2))
    with Writer(tmp_path) as writer:
        for n in range(1, 3):
            record["v"][:], record["l"][0]["a"], matrix[:] = n, n, -n
            writer.write(record)
        for n in range(1, 3):
            matrix[:] = -n
            writer.write_batch({"v": matrix})
    read = [(sample["v"][0], sample["l"]) for sample in shardfmt.open(tmp_path)]
    assert read == [(1, [{"a": 1}]), (2, [{"a": 2}]), (-1, None), (-2, None)]


def test_a_dataset_opens_only_once_it_is_whole(tmp_path):
    with pytest.raises(KeyError), Writer(tmp_path, shard_size=10**6) as writer:
        writer.write_batch({"v": np.zeros((2000, 500))})
        assert list(tmp_path.glob("shards/*"))
        with pytest.raises(StorageError, match="has not finished"):
            shardfmt.open(tmp_path)
        raise KeyError
    with pytest.raises(StorageError, match="has not finished"):
        shardfmt.open(tmp_path)
    with pytest.raises(UsageError, match="has failed"):
        writer.close()

    write(tmp_path, [{"n": 1}])
    write(tmp_path.with_name("clean"), [{"n": 1}], overwrite=True)
    assert contents(tmp_path) == contents(tmp_path.with_name("clean"))


def test_an_empty_dataset_opens(tmp_path):
    data = write(tmp_path, [])
    assert (len(data), list(data), data.to_arrow().num_rows) == (0, [], 0)


def test_records_without_keys_are_counted(tmp_path):
    data = write(tmp_path, [{}, {}])
    assert (user_columns(data), data.to_arrow().num_rows) == ([{}, {}], 2)


def test_a_folder_with_other_files_is_refused_and_they_are_never_touched(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/notes.txt").write_text("mine")
    with pytest.raises(StorageError, match=r"not empty: it holds 'shards/notes\.txt'"):
        Writer(tmp_path)
    for n in range(2):
        write(tmp_path, [{"n": n}], overwrite=True)
    assert (tmp_path / "shards/notes.txt").read_text() == "mine"


def test_overwriting_replaces_a_dataset_only_on_success(tmp_path):
    write(tmp_path, [{"n": 0}])
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="already holds a dataset"):
        Writer(tmp_path)
    with pytest.raises(InputError):
        write(tmp_path, [{"n": 1}, {"n": object()}], overwrite=True)
    assert contents(tmp_path) == before
    for n in (1, 1, 2, 3, 4):
        assert user_columns(write(tmp_path, [{"n": n}], overwrite=True)) == [{"n": n}]
        assert len(list(tmp_path.glob("shards/*"))) == 1


@pytest.mark.parametrize("hard_links", [True, False])
def test_of_two_writers_the_first_to_close_stands(tmp_path, monkeypatch, hard_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    writers = [Writer(tmp_path) for _ in range(3)]
    for writer, n in zip(writers, (1, 1, 2), strict=True):
        writer.write({"n": n})
    writers[0].close()
    writers[1].close()
    with pytest.raises(StorageError, match="Another writer"):
        writers[2].close()
    assert user_columns(shardfmt.open(tmp_path)) == [{"n": 1}]


def test_a_full_disk_is_named_and_publishes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=f"Cannot write to {tmp_path}: No space left"):
        write(tmp_path, [{"n": 1}])
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"a": {"b": [{1}]}}, "'a.b' holds a value of type set"),
        ({"a": np.array([1j])}, "'a' holds a value of type complex"),
        ({"a": {1: 2}}, "'a' has the key 1"),
        ([1], "a record must be a dict"),
    ],
)
def test_a_bad_record_is_refused_at_once_and_the_others_are_kept(tmp_path, record, message):
    with Writer(tmp_path) as writer:
        writer.write({"n": 1})
        with pytest.raises(InputError, match=f"record 1: {message}"):
            writer.write(record)
        writer.write({"n": 2})
    assert user_columns(shardfmt.open(tmp_path)) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"v": "a"}, {"v": b"a"}], "record 1: 'v' holds a value of type bytes"),
        ([{"v": dt.datetime(2020, 1, 1)}, {"v": dt.datetime.now(dt.timezone.utc)}], "time zone"),
        ([{"__index__": 4}], "'__index__' is reserved"),
        ([{"n": 1}, {"__id__": "abc"}], "record 1: the name '__id__' is reserved"),
    ],
)
def test_values_that_cannot_be_kept_exactly_are_refused(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        write(tmp_path, records)


@pytest.mark.parametrize(
    ("batch", "message"),
    [({"a": [1], "b": [1, 2]}, "'a' has 1, 'b' has 2"), ({"a": "text"}, r"Use write\(\)")],
)
def test_a_malformed_batch_is_explained(tmp_path, batch, message):
    with pytest.raises(InputError, match=message):
        Writer(tmp_path).write_batch(batch)


def test_samples_written_again_keep_their_ids(tmp_path):
    first = write(tmp_path / "first", [{"n": 1}, {"n": 2}])
    second = write(tmp_path / "second", [sample | {"more": 1} for sample in first] + [{"n": 1}])
    assert [s["__id__"] for s in second] == [first[n]["__id__"] for n in (0, 1, 0)]
    assert second.schema.names == ["n", "more"]


def test_id_fields_decide_the_id(tmp_path):
    data = write(
        tmp_path / "a", [{"k": 1, "r": 0.1}, {"k": 1, "r": 0.2}, {"k": 2}], id_fields=["k"]
    )
    assert data[0]["__id__"] == data[1]["__id__"] != data[2]["__id__"]
    with pytest.raises(InputError, match="record 0: 'key' is one of the id fields"):
        write(tmp_path / "b", [{"k": 1}], id_fields="key")


def test_the_fingerprint_and_the_order_do_not_depend_on_compression(tmp_path, monkeypatch):
    records = [{"text": f"sample {n} " * 40} for n in range(200)]
    first = write(tmp_path / "a", records, shard_size=4000)
    compressor = zstandard.ZstdCompressor
    monkeypatch.setattr(zstandard, "ZstdCompressor", lambda **_: compressor(level=-20))
    second = write(tmp_path / "b", records, shard_size=4000)
    assert contents(tmp_path / "a").keys() != contents(tmp_path / "b").keys()
    assert first.fingerprint == second.fingerprint
    options = {"batch_size": 4, "shuffle": True, "window_size": 20_000}
    streams = [plain(list(shardfmt.StreamingDataset(data, **options))) for data in (first, second)]
    assert streams[0] == streams[1]


def test_indexes_in_several_files_read_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfmt.write.index._SAMPLES_A_FILE", 7)
    monkeypatch.setattr("shardfmt.write.index._RUNS_A_FILE", 3)
    monkeypatch.setattr("shardfmt.write.shards._CHUNK_SIZE", 100)
    records = [{"n": 0}] * 20 + [{"input_ids": [n] * (n % 5)} for n in range(1, 60)]
    data = write(tmp_path, records, shard_size=500)
    assert min(len(data._reader.manifest.runs), len(data._reader.manifest.lengths)) > 2
    rows = shardfmt.StreamingDataset(data, batch_size=2, layout=shardfmt.Pack(8), window_size=2000)
    tokens = sorted(token for row in rows for token in row["input_ids"].tolist() if token)
    assert tokens == [token for record in records for token in record.get("input_ids", [])]
