"""A `map` that returns far more than it is given."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardfmt
from shardfmt import InputError
from tests.support import contents, write_jsonl


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("shardfmt.converters.run.steps._MAPPED_SIZE", 50_000)
    monkeypatch.setattr("shardfmt.converters.run.units._SLICE_SIZE", 100_000)


def returning(record):
    return {"n": record["n"], "data": bytes([record["n"] % 251]) * 100_000}


def changing(record):
    record["data"] = bytes(100_000)
    return record


def changing_deep_down(record):
    record["inner"]["data"] = bytes(100_000)
    return record


class Numbers(shardfmt.Builder):
    def generate(self, unit):
        return ({"n": n, "inner": {"a": 1}} for n in range(150))


@pytest.mark.parametrize("load", [returning, changing, changing_deep_down])
def test_only_a_few_of_maps_results_are_held_at_a_time(tmp_path, load):
    source = write_jsonl(tmp_path / "a.jsonl", Numbers().generate(None))
    shardfmt.convert(source, tmp_path / "warm", workers=1)
    tracemalloc.start()
    try:
        data = shardfmt.convert(Numbers(), tmp_path / "out", map=load, workers=1)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000 and len(data) == 150
    finally:
        tracemalloc.stop()


def test_a_unit_that_grows_is_shared_out_and_each_record_is_mapped_once(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    for first in range(0, 120, 30):
        file = write_jsonl(
            folder / f"{first:03}.jsonl", [{"n": n % 100} for n in range(first, first + 30)]
        )
        file.write_text(file.read_text() + "{\n")
    calls, done = [], []

    def load(record):
        calls.append(record["n"])
        assert record["n"] != 77
        return {"n": record["n"], "data": bytes(10_000)}

    options = {"map": load, "filter": lambda record: record["n"] % 10, "fingerprint": "1"}
    options |= {"skip_bad_rows": True, "deduplicate": True, "progress": lambda *p: done.append(p)}
    with pytest.warns(UserWarning, match="5 bad rows"), ThreadPoolExecutor(3) as threads:
        data = shardfmt.convert(folder, tmp_path / "one", workers=1, **options)
        assert calls == [n % 100 for n in range(120) if n % 10]
        assert done == sorted(done) and len(set(done)) > 10
        shardfmt.convert(folder, tmp_path / "three", executor=threads, **options)
    assert data.column("n").tolist() == [n for n in range(100) if n % 10 and n != 77]
    assert len(list(tmp_path.glob("one/shards/*"))) > 7
    assert contents(tmp_path / "one") == contents(tmp_path / "three")


def test_every_worker_gets_a_part_of_one_small_file(tmp_path):
    def load(record):
        return {"process": os.getpid(), "data": bytes(2**20)}

    source = write_jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(20)])
    data = shardfmt.convert(source, tmp_path / "out", map=load, workers=2)
    assert len(set(data.column("process").tolist()) - {os.getpid()}) == 2


def test_a_rerun_keeps_the_slices_that_were_finished(tmp_path):
    calls, broken = [], tmp_path / "broken"

    def load(record):
        calls.append(record["n"])
        assert record["n"] != 8 or not broken.exists()
        return returning(record)

    source = write_jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(12)])
    broken.touch()
    with pytest.raises(InputError, match="line 9: map raised"):
        shardfmt.convert(source, tmp_path / "out", map=load, workers=1)
    broken.unlink()
    data = shardfmt.convert(source, tmp_path / "out", map=load, workers=1)
    assert data.column("n").tolist() == [*range(12)] and calls.count(5) == 1
