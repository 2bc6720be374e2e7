"""Each function `check_*` of `checks/` as a test: `pytest -k NAME` selects it.

The selected checks run together in one job, whichever test or xdist worker asks first.
"""

import json
import re
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import python

HERE = Path(__file__).parent
PROCESSES = {
    "alone": [1],
    "bounds": [1],
    "budgets": [2],
    "chat_example": [2],
    "filler": [2],
    "hugging_face": [2],
    "lightning_stops": [1],
    "loops": [2],
    "meshes": [2],
    "mixin": [2],
    "post_training": [2],
    "preference_example": [2],
    "refusals": [2],
    "resizing": [2, 1, 3],
    "spoiling": [1],
    "steering": [2, 1],
    "trl_refusals": [1],
    "view_resuming": [1],
}
"""For each module of checks, the numbers of processes that it runs on, in turn."""

# Read as text, so that collecting the tests imports no trainer.
CHECKS = [
    f"{path.stem}.{name}"
    for path in sorted(HERE.glob("checks/*.py"))
    for name in re.findall(r"^def (check_\w+)", path.read_text("utf-8"), re.MULTILINE)
]


def processes_of(check):
    return PROCESSES[check.split(".")[0]]


@pytest.fixture(scope="session")
def job(request, tmp_path_factory):
    """The folder of the finished job."""
    selected = [
        item.callspec.params["check"]
        for item in request.session.items
        if getattr(item, "function", None) is test_check
    ]
    plan = [(n, [check for check in selected if n in processes_of(check)]) for n in (2, 1, 3)]
    base = tmp_path_factory.getbasetemp()
    is_xdist_worker = hasattr(request.config, "workerinput")
    folder = (base.parent if is_xdist_worker else base) / "trainer-checks"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            launches = json.dumps([launch for launch in plan if launch[1]])
            ended = python(HERE / "job.py", folder, launches, check=False, cwd=folder)
            (folder / "stderr").write_text(ended.stderr, "utf-8")
    return folder


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.replace(".check_", "-"))
def test_check(job, check):
    for processes in processes_of(check):
        for rank in range(processes):
            report = job / f"{rank}-of-{processes}.json"
            failures = json.loads(report.read_text()) if report.exists() else {}
            if check not in failures:
                pytest.fail(f"The job ended early:\n{(job / 'stderr').read_text('utf-8')}", False)
            if skipped := re.search(r"^\S*Skipped: (.*)\n\Z", failures[check], re.MULTILINE):
                pytest.skip(skipped[1])
            if failures[check]:
                pytest.fail(f"On rank {rank} of {processes}:\n{failures[check]}", False)
