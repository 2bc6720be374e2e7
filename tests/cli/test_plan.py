"""`shardfmt plan` says what a `StreamingDataset` with the same options would do."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from shardfmt import Budget, Mix, Pack, Pad, StreamingDataset, UsageError
from shardfmt.cli import app
from tests.support import write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("plan"), np.random.default_rng(0)
    for name, count in ("web", 400), ("books", 100):
        records = (
            {"input_ids": [1] * a, "reply_ids": [2] * b, "seconds": b / 2}
            for a, b in random.integers(1, 60, (count, 2)).tolist()
        )
        write(folder / name, records)
    return folder


@pytest.fixture
def plan(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(arguments):
        words = ["plan", "--world-size=4", *arguments.split()]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


MIX = "web books --weight 3 --weight 1"


@pytest.mark.parametrize(
    ("arguments", "mix", "options"),
    [
        (
            "web --budget 90 --budget-column seconds",
            None,
            {"batch_size": Budget(90, column="seconds")},
        ),
        (
            "web --budget 40 --pad --multiple-of 8 --overlong split",
            None,
            {"batch_size": Budget(40), "layout": Pad(multiple_of=8, overlong="split")},
        ),
        ("web --batch-size 2 --seq-len 64 --balance", None, {"layout": Pack(64, balance=True)}),
        (
            "web --batch-size 2 --pad --column input_ids --column reply --target reply "
            "--max-length input_ids=30 --max-length reply=9 --overlong truncate",
            None,
            {
                "layout": Pad(
                    column=["input_ids", "reply"],
                    target="reply",
                    max_length={"input_ids": 30, "reply": 9},
                    overlong="truncate",
                )
            },
        ),
        ("web --batch-size 2 --steps 300", None, {"steps": 300}),
        (f"{MIX} --batch-size 2 --per-batch --size 1e3", {"per_batch": True, "size": 1000}, {}),
        (
            f"{MIX} --batch-size 2 --steps 99 --schedule 4e2=1,1 "
            "--max-repeats inf --max-repeats 1.5",
            {"schedule": {400: {"web": 1, "books": 1}}, "max_repeats": {"books": 1.5}},
            {"steps": 99},
        ),
    ],
)
def test_the_options_mean_what_a_datasets_do(plan, arguments, mix, options):
    source = "web" if mix is None else Mix({"web": 3, "books": 1}, **mix)
    dataset = StreamingDataset(
        source, rank=0, world_size=4, shuffle=True, **{"batch_size": 2} | options
    )
    assert json.loads(plan(f"{arguments} --json")) == dataset.plan()


def test_the_waiting_is_shown_with_and_without_balance(plan):
    arguments = "web --batch-size 1 --seq-len 64 --strategy in-order"
    pattern = r"Waiting +([\d.]+)%, or ([\d.]+)% (with|without) --balance \(a model of FLOPs\)"
    without, balanced, word = re.search(pattern, plan(arguments)).groups()
    assert word == "with"
    assert float(balanced) < float(without) / 2
    own, other, word = re.search(pattern, plan(f"{arguments} --balance")).groups()
    assert word == "without"
    assert (float(own), float(other)) == pytest.approx((float(balanced), float(without)), abs=0.5)


def test_a_budget_shows_its_batches_and_padding(plan):
    shown = plan("web --budget 256 --pad")
    assert re.search(
        r"Batches +\d+, shuffled, in 4 lanes\nSteps a rank +\d+\nPadding +about", shown
    )


def test_a_schedule_shows_each_stages_shares_and_the_repeats(plan):
    shown = plan(f"{MIX} --batch-size 2 --steps 100 --schedule 400=0,1 --schedule 9e9=1,0")
    lines = [
        " ".join(re.sub(r"\S*(web|books)", r"\1", line).split()) for line in shown.splitlines()
    ]
    assert lines[lines.index("web 37.5% of samples, 0.75 repeats") + 1 : -1] == [
        "books 62.5% of samples, 5 repeats",
        "Stage 1 from 0 samples: 50 steps from step 0",
        "web 75.0% of samples, 0.75 repeats",
        "books 25.0% of samples, 1 repeats",
        "Stage 2 from 400 samples: 50 steps from step 50",
        "web 0.0% of samples, 0 repeats",
        "books 100.0% of samples, 4 repeats",
        "Stage 3 from 9,000,000,000 samples: has no step",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("web", "one of --batch-size and --budget"),
        ("web --batch-size 2 --budget 9", "one of --batch-size and --budget"),
        ("web --batch-size 2 --budget-column seconds", "--budget-column needs --budget"),
        ("web --budget nan", "must be a number above 0"),
        ("web --budget 99 --seq-len 64", "nothing to vary"),
        ("web --batch-size 2 --balance", "--balance needs --seq-len"),
        ("web --batch-size 2 --pad --balance", "--balance applies to packing"),
        ("web --batch-size 2 --seq-len 64 --target reply", "--target needs --pad"),
        ("web --batch-size 2 --seq-len 64 --column input_ids --column reply", "holds one column"),
        ("web --batch-size 2 --pad --max-length 9 --max-length reply=5", "takes one number, or"),
        ("web --batch-size 2 --pad --max-length reply=many", "takes one number, or"),
        ("web --batch-size 2 --per-batch", "one --weight for each"),
        (f"{MIX} --batch-size 2 --steps 9 --schedule 40=1", "such as 2e9=1,1, not '40=1'"),
        (f"{MIX} --batch-size 2 --steps 9 --schedule 40=1,2 --schedule 4e1=2,1", "Two stages"),
        (f"{MIX} --batch-size 2 --schedule 40=1,2", "steps"),
        (f"{MIX} --batch-size 2" + " --max-repeats 2" * 3, "once for each dataset"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(plan, arguments, message):
    with pytest.raises(UsageError, match=message):
        plan(arguments)
