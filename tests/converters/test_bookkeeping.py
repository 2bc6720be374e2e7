"""Folders whose own records show that some of their files are stale, or missing."""

import gzip
import json
from contextlib import nullcontext
from glob import glob

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardfmt
from shardfmt import InputError
from tests.converters.reading import read, saved
from tests.converters.test_mds import RECORDS, small_mds
from tests.storage.conftest import s3, s3_port  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*not made a column")


def parts(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"name": [name]}), folder / name)
    return folder


def names(source):
    return [record["name"] for record in read(source)]


def commit(table, number, *actions):
    saved(table / f"_delta_log/{number:020}.json", "\n".join(map(json.dumps, actions)))


def add(path, **more):
    return {"add": {"path": path, **more}}


def remove(path):
    return {"remove": {"path": path}}


@pytest.fixture
def delta(tmp_path):
    table = parts(tmp_path / "t", "a.parquet", "b.parquet", "k=x y/c.parquet", "k=x y/d.parquet")
    parts(table, "never committed.parquet")
    commit(table, 0, add("a.parquet"), add("b.parquet"), add("k=x%20y/c.parquet"))
    commit(table, 1, add("b.parquet"), remove("b.parquet"), remove("a.parquet"))
    commit(table, 2, remove("k=x%20y/c.parquet"), add("k=x%20y/d.parquet"))
    return table


LIVE = ["b.parquet", "k=x y/d.parquet"]


def test_a_delta_table_gives_its_live_rows_also_from_above_or_below(delta):
    assert names(delta) == names(delta.parent) == LIVE
    assert names(delta / "k=x y") == LIVE[1:]


def test_a_delta_table_on_s3_gives_its_live_rows(s3, delta):  # noqa: F811
    url = s3.upload(delta, "t")
    assert names(url) == LIVE
    assert names(f"{url}/k=x y") == LIVE[1:]
    with pytest.warns(UserWarning, match=r"do not count 'a\.parquet'"):
        assert len(names(f"{url}/*.parquet")) == 3


def test_stale_files_that_are_named_are_converted_with_one_warning(delta, tmp_path):
    assert names(delta / "b.parquet") == LIVE[:1]
    pattern = f"{delta}/**/?.parquet"
    for number, source in enumerate([pattern, glob(pattern, recursive=True)]):
        with pytest.warns(UserWarning, match=r"count 'a\.parquet', 'k=x y/c\.parquet' a") as given:
            assert len(shardfmt.convert(source, tmp_path / str(number), workers=1)) == 4
        assert len(given) == 1


@pytest.mark.parametrize("form", ["single", "parts", "sidecar"])
def test_a_delta_checkpoint_stands_for_the_commits_before_it(delta, form):
    log, live = delta / "_delta_log", [add("b.parquet"), add("k=x%20y/c.parquet")]
    for number in (0, 1):
        (log / f"{number:020}.json").unlink()
    with pytest.raises(InputError, match="the Delta log lacks the commit 0"):
        names(delta)
    start = f"{1:020}.checkpoint"
    files = {f"{start}.parquet": live}
    if form == "parts":
        files = {f"{start}.{n + 1:010}.{2:010}.parquet": live[n : n + 1] for n in range(2)}
        files[f"{2:020}.checkpoint.{1:010}.{2:010}.parquet"] = [add("a.parquet")]  # Unfinished.
    elif form == "sidecar":
        files = {"_sidecars/s.parquet": live}
        saved(log / f"{start}.{'a' * 36}.json", '{"sidecar": {"path": "s.parquet"}}')
        (log / "_sidecars").mkdir()
    for name, actions in files.items():
        pq.write_table(pa.Table.from_pylist(actions), log / name)
    assert names(delta) == LIVE


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (add("b.parquet", deletionVector={"cardinality": 1}), "deletes rows of 'b.parquet'"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "gives the col"),
        (add("s3://other/e.parquet"), "names .* by a full path"),
        (add("../outside.parquet"), "lists '../outside.parquet', not found"),
        (add("e.parquet"), "lists 'e.parquet', not found"),
        ({"add": 5}, "cannot be read at"),
    ],
)
def test_a_delta_table_that_its_files_alone_cannot_give_is_refused(delta, action, message):
    parts(delta.parent, "outside.parquet")
    commit(delta, 3, action)
    with pytest.raises(InputError, match=f"t: the Delta log {message}"):
        names(delta)


@pytest.mark.parametrize(
    ("totals", "old_name", "message"),
    [
        ({"total-data-files": "2"}, "name", None),
        ({"total-data-files": "1"}, "name", "counts 1 live data files, but the folder holds 2"),
        ({"total-data-files": "2", "total-delete-files": "1"}, "name", "deletes rows"),
        ({"total-data-files": "2"}, "title", "has renamed or dropped columns"),
    ],
)
def test_an_iceberg_table_is_read_only_if_all_its_files_are_live(
    tmp_path, totals, old_name, message
):
    files = ["data/a.parquet", "data/k=1/b.parquet"]
    columns = enumerate([old_name, "name"])
    metadata = {
        "current-snapshot-id": 7,
        "snapshots": [{"snapshot-id": 6, "summary": {}}, {"snapshot-id": 7, "summary": totals}],
        "current-schema-id": 1,
        "schemas": [{"schema-id": n, "fields": [{"id": 1, "name": name}]} for n, name in columns],
    }
    saved(tmp_path / "metadata/v9.metadata.json", "{}")
    saved(tmp_path / "metadata/v10.gz.metadata.json", gzip.compress(json.dumps(metadata).encode()))
    for source in (parts(tmp_path, *files), tmp_path / "data"):
        if message:
            with pytest.raises(InputError, match=f"the Iceberg metadata {message}"):
                names(source)
        else:
            assert names(source) == files


