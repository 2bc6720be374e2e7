"""examples/pretraining.py under torchrun, with every token of its two phases traced."""

import re
from collections import Counter, defaultdict

import numpy as np

import shardfmt
from tests.cli.test_trace import pieces, trace
from tests.models.launch import forked_torchrun
from tests.support import ROOT


def test_a_run_goes_on_under_another_recipe_and_repeats_nothing(tmp_path):
    def phase(number, ranks):
        script, imports = ROOT / "examples/pretraining.py", ["torch.distributed.checkpoint"]
        return forked_torchrun(ranks, script, tmp_path, f"--phase={number}", imports=imports).stderr

    log = phase(1, ranks=2) + phase(2, ranks=3)
    steps, losses = np.array(re.findall(r"(\d+) of \d+ steps, loss (\S+)", log), float).T
    assert steps.tolist() == [10, 20, 30, 40]
    assert losses[-1] < losses[0]
    assert "Pack(256" in log

    folders, excluded = sorted(tmp_path.glob("data/*")), tmp_path / "excluded.txt"
    run = tmp_path / "step-40/loader.json", *folders, "--exclude", excluded
    found = pieces(*run, *(f"--step={step}" for step in range(40)))
    rows, uses = Counter(), defaultdict(Counter)
    for each in found:
        rows[each["step"], each["rank"], each["row"]] += each["length"]
        span = range(each["start"], each["start"] + each["length"])
        uses[each["dataset"]].update((each["index"], token) for token in span)
    assert Counter(step for step, _, _ in rows) == {n: 4 if n < 20 else 6 for n in range(40)}
    assert [max(n for (step, _, _), n in rows.items() if step == s) for s in (19, 20)] == [128, 256]
    assert uses.keys() == set(map(str, folders))
    for folder in folders:  # A token comes again only once the whole source has come.
        view = shardfmt.open(folder).exclude(excluded.read_text().split())
        counts = [
            uses[str(folder)][s["__index__"], n] for s in view for n in range(len(s["input_ids"]))
        ]
        assert max(counts) - min(counts) <= 1, folder
    assert not {each["id"] for each in found if each["step"] >= 20} & {
        *excluded.read_text().split()
    }
    assert trace(*run, "--step", 25, "--decode").stdout.startswith("--- Step 25, rank 0, row 0")
