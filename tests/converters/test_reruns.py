"""A rerun returns the dataset if nothing has changed, and never if something has."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest

import shardfmt
from shardfmt import StorageError, UsageError

TABLE = pa.table({"n": [0]})

PRELUDE = """
import argparse, collections, contextlib, functools, os, types
def add(record, k=0): return {"n": record["n"] + k}
"""
ARGUMENTS = "args = argparse.Namespace(k=@, local_rank=RANK)\n"

# Each makes a function `f` that adds @ to a record's n.
WAYS = {
    "arguments handed on": ARGUMENTS + "def g(r, a): return add(r, a.k)\nf = lambda r: g(r, args)",
    "arguments as a dict": ARGUMENTS + "f = lambda r: add(r, vars(args)['K'.lower()])",
    "arguments' own dict": ARGUMENTS + "f = lambda r: add(r, [*args.__dict__.values()][0])",
    "inner arguments": ARGUMENTS
    + "top = argparse.Namespace(a=args)\ndef g(a): return a.k\nf = lambda r: add(r, g(top.a))",
    "an argument that is called rank": "args = argparse.Namespace(rank=@)\n"
    "def g(r, a): return add(r, a.rank)\nf = lambda r: g(r, args)",
    "a wrapped partial": "f = functools.update_wrapper(functools.partial(add, k=@), add)",
    "a decorator's object": "class Plus:\n"
    " def __init__(self, g, k): functools.update_wrapper(self, g); self.k = k\n"
    " def __call__(self, r): return self.__wrapped__(r, self.k)\nf = Plus(add, @)",
    "a library's closure": "class Set(contextlib.ContextDecorator):\n"
    " def __init__(self, k): self.k = k\n def __enter__(self): os.k = self.k\n"
    " def __exit__(self, *_): del os.k\nf = Set(@)(lambda r: add(r, os.k))",
    "a class without a module": "class C:\n def __call__(self, r): return add(r, @)\nf = C()",
    "a default": "d = collections.defaultdict(lambda: @)\n"
    "f = lambda r: add(r, d.default_factory())",
    "a dict's attribute": "class D(dict): pass\nd = D()\nd.k = @\nf = lambda r: add(r, d.k)",
    "a mapping's proxy": "d = types.MappingProxyType({'k': @})\nf = lambda r: add(r, d['k'])",
    "a dict's view": "v = {@: 0}.keys()\nf = lambda r: add(r, sum(v))",
    "an object that is not pickled": "class C:\n def __getstate__(self): raise TypeError\n"
    "c = C()\nc.k = @\nf = lambda r: add(r, c.k)",
    "deep nesting": "v = @\nfor _ in range(150): v = [v]\nf = lambda r: add(r, int(str(v)[150]))",
    "deep in a set": "s = {(((((@,),),),),)}\nf = lambda r: add(r, int(str(s)[6]))",
    "a computed name": "def g_a(r): return add(r, @)\nf = lambda r: globals()['G_A'.lower()](r)",
    "the environment": "os.environ['PLUS'] = '@'\nf = lambda r: add(r, int(os.environ['PLUS']))",
    "a module's setting": "import settings\nsettings.k = @\ndef g(r, m): return add(r, m.k)\n"
    "f = lambda r: g(r, settings)",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_value_is_noticed_however_a_function_reaches_it(tmp_path, monkeypatch, way):
    (tmp_path / "settings.py").write_text("k = 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PLUS", "0")

    def function(value, rank=0):
        exec(PRELUDE + WAYS[way].replace("@", str(value)), scope := {"RANK": rank})
        return scope["f"]

    first = function(1)
    for same in (first, first, function(1, rank=1)):
        assert shardfmt.convert(TABLE, tmp_path / "out", map=same, workers=1)[0]["n"] == 1
    with pytest.raises(StorageError, match=r"changed: the map function\..*fingerprint="):
        shardfmt.convert(TABLE, tmp_path / "out", map=function(2), workers=1)


@pytest.mark.filterwarnings("ignore:The map function keeps state")
def test_a_counter_counts_by_its_first_value(tmp_path):
    def counting(count):
        def number(record):
            nonlocal count
            count += 1
            return {"n": count}

        return number

    for function in [counting(0)] * 2:
        assert shardfmt.convert(TABLE, tmp_path, map=function, workers=1)[0]["n"] == 1
    with pytest.raises(StorageError, match="changed: the map function"):
        shardfmt.convert(TABLE, tmp_path, map=counting(5), workers=1)


def test_a_rerun_says_what_it_cannot_compare(tmp_path, recwarn):
    with closing(sqlite3.connect(":memory:")) as database:
        call = {"map": lambda r: {"n": database.execute("select 1").fetchone()[0]}, "workers": 1}
        for out, more in [("a", {}), ("b", {"fingerprint": 1}), ("b", {"fingerprint": 1})]:
            shardfmt.convert(TABLE, tmp_path / out, **call | more)
        assert not recwarn
        with pytest.warns(UserWarning, match="cannot be compared, of the type 'Connection'"):
            shardfmt.convert(TABLE, tmp_path / "a", **call)


def test_a_fingerprint_stands_for_the_code_but_not_for_the_input_or_the_options(tmp_path):
    class Noisy(shardfmt.Builder):
        def __init__(self, count):
            self.count, self.noise = count, os.urandom(8)

        def units(self, split):
            return range(self.count)

        def generate(self, unit):
            yield {"n": unit}

    def convert(count=2, **changes):
        noise = os.urandom(8)
        options = {"map": lambda record: noise and record, "fingerprint": "v1", "workers": 1}
        return shardfmt.convert(Noisy(count), tmp_path, **options | changes)

    assert convert().fingerprint == convert().fingerprint
    for changes, named in [
        ({"fingerprint": "v2"}, "the fingerprint"),
        ({"fingerprint": None}, "the fingerprint"),
        ({"count": 3}, "the builder's code or units"),
        ({"map": None}, "the map function"),
    ]:
        with pytest.raises(StorageError, match=rf"changed: {named}\."):
            convert(**changes)
    with pytest.raises(UsageError, match="fingerprint must be a text"):
        convert(fingerprint=object())


@pytest.mark.parametrize(
    ("variables", "converts_again"),
    [
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0}, True),  # A batch script.
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290}, True),  # salloc
        ({"SLURM_NTASKS": 8, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}, True),
        ({"SLURM_NTASKS": 8, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8}, False),
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 3}, False),
        ({"OMPI_COMM_WORLD_SIZE": 2}, False),
        ({"PMI_SIZE": 2}, False),
    ],
    ids=str,
)
def test_overwrite_converts_again_in_a_single_process(
    tmp_path, monkeypatch, recwarn, variables, converts_again
):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    call = {"map": lambda record: {"noise": os.urandom(8)}, "overwrite": True, "workers": 1}
    first, second = (shardfmt.convert(TABLE, tmp_path, **call).fingerprint for _ in range(2))
    assert (first != second) == converts_again and not recwarn


def test_a_rank_warns_if_overwrite_keeps_a_dataset_from_before_its_launch(tmp_path, monkeypatch):
    shardfmt.convert(TABLE, tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("shardfmt.converters.run.launcher.start_time", lambda: float("inf"))
    with pytest.warns(UserWarning, match="kept in spite of overwrite"):
        shardfmt.convert(TABLE, tmp_path, overwrite=True)


class Downloads(shardfmt.Builder):
    def __init__(self, cache_dir, name="a"):
        self.cache_dir, self.name = cache_dir, name

    def generate(self, unit):
        (file := Path(self.cache_dir, "files", self.name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("1")
        yield {"n": int(file.read_text())}


@pytest.mark.parametrize("exists", [False, True])
def test_a_builders_own_cache_is_no_input(tmp_path, exists):
    cache = tmp_path / "cache"
    if exists:
        cache.mkdir()
    for name in "aabab":
        assert len(shardfmt.convert(Downloads(cache, name), tmp_path / name)) == 1
    shutil.rmtree(cache)
    shardfmt.convert(Downloads(cache), tmp_path / "a")
    assert not cache.exists()


@pytest.mark.parametrize("changed", ["raw.txt", "more.txt"])
def test_the_files_beside_a_builders_own_are_still_input(tmp_path, changed):
    (folder := tmp_path / "data").mkdir()
    (folder / "raw.txt").write_text("1")
    for _ in range(2):
        shardfmt.convert(Downloads(folder), tmp_path / "out")
    (folder / changed).write_text("2")
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(Downloads(folder), tmp_path / "out")


def test_a_file_that_a_field_of_a_unit_names_is_input(tmp_path):
    @dataclass
    class Part:
        path: Path

    class Parts(shardfmt.Builder):
        def units(self, split):
            return [Part(tmp_path / "a.txt")]

        def generate(self, unit):
            yield {"text": unit.path.read_text()}

    (tmp_path / "a.txt").write_text("1")
    for _ in range(2):
        shardfmt.convert(Parts(), tmp_path / "out")
    (tmp_path / "a.txt").write_text("2")
    with pytest.raises(StorageError, match="changed: the input"):
        shardfmt.convert(Parts(), tmp_path / "out")


def test_a_rerun_notices_the_arguments_of_the_command_line(tmp_path, monkeypatch):
    def convert(number):
        monkeypatch.setattr("sys.argv", ["train.py", number])
        return shardfmt.convert(TABLE, tmp_path, map=lambda _: {"n": sys.argv[1]}, workers=1)

    assert convert("2")[0]["n"] == convert("2")[0]["n"] == "2"
    with pytest.raises(shardfmt.ShardfmtError, match="map"):
        convert("5")