def test_a_hudi_table_gives_the_newest_committed_file_of_each_group(tmp_path):
    files = [f"p/{group}-0_0-1-2_{time}.parquet" for group, time in ["a1", "a2", "a3", "b1"]]
    for instant in ["1.commit", "1.inflight", "2.commit", "3.commit.requested", "3.inflight"]:
        saved(tmp_path / ".hoodie" / instant, "")
    assert names(parts(tmp_path, *files)) == [files[1], files[3]]
    for sign, message in [(".hoodie/4.replacecommit", "replaced"), ("p/.b-0_1.log.1_0", "log f")]:
        saved(tmp_path / sign, "")
        with pytest.raises(InputError, match=f"the Hudi timeline has .*{message}"):
            names(tmp_path)


def test_sparks_commit_records_leave_out_what_failed_or_was_replaced(tmp_path):
    stream = parts(tmp_path / "stream", "a.parquet", "failed.parquet")
    saved(stream / "_spark_metadata/0", 'v1\n{"path": "s3a://moved/a.parquet", "action": "add"}')
    assert names(stream) == ["a.parquet"]
    old, new, retried, failed = (f"part-tid-{n}-{k}.parquet" for k, n in enumerate([1, 2, 2, 3]))
    batch = parts(tmp_path / "batch", old, new, retried, failed)
    saved(batch / "_committed_1", json.dumps({"added": [old], "removed": []}))
    saved(batch / "_committed_2", json.dumps({"added": [new], "removed": [old]}))
    saved(batch / "_started_3", "")
    assert names(batch) == [new]


def test_hugging_faces_caches_are_left_out_and_its_missing_files_named(tmp_path):
    parts(tmp_path, "json-train.arrow", "cache-0123456789abcdef.arrow")
    saved(tmp_path / "dataset_info.json", "{}")
    assert names(tmp_path) == ["json-train.arrow"]
    saved(tmp_path / "state.json", '{"_data_files": [{"filename": "data.arrow"}]}')
    with pytest.raises(InputError, match=r"state\.json lists 'data\.arrow', not found"):
        names(tmp_path)
    saved(tmp_path / "state.json", '{"_data_files": [{"filen')
    with pytest.raises(InputError, match=r"state\.json cannot be read"):
        names(tmp_path)


@pytest.mark.parametrize(
    "sign",
    [
        *["_temporary/0/task_1/part-1.parquet", ".cache/huggingface/download/x.1f.incomplete"],
        *["b.parquet.part", "b.parquet.crdownload", "a.parquet.aria2", "b.parquet.6eF5b5da"],
        *["b.parquet_.gstmp", "b.parquet._COPYING_", ".b.parquet.Xy12zQ", "b.parquet.tmp"],
    ],
)
def test_a_folder_that_is_still_being_written_is_refused_and_its_glob_warns(tmp_path, sign):
    saved(parts(tmp_path, "a.parquet") / sign, "")
    with pytest.raises(InputError, match="shows that a writer or a download has not finished"):
        names(tmp_path)
    with pytest.warns(UserWarning, match="has not finished"):
        assert names(tmp_path / "*.parquet") == ["a.parquet"]


@pytest.mark.parametrize(
    "other", ["a.parquet.tmp", "film.mp4.part", "a.parquet.20240101", ".a.parquet.crc", "_SUCCESS"]
)
def test_other_leftovers_are_no_sign_of_missing_data(tmp_path, other):
    saved(parts(tmp_path, "a.parquet") / other, "")
    with nullcontext() if other[0] in "._" else pytest.warns(UserWarning, match="Skipped in"):
        assert names(tmp_path) == ["a.parquet"]


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        (["0-of-2", "1-of-2"], None),
        (["1-of-2", "2-of-2"], None),
        (["00000-of-00008", "00003-of-00008"], "one of 8 files, but 6 of them, such as number 1,"),
        (["1-of-3", "3-of-3"], "such as number 2,"),
        (["0-of-1", "0-of-2", "1-of-2"], "more than one save"),
        ([f"0-of-1-{digit * 16}" for digit in "ab"], "more than one save"),
    ],
)
def test_numbered_files_must_be_one_whole_series(tmp_path, numbers, message):
    files = [f"data-{number}.parquet" for number in numbers]
    assert names(parts(tmp_path, *files) / files[0]) == files[:1]
    if message:
        with pytest.raises(InputError, match=message):
            names(tmp_path)
        with pytest.warns(UserWarning, match=message):
            assert names(tmp_path / "*") == files
    else:
        assert names(tmp_path) == names(tmp_path / "*") == files


def test_a_choice_from_a_whole_series_gets_no_warning(tmp_path):
    parts(tmp_path, *(f"data-{number}-of-3.parquet" for number in range(3)))
    assert len(names(tmp_path / "data-[01]-*")) == 2


def test_mds_shards_that_no_index_lists_do_not_vanish_without_a_word(tmp_path):
    small_mds(small_mds(tmp_path / "nested") / "inner")
    with pytest.warns(UserWarning, match=r"Skipped .*'inner/index\.json'"):
        assert read(tmp_path / "nested") == RECORDS
    small_mds(tmp_path / "parts/0")
    (small_mds(tmp_path / "parts/1") / "index.json").unlink()
    with pytest.raises(InputError, match=r"parts/1 holds MDS shards but no index\.json"):
        read(tmp_path / "parts")


def test_a_title_with_two_numbers_is_no_series(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("best-1-of-16", "top_100_of_2024"):
        (tmp_path / f"in/{name}.jsonl").write_text('{"n": 1}\n')
    assert len(shardfmt.convert(tmp_path / "in", tmp_path / "out", workers=1)) == 2
