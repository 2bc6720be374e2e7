"""Disks without hard links, such as blobfuse and gcsfuse."""

import errno
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardfmt
from shardfmt.storage.local import LocalStore
from tests.support import contents, write


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def no_links(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: None)


def interpose(patch, before_each):
    """Call `before_each` ahead of every operation with which files change or are looked at."""

    def watched(operation):
        return lambda *arguments, **options: before_each() or operation(*arguments, **options)

    for holder, name in [(Path, "replace"), (Path, "unlink"), (Path, "touch"), (os, "listdir")]:
        patch.setattr(holder, name, watched(getattr(holder, name)))


def from_step(step, action):
    steps = itertools.count()
    return lambda: action(next(steps) - step)


def die(steps_since):
    if steps_since >= 0:  # Nor does a dead process clean up.
        raise Killed


def test_a_kill_at_any_step_leaves_the_old_versions_and_a_rerun_succeeds(tmp_path):
    for step in itertools.count():
        path = tmp_path / str(step)
        write(path, [{"n": 0}])
        try:
            with pytest.MonkeyPatch.context() as patch:
                interpose(patch, from_step(step, die))
                write(path, [{"n": 1}], append=True)
            break
        except Killed:
            assert all(contents(path / "versions").values())
        if len(shardfmt.open(path)) == 1:
            write(path, [{"n": 1}], append=True)
        shardfmt.gc(path, grace_hours=0)
        assert shardfmt.open(path).column("n").tolist() == [0, 1]
        assert not [name for name in contents(path) if name.endswith(".tmp")]
    assert step > 6


@pytest.mark.parametrize("step", range(4))
def test_a_rival_that_runs_between_any_two_steps_never_wins_as_well(tmp_path, monkeypatch, step):
    store, won = LocalStore(str(tmp_path)), {}

    def rival(steps_since):
        if steps_since == 0:
            won[b"rival"] = store.create("a/file", b"rival")

    interpose(monkeypatch, from_step(step, rival))
    won[b"ours"] = store.create("a/file", b"ours")
    assert won == {b"rival": True, b"ours": False}
    assert contents(tmp_path) == {"a/file": b"rival"}


def test_of_racing_writers_exactly_one_wins(tmp_path):
    store, together = LocalStore(str(tmp_path)), threading.Barrier(4)

    def race(number):
        together.wait()
        return [store.create(str(name), bytes([number])) for name in range(50)]

    with ThreadPoolExecutor(4) as threads:
        for name, won in enumerate(zip(*threads.map(race, range(4)), strict=True)):
            assert won.count(True) == 1 and store.read(str(name)) == bytes([won.index(True)])
