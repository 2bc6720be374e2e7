import pickle

import pytest

import shardfmt
from shardfmt.read.reader import Reader
from tests.support import write


def test_each_id_finds_its_first_sample_and_the_data_is_read_once(tmp_path, monkeypatch):
    data = write(tmp_path, [{"n": n % 200} for n in range(300)], shard_size=1000)
    samples = list(data)
    assert data.find("0" * 32) is None
    monkeypatch.delattr(Reader, "fetch_runs")
    assert [data.find(each["__id__"].upper()) for each in samples] == samples[:200] + samples[:100]
    assert len(pickle.dumps(data)) < len(pickle.dumps(data._reader)) + 200


def test_ids_that_differ_in_one_byte_or_end_in_zeros_are_told_apart(tmp_path):
    ids = [f"{byte << shift:032x}" for shift in (120, 0, 64, 56, 8) for byte in (255, 1)]
    data = write(tmp_path, [{"__id__": each, "n": 0} for each in [*ids, "0" * 32]])
    assert [data.find(each)["__index__"] for each in [*ids, "0" * 32]] == list(range(11))
    assert data.find("f" * 32) is None


@pytest.mark.parametrize("bad", [3, "abc", None, "g" * 32])
def test_what_is_no_id_is_refused(tmp_path, bad):
    with pytest.raises(shardfmt.UsageError, match="An id is 32 hex digits"):
        write(tmp_path, []).find(bad)
