"""A rerun must know the conversions that release 0.1.0 made. Never make them with a later one."""

import json
import shutil
import sys
import warnings
from importlib.metadata import version

import pytest

import shardfmt
from tests.golden.conversions import calls
from tests.support import ROOT, contents

GOLDEN = ROOT / "tests/golden/conversions"
MADE_WITH = json.loads((GOLDEN / "versions.json").read_text())

# A digest of code holds bytecode, and that of a library's object holds the library's own forms.
DEPENDS_ON = {
    "code-": ["python"],
    "datasets-": ["python", "datasets", "pyarrow"],
    "table": ["pyarrow"],
    "text-loaded": ["tokenizers"],
    "chat-loaded": ["tokenizers"],
    "chat-all": ["tokenizers"],
}
WARNINGS = {
    "append": "has been appended",
    "bad-rows": "1 bad row was set aside",
    "chat-": "earlier release, which could drop or mislabel parts of a chat",
    "code-arguments": "earlier release, which would have missed a change",
    "code-dataset": "earlier release, which noted the map function in a way",
    "code-wrapper": "earlier release, which would have missed a change",
}


@pytest.fixture(autouse=True)
def among_the_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN / "inputs", tmp_path / "inputs"))
    shutil.copytree(GOLDEN / "made/table", tmp_path / "made/table")
    monkeypatch.setattr(sys, "path", [*sys.path])


def skip_unless_comparable(name):
    for package in (
        p for start, each in DEPENDS_ON.items() if name.startswith(start) for p in each
    ):
        here = "{}.{}".format(*sys.version_info) if package == "python" else version(package)
        if here != MADE_WITH[package]:
            pytest.skip(f"made with {package} {MADE_WITH[package]}")


def convert(name, out):
    """A table of each dataset that the calls give, with its ids, and the calls' warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for source, options in calls.CALLS[name]():
            made = shardfmt.convert(source, out, workers=1, **options)
    datasets = made.values() if isinstance(made, dict) else [made]
    said = [str(each.message) for each in caught if each.category is UserWarning]
    return [data.to_arrow(ids=True) for data in datasets], said


@pytest.mark.parametrize("name", calls.CALLS)
def test_a_rerun_knows_a_released_conversion_and_a_new_one_has_the_same_samples(name, tmp_path):
    skip_unless_comparable(name)
    out = shutil.copytree(GOLDEN / "made" / name, tmp_path / "old")
    samples, said = convert(name, out)
    assert contents(out) == contents(GOLDEN / "made" / name)
    expected = [text for start, text in WARNINGS.items() if name.startswith(start)]
    assert len(said) == len(expected) and all(map(str.__contains__, said, expected))
    assert convert(name, tmp_path / "new")[0] == samples
    assert not [text for text in convert(name, tmp_path / "new")[1] if "earlier release" in text]


def test_a_change_to_a_released_conversion_is_still_noticed(tmp_path, monkeypatch):
    skip_unless_comparable("code-argument")
    monkeypatch.setattr(calls.ARGUMENTS, "length", 4)
    with pytest.raises(shardfmt.StorageError, match="changed: the map function"):
        convert("code-argument", shutil.copytree(GOLDEN / "made/code-argument", tmp_path / "old"))
