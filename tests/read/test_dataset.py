import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest

import shardfmt
from shardfmt import StorageError
from tests.support import plain, python, write


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = ({"n": n, "text": f"{n:04}" * 250, "list": [n] * (n % 4)} for n in range(3000))
    return write(tmp_path_factory.mktemp("data"), records, shard_size="1MiB")


def test_every_way_to_read_gives_the_same_samples(data):
    samples = plain(list(data))
    assert [(s["n"], s["__index__"]) for s in samples] == [(n, n) for n in range(3000)]
    chosen = [2999, 0, 1500, 0, -1, 700]
    assert plain(data.take(np.array(chosen))) == plain([data[n] for n in chosen])
    assert plain(data.take(chosen)) == [samples[n] for n in chosen]
    assert plain(data[10:2000:300]) == samples[10:2000:300]
    assert data.to_arrow(ids=True).to_pylist() == [
        {key: value for key, value in sample.items() if key != "__index__"} for sample in samples
    ]
    assert data.to_arrow().schema == data.schema
    assert data.to_arrow(columns=["n"]).column_names == ["n"]


def test_one_sample_costs_one_block(data, monkeypatch):
    fresh, sizes = copy.deepcopy(data), []
    fresh[1500]
    read = type(fresh._reader.store).read
    monkeypatch.setattr(
        type(fresh._reader.store), "read", lambda *a: sizes.append(a[3]) or read(*a)
    )
    assert [fresh[n]["n"] for n in (1500, 1900)] == [1500, 1900]
    assert len(sizes) == 1 and sizes[0] < fresh._reader.manifest.shards[1].size / 3


def test_arrays_have_the_schemas_type_and_are_the_users_to_change(data):
    first = data[3]["list"]
    first += 1
    assert (first.dtype, data[3]["list"].tolist()) == (np.int64, [3, 3, 3])


def test_bad_positions_are_explained(data):
    with pytest.raises(IndexError, match="no sample 3000: there are 3,000"):
        data[3000]
    with pytest.raises(TypeError, match="to_arrow"):
        data["text"]


def test_an_open_dataset_survives_pickling_and_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write("a b#?%20", [{"n": 1}])
    monkeypatch.chdir("/")
    assert pickle.loads(pickle.dumps(data))[0]["n"] == 1


def test_a_split_is_a_subfolder(tmp_path):
    write(tmp_path / "train", [{"n": 1}])
    write(tmp_path / "test", [{"n": 2}])
    assert shardfmt.open(tmp_path, split="test")[0]["n"] == 2
    for split, fault in {None: "its subfolders do", "dev": "dev holds no dataset"}.items():
        with pytest.raises(StorageError, match=f"{fault}.*\n.*with one of 'test', 'train'"):
            shardfmt.open(tmp_path, split=split)


def test_a_path_without_a_dataset_is_named(tmp_path):
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(StorageError, match="nothing holds no dataset"):
        shardfmt.open(tmp_path / "nothing")
    with pytest.raises(StorageError, match=r"a\.jsonl is a file.*convert"):
        shardfmt.open(tmp_path / "a.jsonl")


def test_plain_pyarrow_reads_the_shards(data):
    paths = [data._reader.store.locate(shard.file) for shard in data._reader.manifest.shards]
    tables = [pa.ipc.open_stream(pa.input_stream(path)).read_all() for path in paths]
    assert len(tables) > 2
    assert [n for table in tables for n in table["n"].to_pylist()] == list(range(3000))


def test_only_streaming_imports_torch(tmp_path):
    code = (
        "import sys, shardfmt, pyarrow; shardfmt.Pack(8); shardfmt.Writer\n"
        "shardfmt.convert(pyarrow.table({'text': ['a']}), sys.argv[1], tokenizer='bytes')[0]\n"
        "print('torch' in sys.modules)"
    )
    assert python("-c", code, tmp_path).stdout == "False\n"
