import json
import re
from pathlib import Path

from tests.models.launch import forked_torchrun

HERE = Path(__file__).parent
IMPORTS = [
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
]


def run_checks(folder, ranks, *modules, imports=()):
    names = [
        f"{module}.{name}"
        for module in modules
        for name in re.findall(
            r"^def (check_\w+)", (HERE / f"checks/{module}.py").read_text(), re.M
        )
    ]
    forked_torchrun(ranks, HERE / "job.py", folder, *names, imports=[*IMPORTS, *imports])
    for rank in range(ranks):
        failures = json.loads((folder / f"{rank}.json").read_text())
        assert list(failures) == names
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))


def test_trainer_trl_accelerate_lightning_and_torchdata_on_two_processes(tmp_path):
    modules = "hugging_face", "filler", "loops", "refusals", "meshes"
    run_checks(tmp_path, 2, *modules, imports=["lightning", "trl.trainer.sft_trainer"])


def test_one_process_takes_a_stream_or_a_view(tmp_path):
    run_checks(tmp_path, 1, "alone", "spoiling")
