"""`shardfmt trace`, on the states of real runs."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import shardfmt
from shardfmt import Pack, UsageError
from shardfmt.cli import app
from tests.support import loader, write

TEXTS = [f"Text {n} \x1b[2J" + "x" * n for n in range(12)]


def trace(*arguments):
    return CliRunner().invoke(app, ["trace", *map(str, arguments)], catch_exceptions=False)


def pieces(*arguments):
    return [json.loads(line) for line in trace(*arguments, "--json").stdout.splitlines()]


def saved(run, path):
    path.write_text(json.dumps(run.state_dict()))
    return path


@pytest.fixture
def data(tmp_path):
    records = pa.table({"text": TEXTS})
    return shardfmt.convert(records, tmp_path / "data", tokenizer="bytes", workers=1)


def test_a_step_is_shown_as_the_text_that_a_rank_got(data, tmp_path):
    options = {"batch_size": 2, "shuffle": True, "steps": 9, "rank": 1, "world_size": 2}
    run = loader(data, layout=Pack(16, strategy="concat"), **options)
    batches, common = list(run), (saved(run, tmp_path / "state.json"), tmp_path / "data")
    found = pieces(*common, "--step", 1, "--rank", 1, "--decode")
    tokens = batches[1]["input_ids"].flatten().tolist()
    assert "".join(each.pop("text") for each in found) == "".join(
        "<eos>" if token == 256 else chr(token) for token in tokens
    )
    assert found == run.samples_at(1, rank=1)
    shown = trace(*common, "--step", 0, "--step", 1, "--decode").stdout
    assert f"--- Step 1, rank 1, row 0: sample {found[0]['index']} of {common[1]}" in shown
    assert "\\u001b" in shown
    assert "\x1b" not in shown

    every, wanted = [each for step in range(9) for each in run.samples_at(step)], data[5]["__id__"]
    assert pieces(*common, "--id", wanted) == [each for each in every if each["id"] == wanted]
    assert "No step so far" in trace(*common, "--id", "0" * 32).stderr


def test_plain_samples_are_shown_as_records_from_a_trainers_checkpoint(tmp_path):
    run = loader(write(tmp_path / "data", [{"n": n} for n in range(5)]), batch_size=2)
    list(run)
    entry = {"stateful_callbacks": {"Shardfmt": {"state": run.state_dict()}}}
    (tmp_path / "trainer_state.json").write_text(json.dumps(entry))
    found = pieces(tmp_path, tmp_path / "data", "--step", 2, "--step", 3, "--decode")
    assert [each["sample"] for each in found] == [{"n": 4}, {"n": 0}, {"n": 1}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_stand_for_the_views_that_a_run_used(data, tmp_path, encoding):
    ids, mask = [data[n]["__id__"] for n in (0, 1)], np.arange(len(data)) > 3
    first, second = (loader(each, batch_size=2) for each in (data.select(mask), data.exclude(ids)))
    seen = list(islice(first, 1))
    second.load_state_dict(first.state_dict(), allow_changes=True, earlier=[data.select(mask)])
    seen += islice(second, 1)
    (tmp_path / "ids.txt").write_bytes("\r\n".join([*ids, "", ""]).encode(encoding))
    np.save(tmp_path / "mask.npy", mask)
    common = saved(second, tmp_path / "state.json"), tmp_path / "data", "--step", 0, "--step", 1
    with pytest.raises(UsageError, match=r"(?s)selection.*--exclude"):
        trace(*common)
    found = pieces(*common, "--exclude", tmp_path / "ids.txt", "--select", tmp_path / "mask.npy")
    assert [each["index"] for each in found] == [n for b in seen for n in b["__index__"].tolist()]


def test_a_file_of_the_wrong_kind_is_named(data, tmp_path):
    state = saved(loader(data, batch_size=2), tmp_path / "state.json")
    np.save(pickled := tmp_path / "objects.npy", np.array([{}]))
    (other := tmp_path / "other.json").write_text("[]")
    for (path, *options), message in {
        (pickled,): "objects.npy is not JSON",
        (tmp_path,): "no checkpoint of Trainer's",
        (other,): "not a state of a StreamingDataLoader",
        (state, "--select", pickled): "objects.npy is not an array",
        (state, "--exclude", other): "other.json: ",
        (state, "--id", "0" * 32): "Pass --step",
    }.items():
        with pytest.raises(UsageError, match=message):
            trace(path, tmp_path / "data", "--step", 0, *options)


def test_a_selection_and_several_lists_of_ids_combine(data, tmp_path):
    np.save(tmp_path / "kept.npy", kept := np.arange(1, len(data)))
    options, view = ["--select", tmp_path / "kept.npy"], data.select(kept)
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_text(data[number]["__id__"])
        options += ["--exclude", tmp_path / f"{number}.txt"]
        view = view.exclude([data[number]["__id__"]])
    batch = next(iter(run := loader(view, batch_size=2)))
    found = pieces(saved(run, tmp_path / "state.json"), tmp_path / "data", "--step", 0, *options)
    assert [each["index"] for each in found] == batch["__index__"].tolist() == [3, 4]
