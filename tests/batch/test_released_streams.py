"""A released dataset keeps its batches, and a released state its place."""

import json

import pytest

from tests.golden.streams import cases

EXPECTED = json.loads((cases.FOLDER / "expected.json").read_text())

# Several cases cut labelled samples, on purpose.
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("each_kernel"),
]


@pytest.mark.parametrize("name", EXPECTED)
def test_batches_are_those_of_the_release(name):
    assert cases.epochs(name) == EXPECTED[name]["epochs"]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_state_resumes_with_the_same_batches(name):
    assert cases.rests(name, EXPECTED[name]["state"]) == EXPECTED[name]["rests"]


@pytest.mark.parametrize("name", cases.BY_ROWS)
def test_the_map_view_gives_the_rows_of_the_release(name):
    assert cases.view(name) == EXPECTED[name]["view"]


@pytest.mark.parametrize("name", cases.BY_ROWS)
def test_a_released_state_of_torchdatas_loader_resumes_with_the_same_rows(name):
    for saved in EXPECTED[name]["torchdata"]:
        loader = cases.stateful_loader(name, saved["workers"])
        assert cases.resumed(loader, saved["state"]) == saved["rest"]
