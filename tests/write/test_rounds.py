"""Parts that overwrite or append again and again in one attempt are never mixed."""

import itertools
import os

import pytest

import shardfmt
from shardfmt import InputError, StorageError, Writer
from shardfmt.write import parts, publisher

KINDS = [{"overwrite": True}, {"overwrite": True, "version": "latest"}, {"append": True}]


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)


def begin(path, part, value, **options):
    writer = Writer(path, part=part, parts=2, attempt="one", **options)
    writer.write({"n": value})
    return writer


def as_a_new_process():
    parts._LAST_CLOSED.get().clear()


def numbers(path):
    return [sample["n"] for sample in shardfmt.open(path)]


@pytest.mark.parametrize(
    ("options", "is_one_process"), list(zip(KINDS, [True, False, True], strict=True)), ids=str
)
def test_in_every_order_a_version_holds_one_round(tmp_path, options, is_one_process):
    """Each of two ranks opens and closes two rounds. Rank 0 takes the first step."""
    refused = set()
    for turns in itertools.combinations(range(7), 3):
        path, writers, steps = tmp_path / str(turns), {}, [0, 0]
        for rank in [0, *(int(turn not in turns) for turn in range(7))]:
            round_number, is_closing = divmod(steps[rank], 2)
            steps[rank] += 1
            if not is_one_process:
                as_a_new_process()
            if not is_closing:
                writers[rank] = begin(path, rank, round_number, **options)
            elif round_number and steps[1 - rank] < 2:
                with pytest.raises(StorageError, match="still waiting for the others"):
                    writers[rank].close()
                refused.add(turns)
            else:
                writers[rank].close()
        expected = [0, 0] if turns in refused else [0, 0] * ("append" in options) + [1, 1]
        assert numbers(path) == expected, turns
    assert 0 < len(refused) < 20


@pytest.mark.parametrize("first", [{}, {"version": "first"}], ids=str)
@pytest.mark.parametrize("then", ["append", "overwrite"])
def test_a_round_also_waits_for_one_of_another_kind(tmp_path, first, then):
    begin(tmp_path, 0, 0, **first).close()
    with pytest.raises(StorageError, match="still waiting for the others"):
        begin(tmp_path, 0, 1, **{then: True}).close()
    early = begin(tmp_path, 0, 1, **{then: True})
    begin(tmp_path, 1, 0, **first).close()
    early.close()
    begin(tmp_path, 1, 1, **{then: True}).close()
    assert numbers(tmp_path) == [0, 0] * (then == "append") + [1, 1]


def test_a_round_with_the_same_samples_is_still_a_new_round(tmp_path):
    begin(tmp_path, 0, 7, overwrite=True).close()
    with pytest.raises(StorageError, match="still waiting for the others"):
        begin(tmp_path, 0, 7, overwrite=True).close()


def test_two_rounds_may_be_open_at_once(tmp_path):
    first, second = (begin(tmp_path, 0, n, overwrite=True) for n in (0, 1))
    first.close()
    begin(tmp_path, 1, 0, overwrite=True).close()
    second.close()
    begin(tmp_path, 1, 1, overwrite=True).close()
    assert numbers(tmp_path) == [1, 1]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_part_that_a_scheduler_runs_twice_counts_once(tmp_path, options):
    for part in (0, 0, 1):
        as_a_new_process()
        begin(tmp_path, part, part, **options).close()
    assert numbers(tmp_path) == [0, 1] and not (tmp_path / "pending").exists()


def test_a_round_whose_commit_died_is_committed_by_a_rerun(tmp_path, monkeypatch):
    begin(tmp_path, 0, 0, overwrite=True).close()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(publisher.Publisher, "publish", lambda *_: 1 / 0)
        begin(tmp_path, 1, 1, overwrite=True).close()
    begin(tmp_path, 1, 1, overwrite=True).close()
    assert numbers(tmp_path) == [0, 1] and not (tmp_path / "pending").exists()


def test_a_part_whose_type_clashed_can_be_run_again(tmp_path):
    begin(tmp_path, 0, 0, overwrite=True).close()
    with pytest.raises(InputError):
        begin(tmp_path, 1, "1", overwrite=True).close()
    begin(tmp_path, 1, 1, overwrite=True).close()
    assert numbers(tmp_path) == [0, 1]
