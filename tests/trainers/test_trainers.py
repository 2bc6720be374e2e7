import json
import re
from pathlib import Path

from tests.models.launch import download
from tests.support import ROOT, torchrun

HERE = Path(__file__).parent


def run_checks(folder, ranks, *modules):
    names = [
        f"{module}.{name}"
        for module in modules
        for name in re.findall(
            r"^def (check_\w+)", (HERE / f"checks/{module}.py").read_text(), re.M
        )
    ]
    torchrun(ranks, HERE / "job.py", folder, *names)
    for rank in range(ranks):
        failures = json.loads((folder / f"{rank}.json").read_text())
        assert list(failures) == names
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))


def test_trainer_trl_accelerate_lightning_and_torchdata_on_two_processes(tmp_path):
    run_checks(tmp_path, 2, "hugging_face", "filler", "loops", "refusals", "meshes")


def test_one_process_takes_a_stream_or_a_view(tmp_path):
    run_checks(tmp_path, 1, "alone", "spoiling")


def test_the_ragged_batches_example_sees_every_row_once_in_each_epoch(tmp_path):
    download("google-bert/bert-base-cased", "tokenizer.json")
    shown = torchrun(2, ROOT / "examples/ragged_batches.py", tmp_path).stdout
    assert "3 epochs in 90 steps" in shown
    assert shown.count("120 rows, of which 120 differ") == 3
